"""What a model family is made of, and readers for the settings that Hugging Face configs share."""

import warnings
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from litgen.errors import LitgenError, UnsupportedSettingError

if TYPE_CHECKING:
    from litgen.model.config import Config

Settings = dict[str, Any]  # a parsed config file, or keyword arguments for `Config`
# Returns how many rows a stored tensor has, and the indices of those that our weight takes, in our order.
RowSelector = Callable[["Config"], tuple[int, np.ndarray]]

_ACTIVATIONS = {"swish": "silu", "gelu_new": "gelu_tanh", "gelu_fast": "gelu_tanh", "gelu_pytorch_tanh": "gelu_tanh"}
_LAYER_TYPES = {"full_attention": "full", "sliding_attention": "sliding", "linear_attention": "recurrent"}
ORIGINAL_MAX_POSITIONS = "original_max_position_embeddings"


class SourceTensor(NamedTuple):
    """A stored module. `{}` stands for a block's number, and `{expert}` for each expert's in turn."""

    name: str
    rows: RowSelector | None = None  # by default all of them
    is_bare: bool = False  # the name is the weight's own, with no `.weight`


@dataclass(frozen=True)
class WeightMapping:
    """How a checkpoint stores one of our modules."""

    parts: tuple[SourceTensor, ...]  # whose rows are stacked, in order
    transposed: bool = False  # the matrix is `(inputs, outputs)`


# For each module of a block, by our name, how it is stored. A string is short for `stored(string)`.
BlockMappings = Mapping[str, str | SourceTensor | WeightMapping]


def stored(*parts: str | SourceTensor, transposed: bool = False) -> WeightMapping:
    """Say that one of our modules is made of these stored ones, with their rows stacked."""
    tensors = tuple(SourceTensor(part) if isinstance(part, str) else part for part in parts)
    return WeightMapping(tensors, transposed)


@dataclass(frozen=True)
class Family:
    """How to read one architecture's checkpoints: its config, and the names of its tensors."""

    read_config: Callable[[Settings], Settings]  # the checkpoint's settings to fields of `Config`
    modules: Mapping[str, WeightMapping]  # by our module's name; one that is not listed has our own name
    aliases: Mapping[str, WeightMapping] = field(default_factory=dict)  # tried where a checkpoint lacks the usual name
    prefixes: tuple[str, ...] = ()  # dropped from stored names, wherever one starts a component
    ignore_suffixes: tuple[str, ...] = ()  # endings of stored names to pass over
    # From a checkpoint's settings, the stored modules that never run, by their names without `prefixes`.
    unused_modules: Callable[[Settings], Iterable[str]] | None = None
    # From a config and a block's number, the mappings in which that block differs from `modules`.
    block_overrides: Callable[["Config", int], Mapping[str, WeightMapping]] | None = None
    has_transposed_stacks: bool = False  # its stacks of experts are `(experts, inputs, outputs)`


def in_blocks(prefix: str, modules: BlockMappings) -> dict[str, WeightMapping]:
    """Expand a block's mappings to full names. The stored ones all start with `prefix`."""
    mappings = {}
    for name, mapping in modules.items():
        if not isinstance(mapping, WeightMapping):
            mapping = stored(mapping)
        parts = tuple(part._replace(name=prefix + part.name) for part in mapping.parts)
        mappings["transformer.h.{}." + name] = WeightMapping(parts, mapping.transposed)
    return mappings


def by_kv_head(config: "Config") -> tuple[int, np.ndarray]:
    """Select the rows of a stored `qkv` in which each KV head's queries, key and value lie together."""
    rows = np.arange(sum(config.qkv_rows)).reshape(config.n_query_groups, -1)
    queries, keys, values = np.split(rows, [-2 * config.head_size, -config.head_size], 1)
    return rows.size, np.concatenate([queries.ravel(), keys.ravel(), values.ravel()])


def split_fused(index: int, chunks: Callable[["Config"], tuple[int, int]]) -> RowSelector:
    """Select one of two matrices that are stored as alternating chunks of rows.

    Args:
        index: 0 for the matrix that comes first, or 1.
        chunks: Returns the number of chunks that each matrix has, and the rows in a chunk.
    """

    def select(config: "Config") -> tuple[int, np.ndarray]:
        num_chunks, chunk_size = chunks(config)
        rows = np.arange(num_chunks * 2 * chunk_size).reshape(num_chunks, 2, chunk_size)
        return rows.size, rows[:, index].ravel()

    return select


def activation(name: str) -> str:
    """Translate transformers' name for an activation into ours."""
    return _ACTIVATIONS.get(name, name)


def unsupported(name: str, value: object) -> LitgenError:
    """Build the error for a setting that changes the maths in a way we do not follow."""
    return UnsupportedSettingError(f"The checkpoint's config sets {name} to {value!r}, which is not supported.", name)


def refuse(settings: Settings, *names: str) -> None:
    """Raise if any of these settings is turned on."""
    for name in names:
        if settings.get(name):
            raise unsupported(name, settings[name])


def require(settings: Settings, **supported: object) -> None:
    """Raise if any of these settings is given, with another value than the one that we follow."""
    for name, value in supported.items():
        if settings.get(name) not in (None, value):
            raise unsupported(name, settings[name])


def notice_ignored(where: str, keys: Collection[object]) -> None:
    """Name the keys in a part of a config that nothing reads."""
    if keys:
        names = ", ".join(sorted(map(str, keys)))
        warnings.warn(f"Ignoring keys of the checkpoint's {where} that the model does not use: {names}.", stacklevel=1)


def block_kinds(settings: Settings, default: Callable[[int], str]) -> Sequence[str]:
    """Read `layer_types`. Transformers 4 has none, so then `default` gives a block's kind from its index."""
    if settings.get("layer_types"):
        return [_LAYER_TYPES.get(kind, kind) for kind in settings["layer_types"]]
    return [default(index) for index in range(settings["num_hidden_layers"])]


def full_attention_every(period: int, otherwise: str) -> Callable[[int], str]:
    """Return a default for `block_kinds` in which the last of every `period` blocks has full attention."""
    return lambda index: otherwise if (index + 1) % period else "full"
