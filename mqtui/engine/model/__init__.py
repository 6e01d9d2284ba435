"""A checkpoint as a running model: the architecture from transformers, the weights from our reader."""
