"""GGUF, llama.cpp's format: one file, or a split set, whose header has the config, the tokenizer and the templates."""
