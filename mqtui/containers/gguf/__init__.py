"""GGUF: one file with the weights, the settings and the tokenizer, which llama.cpp loads."""
