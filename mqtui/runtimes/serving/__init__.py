"""A checkpoint on the GPUs that will serve it, as vLLM splits it and gives it a cache."""
