"""Apply a family's name table: what a checkpoint or an adapter calls each of our weights."""

import re
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from litgen.checkpoints.names import strip_wrapper_prefixes
from litgen.model import Config
from litgen.model.families.family import Family, Settings, stored

_BLOCK_NUMBER = re.compile(r"(?<=\.)\d+(?=\.)")
_MAX_NAMES_SHOWN = 6


class SourceSlice(NamedTuple):
    """Some of a weight's rows, as a checkpoint should have them."""

    name: str
    num_stored_rows: int
    rows: np.ndarray | None  # those that are ours, in our order; `None` is all

    @property
    def num_rows(self) -> int:
        return self.num_stored_rows if self.rows is None else len(self.rows)


class Candidate(NamedTuple):
    """One way that a weight may be stored."""

    slices: list[SourceSlice]  # whose rows are stacked, in order
    is_transposed: bool


def format_names(names: Iterable[str]) -> str:
    """Join names into a list that stays readable when it is long."""
    names = list(names)
    shown = ", ".join(names[:_MAX_NAMES_SHOWN])
    if len(names) > _MAX_NAMES_SHOWN:
        return f"{shown} and {len(names) - _MAX_NAMES_SHOWN} more"
    return shown


def prefix_stripper(family: Family) -> Callable[[str], str]:
    """Return a function that drops wrappers' and the family's prefixes from a stored name."""
    prefixes = re.compile(rf"(?:^|(?<=\.))(?:{'|'.join(map(re.escape, family.prefixes))})")
    return lambda name: prefixes.sub("", strip_wrapper_prefixes(name))


def count_unlisted(names: Iterable[str], family: Family) -> int:
    """Count those of our weights whose modules a family has no name for."""
    return sum(_BLOCK_NUMBER.sub("{}", name.rpartition(".")[0]) not in family.modules for name in names)


def unused_prefixes(family: Family, settings: Settings) -> tuple[str, ...]:
    """Return how the names of a checkpoint's modules that never run begin, after `prefix_stripper`."""
    if family.unused_modules is None:
        return ()
    return tuple(f"{module}." for module in family.unused_modules(settings))


def candidate_names(name: str, shape: tuple[int, ...], family: Family, config: Config) -> list[Candidate]:
    """List the ways that a weight may be stored, the usual one first."""
    module, _, kind = name.rpartition(".")
    block_numbers = _BLOCK_NUMBER.findall(module)
    pattern = _BLOCK_NUMBER.sub("{}", module)
    usual = family.modules.get(pattern, stored(pattern))
    if family.block_overrides is not None and block_numbers:
        usual = family.block_overrides(config, int(block_numbers[0])).get(pattern, usual)
    candidates = []
    for mapping in (usual, family.aliases.get(pattern)):
        if mapping is None:
            continue
        parts = mapping.parts
        if "{expert}" in parts[0].name:
            parts *= config.n_expert
        is_qkv = len(mapping.parts) == 3
        sizes = config.qkv_rows_of(int(block_numbers[0])) if is_qkv else [shape[0] // len(parts)] * len(parts)
        slices = []
        for index, (part, size) in enumerate(zip(parts, sizes, strict=True)):
            stored_name = part.name.format(*block_numbers, expert=index)
            if not part.is_bare:
                stored_name += f".{kind}"
            if part.rows is None:
                slices.append(SourceSlice(stored_name, size, None))
            else:
                slices.append(SourceSlice(stored_name, *part.rows(config)))
        candidates.append(Candidate(slices, mapping.transposed and len(shape) == 2))
    return candidates
