"""llama.cpp's GGUF files: the container, the tokenizer, and each family's tensors, read and written."""
