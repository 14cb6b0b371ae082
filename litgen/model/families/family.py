"""What a model family is made of, and readers for the settings that Hugging Face configs share."""

import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from litgen.errors import LitgenError

Settings = dict[str, Any]
Rows = Callable[[Any], tuple[int, np.ndarray]]  # from a `Config`: the rows that a stored tensor has, and ours in order

_ACTIVATIONS = {"swish": "silu", "gelu_new": "gelu_tanh", "gelu_fast": "gelu_tanh", "gelu_pytorch_tanh": "gelu_tanh"}
_LAYER_TYPES = {"full_attention": "full", "sliding_attention": "sliding", "linear_attention": "recurrent"}
ORIGINAL_MAX_POSITIONS = "original_max_position_embeddings"


class SourceTensor(NamedTuple):
    """A stored module. `{}` stands for a block's number, and `{expert}` for each expert's in turn."""

    name: str
    rows: Rows | None = None  # by default all of them
    is_bare: bool = False  # the name is the weight's own, with no `.weight`


@dataclass(frozen=True)
class WeightMapping:
    """How a checkpoint stores one of our modules."""

    parts: tuple[SourceTensor, ...]  # whose rows are stacked, in order
    transposed: bool = False  # the matrix is `(inputs, outputs)`


def stored(*parts: str | SourceTensor, transposed: bool = False) -> WeightMapping:
    return WeightMapping(tuple(SourceTensor(part) if isinstance(part, str) else part for part in parts), transposed)


@dataclass(frozen=True)
class Family:
    read_config: Callable[[Settings], Settings]  # the checkpoint's settings to fields of `Config`
    modules: Mapping[str, WeightMapping]  # by our module's name; one that is not listed has our own name
    aliases: Mapping[str, WeightMapping] = field(default_factory=dict)  # tried where a checkpoint lacks the usual name
    prefixes: tuple[str, ...] = ()  # dropped from stored names, wherever one starts a component
    ignore_suffixes: tuple[str, ...] = ()  # endings of stored names to pass over


def in_blocks(prefix: str, modules: Mapping[str, str | SourceTensor | WeightMapping]) -> dict[str, WeightMapping]:
    """Entries for the modules of a block, whose stored names all start with `prefix`."""
    each = {name: how if isinstance(how, WeightMapping) else stored(how) for name, how in modules.items()}
    return {
        f"transformer.h.{{}}.{name}": WeightMapping(
            tuple(p._replace(name=prefix + p.name) for p in how.parts), how.transposed
        )
        for name, how in each.items()
    }


def by_kv_head(config: Any) -> tuple[int, np.ndarray]:
    """For a `qkv` in which each KV head's queries, key and value lie together."""
    rows = np.arange(sum(config.qkv_rows)).reshape(config.n_query_groups, -1)
    parts = np.split(rows, [-2 * config.head_size, -config.head_size], 1)
    return rows.size, np.concatenate([part.ravel() for part in parts])


def half(which: int, sizes: Callable[[Any], tuple[int, int]]) -> Rows:
    """For two matrices that take turns: `sizes` gives the number of turns, and the rows in each."""

    def rows(config: Any) -> tuple[int, np.ndarray]:
        turns, size = sizes(config)
        return 2 * turns * size, np.arange(2 * turns * size).reshape(turns, 2, size)[:, which].ravel()

    return rows


def activation(name: str) -> str:
    return _ACTIVATIONS.get(name, name)


def refuse(settings: Settings, *names: str) -> None:
    """Stop at settings that change the maths in a way we do not follow."""
    for name in names:
        if settings.get(name):
            raise LitgenError(f"The checkpoint's config sets {name} to {settings[name]!r}, which is not supported.")


def notice_ignored(where: str, keys: Collection[object]) -> None:
    """Name the keys in a part of a config that nothing reads."""
    if keys:
        names = ", ".join(sorted(map(str, keys)))
        warnings.warn(f"Ignoring keys of the checkpoint's {where} that the model does not use: {names}.", stacklevel=1)


def block_kinds(settings: Settings, otherwise: Callable[[int], str]) -> Sequence[str]:
    """From `layer_types`. Transformers 4 has none, and each family has its own rule."""
    if settings.get("layer_types"):
        return [_LAYER_TYPES.get(kind, kind) for kind in settings["layer_types"]]
    return [otherwise(index) for index in range(settings["num_hidden_layers"])]
