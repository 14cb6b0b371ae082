"""Match a checkpoint's tensors to a model's parameters, accounting for every one on both sides."""

import math
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch

from litgen.checkpoints.files import StoredTensor
from litgen.checkpoints.names import is_unused_part, strip_wrapper_prefixes
from litgen.checkpoints.quantised import StoredQuantized, dequantised, with_expert_orders
from litgen.errors import LitgenError
from litgen.model import GPT, Config
from litgen.model.families.family import Family, stored
from litgen.model.weights import EMBEDDING, HEAD, named_weights
from litgen.ops.packed import PANEL, QuantizedRows
from litgen.planner.weight_spec import WeightSpec

_SLICE = 1 << 22  # weights
_BY_TOKEN = (EMBEDDING, HEAD, "lm_head.bias")  # these have a row for each token


class SourceSlice(NamedTuple):
    """Some of a parameter's rows, as a checkpoint should have them."""

    name: str
    size: int  # the rows that the stored tensor has
    rows: np.ndarray | None  # those that are ours, in our order; `None` is all

    @property
    def taken(self) -> int:
        return self.size if self.rows is None else len(self.rows)


@dataclass(frozen=True)
class MappedWeight:
    """The stored tensors that make up one parameter."""

    parts: list[Any]  # all `StoredTensor`, or all `StoredQuantized`
    pieces: list[SourceSlice]
    shape: tuple[int, ...]
    transposed: bool

    @property
    def form(self) -> WeightSpec:
        if isinstance(self.parts[0], StoredQuantized):
            return WeightSpec(self.shape, None, self.parts[0].quant_config)
        dtypes = {part.dtype for part in self.parts}
        return WeightSpec(
            self.shape, dtypes.pop() if len(dtypes) == 1 and torch.float64 not in dtypes else torch.float32
        )

    @property
    def channel_scales(self) -> Any:
        return self.parts[0].channel_scales

    def slices(self) -> Iterator[tuple[int, Any]]:
        """The parameter's rows in bounded lots, each with the index of its first."""
        if self.transposed:
            yield 0, self.parts[0].read().flatten(0, -2).t()
            return
        done, step = 0, max(1, _SLICE // math.prod(self.shape[1:]) // PANEL) * PANEL
        for part, piece in zip(self.parts, self.pieces, strict=True):
            index = np.arange(piece.size) if piece.rows is None else piece.rows
            for wanted in np.split(index, range(step, len(index), step)):
                rows = part.rows(slice(int(wanted.min()), int(wanted.max()) + 1))
                if (np.diff(wanted) != 1).any():
                    chosen = torch.from_numpy(wanted - wanted.min())
                    rows = (
                        QuantizedRows(*(values[chosen] for values in rows))
                        if isinstance(rows, QuantizedRows)
                        else rows[chosen]
                    )
                yield done, rows
                done += len(wanted)


def format_names(names: Iterable[str]) -> str:
    """A list that stays readable when it is long."""
    names = list(names)
    return ", ".join(names[:6]) + (f" and {len(names) - 6} more" if len(names) > 6 else "")


def shortener(family: Family) -> Callable[[str], str]:
    """Return a function that drops wrappers' and the family's prefixes from a stored name."""
    prefixes = re.compile(rf"(?:^|(?<=\.))(?:{'|'.join(map(re.escape, family.prefixes))})")
    return lambda name: prefixes.sub("", strip_wrapper_prefixes(name))


def candidate_names(
    name: str, shape: tuple[int, ...], family: Family, config: Config
) -> list[tuple[list[SourceSlice], bool]]:
    """The ways that a parameter may be stored, the usual one first, each with whether it is transposed."""
    module, _, kind = name.rpartition(".")
    numbers, pattern = re.findall(r"(?<=\.)\d+(?=\.)", module), re.sub(r"(?<=\.)\d+(?=\.)", "{}", module)
    ways = []
    for how in filter(None, [family.modules.get(pattern, stored(pattern)), family.aliases.get(pattern)]):
        parts = how.parts * (config.n_expert if "{expert}" in how.parts[0].name else 1)
        sizes = config.qkv_rows if len(how.parts) == 3 else [shape[0] // len(parts)] * len(parts)
        pieces = []
        for index, (part, size) in enumerate(zip(parts, sizes, strict=True)):
            stored_name = part.name.format(*numbers, expert=index) + ("" if part.is_bare else f".{kind}")
            pieces.append(SourceSlice(stored_name, *(part.rows(config) if part.rows else (size, None))))
        ways.append((pieces, how.transposed and len(shape) == 2))
    return ways


def _check_shapes(match: MappedWeight) -> None:
    for part, piece in zip(match.parts, match.pieces, strict=True):
        where = f"{part.name} in {part.file.path}"
        if isinstance(part, StoredTensor) and not part.is_float:
            raise LitgenError(f"{where} is {part.dtype}, but with no quantization_config weights must be floats.")
        needed = match.shape[::-1] if match.transposed else (piece.size, *match.shape[1:])
        if needed != ((math.prod(part.shape[:-1]), part.shape[-1]) if len(part.shape) == 3 else part.shape):
            raise LitgenError(f"{where} has shape {part.shape}, but the config needs {needed}.")


def _quantised_alike(first: StoredQuantized, second: StoredQuantized) -> bool:
    if first.quant_config != second.quant_config:
        return False
    if first.order is None or second.order is None or first.order is second.order:
        return True
    return torch.equal(first.order, second.order)


def _stackable(match: MappedWeight) -> MappedWeight:
    """Bring the parts of one parameter to a common storage, or refuse them."""
    parts = match.parts
    plain = [part for part in parts if isinstance(part, StoredTensor)]
    if plain:  # the quantiser may have left out only some, such as a block's values or one expert
        dtype = plain[0].dtype
        assert isinstance(dtype, torch.dtype)  # a float, as was checked with the shapes
        parts = [dequantised(part, dtype) if isinstance(part, StoredQuantized) else part for part in parts]
        return replace(match, parts=parts)
    if len(parts) > 1 and ".experts." in match.pieces[0].name:
        parts = with_expert_orders(parts)
    for part in parts[1:]:
        if not _quantised_alike(parts[0], part):
            raise LitgenError(
                f"{part.name} in {part.file.path} is not quantised like {parts[0].name}, with which it is stacked."
            )
    return replace(match, parts=parts)


def _common_rows(piece: SourceSlice, num_stored: int) -> SourceSlice:
    """Take only the rows that both the stored vocabulary and the model's have."""
    return SourceSlice(piece.name, num_stored, np.arange(min(piece.size, num_stored)))


def _same_values(first: MappedWeight, second: MappedWeight) -> bool:
    if first.form != second.form or first.form.quant_config or first.pieces[0].taken != second.pieces[0].taken:
        return False
    return all(torch.equal(a, b) for (_, a), (_, b) in zip(first.slices(), second.slices(), strict=True))


def _is_filler(name: str, tensors: dict[str, Any]) -> bool:
    """AutoGPTQ gives every matrix a bias, of zeros where the model has none."""
    weight = tensors.get(name.removesuffix("bias") + "weight")
    return name.endswith(".bias") and isinstance(weight, StoredQuantized) and not tensors[name].read().any()


def match_tensors(
    model: GPT, tensors: dict[str, Any], family: Family, where: str, tied: bool, *, resize_vocab: bool = False
) -> dict[str, MappedWeight]:
    """Find the stored tensors of each parameter. A tied head has none, unless it differs from the stored embedding.

    With `resize_vocab`, the embedding and head may be stored with more or fewer rows than the model has.
    """
    shorten = shortener(family)
    found: dict[str, Any] = {}
    for name, tensor in tensors.items():
        short = shorten(name)
        is_weight = not name.endswith(family.ignore_suffixes) and not is_unused_part(name)
        if is_weight and found.setdefault(short, tensor) is not tensor:
            raise LitgenError(f"{where} holds one weight under two names: {name} and {found[short].name}.")

    matches, missing, unused = {}, {}, dict(found)
    for name, parameter in named_weights(model).items():
        ways = candidate_names(name, tuple(parameter.shape), family, model.config)
        pieces, transposed = next((way for way in ways if way[0][0].name in found), ways[0])
        parts = [found[piece.name] for piece in pieces if piece.name in found]
        for piece in pieces:
            unused.pop(piece.name, None)
        if len(parts) < len(pieces):
            missing[name] = [piece.name for piece in pieces if piece.name not in found]
        else:
            is_transposed = transposed and isinstance(parts[0], StoredTensor)
            if resize_vocab and name in _BY_TOKEN:
                pieces = [_common_rows(pieces[0], parts[0].shape[0])]
            match = MappedWeight(parts, pieces, tuple(parameter.shape), is_transposed)
            _check_shapes(match)
            matches[name] = _stackable(match)

    if tied and HEAD in matches:
        if missing.pop(EMBEDDING, None) or _same_values(matches[HEAD], matches[EMBEDDING]):
            matches[EMBEDDING] = matches.pop(HEAD)
    elif tied:
        del missing[HEAD]
    problems = []
    if missing:
        problems.append(f"lacks {format_names(part for parts in missing.values() for part in parts)}")
    if extra := [tensor.name for tensor in unused.values() if not _is_filler(tensor.name, tensors)]:
        problems.append(f"has tensors that the model has no place for: {format_names(extra)}")
    if problems:
        raise LitgenError(f"{where} {', and '.join(problems)}.")
    return matches
