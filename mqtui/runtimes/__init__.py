"""Whether each runtime would load a checkpoint, and the evidence for that."""
