"""What a preset would do to a checkpoint."""
