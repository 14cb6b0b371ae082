"""The model: one decoder, driven by a config."""

from litgen.model.config import Config
from litgen.model.gpt import GPT
from litgen.model.layers import Block
from litgen.model.modules import KVCache
from litgen.ops.batch import Batch

__all__ = ["GPT", "Batch", "Block", "Config", "KVCache"]
