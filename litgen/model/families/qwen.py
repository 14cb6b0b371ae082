"""Qwen 2, 2.5 and 3."""

from litgen.model.families import llama
from litgen.model.families.family import Settings, block_kinds

DEFAULTS: Settings = llama.DEFAULTS | dict(
    max_position_embeddings=32768,
    vocab_size=151936,
    intermediate_size=22016,
    num_key_value_heads=32,
    sliding_window=4096,
    max_window_layers=28,
)


def _read(settings: Settings) -> Settings:
    window = settings["sliding_window"] if settings.get("use_sliding_window") else None

    def default_kind(index: int) -> str:
        if window and index >= settings["max_window_layers"]:
            return "sliding"
        return "full"

    kinds = block_kinds(settings, default_kind)
    return llama.read_config(settings) | dict(sliding_window_size=window, block_kinds=kinds)


def read_qwen2(settings: Settings) -> Settings:
    return _read(DEFAULTS | settings) | dict(attn_bias=True, bias=False)


def read_qwen3(settings: Settings) -> Settings:
    return _read(DEFAULTS | {"head_dim": 128} | settings) | dict(norm_qk=True)


QWEN2 = llama.family(read_qwen2)
QWEN3 = llama.family(read_qwen3)
