"""GGUF files: their headers, and how their tensors, keys and tokenizer correspond to transformers' own."""
