"""Read PEFT's LoRA adapters, and put them into a model."""
