"""The kinds of file that a checkpoint is written to. Only a container knows the names of its tensors."""
