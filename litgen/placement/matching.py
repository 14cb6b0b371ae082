"""Match a checkpoint's tensors to a model's parameters, accounting for every one on both sides."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import torch

from litgen.checkpoints.quantised import StoredCodes
from litgen.checkpoints.tensors import StoredTensor
from litgen.errors import LitgenError
from litgen.model import GPT, Config
from litgen.model.families.family import Family, Stored, stored
from litgen.placement.forms import EMBEDDING, HEAD, Form, named_weights


@dataclass(frozen=True)
class Match:
    """The stored tensors that make up one parameter."""

    parts: list[Any]  # all `StoredTensor`, or all `StoredCodes`
    how: Stored
    shape: tuple[int, ...]

    @property
    def form(self) -> Form:
        if isinstance(self.parts[0], StoredCodes):
            return Form(self.shape, None, self.parts[0].packing)
        dtypes = {part.dtype for part in self.parts}
        return Form(self.shape, dtypes.pop() if len(dtypes) == 1 and torch.float64 not in dtypes else torch.float32)

    @property
    def is_transposed(self) -> bool:
        return self.how.transposed and len(self.shape) == 2 and isinstance(self.parts[0], StoredTensor)

    def slices(self, config: Config) -> Iterator[tuple[int, Any]]:
        """The parameter's rows in bounded lots, each with the index of its first."""
        if self.is_transposed:
            yield 0, self.parts[0].read().t()
            return
        runs = [(part, 0, part.shape[0]) for part in self.parts]
        if self.how.interleaved:
            groups = config.n_query_groups
            edges = list(accumulate((rows // groups for rows in _qkv_rows(config)), initial=0))
            starts = range(0, groups * edges[-1], edges[-1])
            runs = [(self.parts[0], start + a, start + b) for a, b in pairwise(edges) for start in starts]
        done = 0
        for part, start, end in runs:
            yield from ((done + offset, rows) for offset, rows in part.slices(start, end))
            done += end - start


def _qkv_rows(config: Config) -> list[int]:
    return [heads * config.head_size for heads in (config.n_head, config.n_query_groups, config.n_query_groups)]


def some(names: Iterable[str]) -> str:
    """A list that stays readable when it is long."""
    names = list(names)
    return ", ".join(names[:6]) + (f" and {len(names) - 6} more" if len(names) > 6 else "")


def _spellings(name: str, family: Family) -> list[tuple[list[str], Stored]]:
    """The stored names that a parameter may have, the usual ones first."""
    module, _, kind = name.rpartition(".")
    numbers, pattern = re.findall(r"(?<=\.)\d+(?=\.)", module), re.sub(r"(?<=\.)\d+(?=\.)", "{}", module)
    ways = [family.modules.get(pattern, stored(pattern)), family.other_spellings.get(pattern)]
    return [([f"{part.format(*numbers)}.{kind}" for part in how.names], how) for how in ways if how is not None]


def _storage(part: StoredTensor | StoredCodes) -> object:
    return isinstance(part, StoredCodes) and (part.packing, part.order is not None and part.order.tolist())


def _check(match: Match, config: Config) -> None:
    shape = match.shape[::-1] if match.is_transposed else match.shape
    for part, rows in zip(match.parts, shape[:1] if len(match.parts) == 1 else _qkv_rows(config), strict=True):
        where = f"{part.name} in {part.file.path}"
        if isinstance(part, StoredTensor) and not part.is_float:
            raise LitgenError(f"{where} is {part.dtype}, but with no quantization_config weights must be floats.")
        if part.shape != (rows, *shape[1:]):
            raise LitgenError(f"{where} has shape {part.shape}, but the config needs {(rows, *shape[1:])}.")
        if _storage(part) != _storage(match.parts[0]):
            raise LitgenError(f"{where} is not quantised like {match.parts[0].name}, with which it is multiplied.")


def _same_values(first: Any, second: Any) -> bool:
    if _storage(first) or _storage(second) or first.dtype != second.dtype:
        return False
    return all(torch.equal(a, b) for (_, a), (_, b) in zip(first.slices(), second.slices(), strict=True))


def _is_filler(name: str, tensors: dict[str, Any]) -> bool:
    """AutoGPTQ gives every matrix a bias, of zeros where the model has none."""
    weight = tensors.get(name.removesuffix("bias") + "weight")
    return name.endswith(".bias") and isinstance(weight, StoredCodes) and not tensors[name].read().any()


def match_tensors(model: GPT, tensors: dict[str, Any], family: Family, where: str) -> dict[str, Match]:
    """A match for each parameter. A tied head has none, unless the checkpoint's head differs from its embedding."""
    prefix = re.compile(rf"(?:^|(?<=\.))(?:{'|'.join(map(re.escape, family.prefixes))})")
    unused: dict[str, Any] = {}
    for name, tensor in tensors.items():
        if not name.endswith(family.not_weights) and unused.setdefault(prefix.sub("", name), tensor) is not tensor:
            raise LitgenError(
                f"{where} holds one weight under two names: {name} and {unused[prefix.sub('', name)].name}."
            )

    matches, missing = {}, {}
    for name, parameter in named_weights(model).items():
        spellings = _spellings(name, family)
        names, how = next((way for way in spellings if way[0][0] in unused), spellings[0])
        parts = [unused.pop(part) for part in names if part in unused]
        if len(parts) < len(names):
            missing[name] = [part for part in names if not any(found.name.endswith(part) for found in parts)]
        else:
            matches[name] = Match(parts, how, tuple(parameter.shape))
            _check(matches[name], model.config)

    if model.config.tie_embeddings and HEAD in matches:
        if missing.pop(EMBEDDING, None) or _same_values(matches[HEAD].parts[0], matches[EMBEDDING].parts[0]):
            matches[EMBEDDING] = matches.pop(HEAD)
    elif model.config.tie_embeddings:
        del missing[HEAD]
    problems = []
    if missing:
        problems.append(f"lacks {some(part for parts in missing.values() for part in parts)}")
    if extra := [tensor.name for tensor in unused.values() if not _is_filler(tensor.name, tensors)]:
        problems.append(f"has tensors that the model has no place for: {some(extra)}")
    if problems:
        raise LitgenError(f"{where} {', and '.join(problems)}.")
    return matches
