"""What a model family is made of, and readers for the settings that Hugging Face configs share."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from litgen.errors import LitgenError

Settings = dict[str, Any]

_ACTIVATIONS = {"swish": "silu", "gelu_new": "gelu_tanh", "gelu_fast": "gelu_tanh", "gelu_pytorch_tanh": "gelu_tanh"}


@dataclass(frozen=True)
class Stored:
    """How a checkpoint stores one of our modules. `{}` stands for a block's number."""

    names: tuple[str, ...]  # modules whose rows are stacked, in order
    transposed: bool = False  # the matrix is `(inputs, outputs)`
    interleaved: bool = False  # each KV head's queries, key and value lie together


def stored(*names: str, transposed: bool = False, interleaved: bool = False) -> Stored:
    return Stored(names, transposed, interleaved)


@dataclass(frozen=True)
class Family:
    read_config: Callable[[Settings], Settings]  # the checkpoint's settings to fields of `Config`
    modules: Mapping[str, Stored]  # by our module's name; one that is not listed has our own name
    other_spellings: Mapping[str, Stored] = field(default_factory=dict)  # tried where a checkpoint lacks the usual name
    prefixes: tuple[str, ...] = ()  # dropped from stored names, wherever one starts a component
    not_weights: tuple[str, ...] = ()  # endings of stored names to pass over


def activation(name: str) -> str:
    return _ACTIVATIONS.get(name, name)


def refuse(settings: Settings, *names: str) -> None:
    """Stop at settings that change the maths in a way we do not follow."""
    for name in names:
        if settings.get(name):
            raise LitgenError(f"The checkpoint's config sets {name} to {settings[name]!r}, which is not supported.")


def rotary(settings: Settings, base: float, fraction: float) -> Settings:
    """Rotary fields from either spelling: transformers 4 has `rope_scaling`, and 5 puts all in `rope_parameters`."""
    given = settings.get("rope_scaling") or settings.get("rope_parameters") or {}
    scaling = {name: value for name, value in given.items() if value is not None}
    base, fraction = scaling.pop("rope_theta", base), scaling.pop("partial_rotary_factor", fraction)
    kind = scaling.setdefault("rope_type", scaling.pop("type", None if scaling else "default"))
    if kind in ("llama3", "yarn"):
        longest, trained = settings.get("max_position_embeddings", 2048), "original_max_position_embeddings"
        scaling[trained] = settings.get(trained) or scaling.get(trained, longest)
        if kind == "yarn":
            scaling.setdefault("factor", longest / scaling[trained])
    return {"rope_base": base, "rotary_percentage": fraction, "rope_scaling": None if kind == "default" else scaling}
