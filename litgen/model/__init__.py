"""The model: one decoder, driven by a config."""

from litgen.model.block import Block
from litgen.model.config import Config
from litgen.model.gpt import GPT
from litgen.model.kv_cache import KVCache
from litgen.ops.batch import ForwardBatch

__all__ = ["GPT", "Block", "Config", "ForwardBatch", "KVCache"]
