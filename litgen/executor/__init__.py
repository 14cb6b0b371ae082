"""Run a scheduled batch through the model's stages: in this process, eagerly through the module, or on workers."""
