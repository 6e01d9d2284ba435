"""Methods and scales that need the model's activations on sample text."""
