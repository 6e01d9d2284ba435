"""compressed-tensors: safetensors shards, and a `quantization_config` that describes them."""
