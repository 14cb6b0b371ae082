"""A model's shape and maths, as plain data. Fields that LitGPT also has keep its names and defaults."""

import math
import os
from dataclasses import dataclass, fields
from typing import Any

from litgen.errors import LitgenError
from litgen.model.families import family_of
from litgen.model.presets import PRESETS
from litgen.model.rotary import check_scaling
from litgen.ops.reference import ACTIVATIONS
from litgen.source import Source, as_source

_SIZES = ("block_size", "n_layer", "n_embd", "vocab_size", "padding_multiple", "n_head")
_OPTIONAL_SIZES = ("padded_vocab_size", "head_size", "n_query_groups", "intermediate_size")


@dataclass
class Config:
    name: str = ""
    block_size: int = 4096  # the longest context
    n_layer: int = 16
    n_embd: int = 4096
    vocab_size: int = 50254
    padding_multiple: int = 512
    padded_vocab_size: int = None  # type: ignore[assignment]  # rows of the embedding and the head

    norm_class_name: str = "LayerNorm"  # or "RMSNorm"
    norm_eps: float = 1e-5
    parallel_residual: bool = True  # attention and the MLP both read the block's input
    shared_attention_norm: bool = False  # and through one norm
    bias: bool = True

    n_head: int = 32
    head_size: int = None  # type: ignore[assignment]
    n_query_groups: int = None  # type: ignore[assignment]  # key and value heads
    attn_bias: bool = False  # a bias on `qkv` even without `bias`
    attention_scores_scalar: float | None = None  # scores are divided by its root; by default the head size
    scale_attention_by_layer: bool = False  # and by the block's number, counted from 1

    rotary_percentage: float = 0.25
    rope_base: float = 10000
    rope_scaling: dict[str, Any] | None = None  # as in transformers: `rope_type` and that type's settings
    learned_positions: bool = False

    mlp_class_name: str = "GptNeoxMLP"  # or the gated "LLaMAMLP"
    intermediate_size: int = None  # type: ignore[assignment]
    activation: str = None  # type: ignore[assignment]  # by default the MLP's usual one
    mlp_bias: bool = None  # type: ignore[assignment]  # by default as `bias`

    lm_head_bias: bool = False
    tie_embeddings: bool = False

    def __post_init__(self) -> None:
        for name in _SIZES + _OPTIONAL_SIZES:
            value = getattr(self, name)
            if not (type(value) is int and value > 0) and not (value is None and name in _OPTIONAL_SIZES):
                raise LitgenError(f"The config's {name} must be a positive integer, not {value!r}.")
        for name in ("norm_eps", "rotary_percentage", "rope_base"):
            value = getattr(self, name)
            if not isinstance(value, int | float) or not 0 <= value < math.inf:
                raise LitgenError(f"The config's {name} must be a number that is not negative, not {value!r}.")
        if self.head_size is None and self.n_embd % self.n_head:
            raise LitgenError(f"n_embd ({self.n_embd}) does not divide into n_head ({self.n_head}) heads.")

        padded = -(-self.vocab_size // self.padding_multiple) * self.padding_multiple
        self.padded_vocab_size = self.padded_vocab_size or padded
        self.vocab_size = min(self.vocab_size, self.padded_vocab_size)
        self.head_size = self.head_size or self.n_embd // self.n_head
        self.n_query_groups = self.n_query_groups or self.n_head
        self.intermediate_size = self.intermediate_size or 4 * self.n_embd
        self.activation = self.activation or ("silu" if self.mlp_class_name == "LLaMAMLP" else "gelu")
        self.mlp_bias = self.bias if self.mlp_bias is None else self.mlp_bias
        self._check_maths()

    def _check_maths(self) -> None:
        choices = {
            "norm_class_name": ("LayerNorm", "RMSNorm"),
            "mlp_class_name": ("GptNeoxMLP", "LLaMAMLP"),
            "activation": tuple(ACTIVATIONS),
        }
        for name, supported in choices.items():
            if (value := getattr(self, name)) not in supported:
                raise LitgenError(f"{name} {value!r} is not supported; it can be {', '.join(supported)}.")
        if self.n_head % self.n_query_groups:
            raise LitgenError(f"n_head ({self.n_head}) is not a multiple of n_query_groups ({self.n_query_groups}).")
        if self.rotary_size % 2 or self.rotary_size > self.head_size:
            raise LitgenError(
                f"rotary_percentage {self.rotary_percentage} would rotate {self.rotary_size} of a head's "
                f"{self.head_size} values; that must be an even number of them."
            )
        if self.shared_attention_norm and not self.parallel_residual:
            raise LitgenError("shared_attention_norm needs parallel_residual.")
        if self.rope_scaling is not None:
            check_scaling(self.rope_scaling)

    @property
    def rotary_size(self) -> int:
        return int(self.rotary_percentage * self.head_size)

    @classmethod
    def from_name(cls, name: str, **overrides: Any) -> "Config":
        """A preset, with no download."""
        if name not in PRESETS:
            raise LitgenError(
                f"There is no preset {name!r}; there are {', '.join(PRESETS)}. Config.from_checkpoint reads any other."
            )
        return cls._with_overrides({"name": name, **PRESETS[name]}, overrides)

    @classmethod
    def from_checkpoint(
        cls, checkpoint: str | os.PathLike[str] | Source, *, revision: str | None = None, **overrides: Any
    ) -> "Config":
        """The config of a Hub id or a local checkpoint. No weights are fetched."""
        source = as_source(checkpoint, revision)
        family, settings = family_of(source)
        return cls._with_overrides({"name": source.name, **family.read_config(settings)}, overrides)

    @classmethod
    def _with_overrides(cls, values: dict[str, Any], overrides: dict[str, Any]) -> "Config":
        if unknown := overrides.keys() - {field.name for field in fields(cls)}:
            raise LitgenError(f"Config has no field {', '.join(sorted(unknown))}.")
        return cls(**{**values, **overrides})
