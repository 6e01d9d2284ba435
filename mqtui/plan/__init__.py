"""What a preset would do to a checkpoint, and whether runtimes would load the result."""
