"""What quantization costs a model: the smoke test, and each module's sensitivity."""
