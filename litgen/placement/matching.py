"""Match a checkpoint's tensors to a model's parameters, accounting for every one on both sides."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from litgen.checkpoints.tensors import StoredTensor
from litgen.errors import LitgenError
from litgen.model import GPT, Config
from litgen.model.families.family import Family, Stored, stored

EMBEDDING, HEAD = "transformer.wte.weight", "lm_head.weight"


@dataclass(frozen=True)
class Match:
    """The stored tensors that make up one parameter."""

    parts: list[StoredTensor]
    how: Stored

    @property
    def dtype(self) -> torch.dtype:
        dtypes = {part.dtype for part in self.parts}
        dtype = dtypes.pop() if len(dtypes) == 1 else torch.float32
        return dtype if isinstance(dtype, torch.dtype) and dtype != torch.float64 else torch.float32

    def pieces(self, target: Tensor, config: Config) -> Iterator[tuple[Tensor, Tensor]]:
        """Views that cover `target`, each with the stored rows that belong in it."""
        if self.how.interleaved:
            sizes, start, runs = _qkv_rows(config), 0, []
            for views in zip(*(part.chunk(config.n_query_groups) for part in target.split(sizes)), strict=True):
                for view in views:
                    runs.append((view, self.parts[0], start))
                    start += len(view)
        else:
            target = target.t() if self.how.transposed else target
            views = target.split([part.shape[0] for part in self.parts])
            runs = [(view, part, 0) for view, part in zip(views, self.parts, strict=True)]
        for view, part, start in runs:
            for offset, rows in part.slices(start, start + len(view)):
                yield view[offset : offset + len(rows)], rows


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


def _check(match: Match, shape: tuple[int, ...], config: Config) -> None:
    shape = shape[::-1] if match.how.transposed else shape
    for part, rows in zip(match.parts, shape[:1] if len(match.parts) == 1 else _qkv_rows(config), strict=True):
        if not isinstance(part.dtype, torch.dtype):
            raise LitgenError(
                f"{part.name} in {part.file.path} is {part.dtype}; weights must be floats of 16 bits or more."
            )
        if part.shape != (rows, *shape[1:]):
            raise LitgenError(
                f"{part.name} in {part.file.path} has shape {part.shape}, but the config needs {(rows, *shape[1:])}."
            )


def _same_values(first: StoredTensor, second: StoredTensor) -> bool:
    if first.dtype != second.dtype:
        return False
    return all(torch.equal(a, b) for (_, a), (_, b) in zip(first.slices(), second.slices(), strict=True))


def match_tensors(model: GPT, tensors: dict[str, StoredTensor], family: Family, where: str) -> dict[str, Match]:
    """A match for each parameter. A tied head has none, unless the checkpoint's head differs from its embedding."""
    prefix = re.compile(rf"(?:^|(?<=\.))(?:{'|'.join(map(re.escape, family.prefixes))})")
    unused: dict[str, StoredTensor] = {}
    for name, tensor in tensors.items():
        if not name.endswith(family.not_weights) and unused.setdefault(prefix.sub("", name), tensor) is not tensor:
            raise LitgenError(
                f"{where} holds one weight under two names: {name} and {unused[prefix.sub('', name)].name}."
            )

    matches, missing = {}, {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        spellings = _spellings(name, family)
        names, how = next((way for way in spellings if way[0][0] in unused), spellings[0])
        parts = [unused.pop(part) for part in names if part in unused]
        if len(parts) < len(names):
            missing[name] = [part for part in names if not any(found.name.endswith(part) for found in parts)]
        else:
            matches[name] = Match(parts, how)
            _check(matches[name], tuple(parameter.shape), model.config)

    if model.config.tie_embeddings and HEAD in matches:
        if missing.pop(EMBEDDING, None) or _same_values(matches[HEAD].parts[0], matches[EMBEDDING].parts[0]):
            matches[EMBEDDING] = matches.pop(HEAD)
    elif model.config.tie_embeddings:
        del missing[HEAD]
    problems = []
    if missing:
        problems.append(f"lacks {some(part for parts in missing.values() for part in parts)}")
    if unused:
        problems.append(f"has tensors that the model has no place for: {some(t.name for t in unused.values())}")
    if problems:
        raise LitgenError(f"{where} {', and '.join(problems)}.")
    return matches
