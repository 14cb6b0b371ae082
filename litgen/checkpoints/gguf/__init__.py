"""The tensors of a GGUF model. `source/gguf/` reads its header."""
