"""Match a checkpoint's tensors to a model's weights, accounting for every one on both sides."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from litgen.checkpoints.files import StoredTensor
from litgen.checkpoints.names import is_unused_part
from litgen.checkpoints.quantised import StoredQuantized, dequantised, with_expert_orders
from litgen.checkpoints.weight_names import SourceSlice, candidate_names, format_names, prefix_stripper
from litgen.errors import LitgenError
from litgen.model import GPT
from litgen.model.families.family import Family
from litgen.model.weights import EMBEDDING, HEAD, Role, named_weights, roles_of
from litgen.ops.packed import PANEL, QuantizedRows, stacked_config

WEIGHTS_PER_CHUNK = 1 << 22
_ROW_PER_TOKEN = (EMBEDDING, HEAD, "lm_head.bias")

Stored = StoredTensor | StoredQuantized


@dataclass(frozen=True)
class MappedWeight:
    """The stored tensors that make up one weight."""

    parts: list[Stored]  # all plain, or all quantised
    slices: list[SourceSlice]  # the rows to take from each
    shape: tuple[int, ...]
    is_transposed: bool
    has_own_dtype: bool = True  # if not, it takes that of the other weights

    @property
    def quantised(self) -> StoredQuantized | None:
        """Its first part with the settings of the whole, if it is stored quantised."""
        parts = [part for part in self.parts if isinstance(part, StoredQuantized)]
        if not parts:
            return None
        layouts = [(source.num_rows, part.quant_config) for part, source in zip(parts, self.slices, strict=True)]
        return replace(parts[0], quant_config=stacked_config(layouts))

    @property
    def dtype(self) -> torch.dtype | None:
        dtypes = {part.dtype for part in self.parts if isinstance(part, StoredTensor)}
        if not dtypes or not self.has_own_dtype:
            return None
        dtype = dtypes.pop()
        is_usable = not dtypes and dtype != torch.float64
        return dtype if is_usable and isinstance(dtype, torch.dtype) else torch.float32

    def chunks(self, rows: np.ndarray | None = None) -> Iterator[tuple[int, Tensor]]:
        """Read these rows of a plain weight, by default all, in bounded chunks, each with the index of its first."""
        if self.is_transposed:
            assert isinstance(self.parts[0], StoredTensor)
            whole = self.parts[0].read().flatten(0, -2).t()
            yield 0, whole if rows is None else whole[torch.from_numpy(rows)]
            return
        for start, part, span, chosen in self._reads(rows):
            assert isinstance(part, StoredTensor)
            values = part.rows(span)
            yield start, values if chosen is None else values[chosen]

    def quantised_chunks(self, rows: np.ndarray | None = None) -> Iterator[tuple[int, QuantizedRows]]:
        """Do the same for a weight that is stored quantised."""
        for start, part, span, chosen in self._reads(rows):
            assert isinstance(part, StoredQuantized)
            codes = part.rows(span)
            yield start, codes if chosen is None else codes.take(chosen)

    def _reads(self, rows: np.ndarray | None) -> Iterator[tuple[int, Stored, slice, Tensor | None]]:
        """Yield where each chunk goes, the stored span that holds it, and which rows of that, if not all."""
        rows_per_chunk = max(1, WEIGHTS_PER_CHUNK // math.prod(self.shape[1:]) // PANEL) * PANEL
        part_start = 0
        num_done = 0
        for part, source in zip(self.parts, self.slices, strict=True):
            stored_rows = np.arange(source.num_rows) if source.rows is None else source.rows
            if rows is not None:
                is_in_part = (part_start <= rows) & (rows < part_start + source.num_rows)
                stored_rows = stored_rows[rows[is_in_part] - part_start]
            part_start += source.num_rows
            cuts = {*range(0, len(stored_rows), rows_per_chunk), len(stored_rows)}
            if isinstance(part, StoredQuantized):  # a chunk of a mixed weight has to have one layout
                ends = np.cumsum([num_rows for num_rows, _ in part.quant_config.parts])
                cuts.update(np.searchsorted(stored_rows, ends).tolist())
            for first, end in pairwise(sorted(cuts)):
                wanted = stored_rows[first:end]
                span = slice(int(wanted.min()), int(wanted.max()) + 1)
                is_whole_span = (np.diff(wanted) == 1).all()
                yield num_done, part, span, None if is_whole_span else torch.from_numpy(wanted - span.start)
                num_done += len(wanted)


def _check_shapes(mapped: MappedWeight) -> None:
    for part, source in zip(mapped.parts, mapped.slices, strict=True):
        where = f"{part.name} in {part.file.path}"
        if isinstance(part, StoredTensor) and not part.is_float:
            raise LitgenError(f"{where} is {part.dtype}, but with no quantization_config weights must be floats.")
        needed = mapped.shape[::-1] if mapped.is_transposed else (source.num_stored_rows, *mapped.shape[1:])
        found = part.shape
        if len(found) == 3:  # a stack of matrices counts as one
            found = (found[0] * found[1], found[2])
        if found != needed:
            raise LitgenError(f"{where} has shape {part.shape}, but the config needs {needed}.")


def _are_quantised_alike(first: StoredQuantized, second: StoredQuantized) -> bool:
    if first.quant_config != second.quant_config:
        return False
    if first.order is None or second.order is None or first.order is second.order:
        return True
    return torch.equal(first.order, second.order)


def _with_common_storage(mapped: MappedWeight, role: Role) -> MappedWeight:
    """Bring the parts of one weight to a common storage, or refuse them."""
    quantised = [part for part in mapped.parts if isinstance(part, StoredQuantized)]
    if quantised and role & Role.LATENT_UP:
        return replace(mapped, parts=[dequantised(part, torch.float32) for part in quantised], has_own_dtype=False)
    if len(quantised) < len(mapped.parts):  # the quantiser may have left out only some, such as one expert
        dtype = next(part.dtype for part in mapped.parts if isinstance(part, StoredTensor))
        assert isinstance(dtype, torch.dtype)  # a float, as was checked with the shapes
        parts = [dequantised(part, dtype) if isinstance(part, StoredQuantized) else part for part in mapped.parts]
        return replace(mapped, parts=list(parts))
    if len(quantised) > 1 and role & Role.EXPERT:
        quantised = with_expert_orders(quantised)
    first, *others = quantised
    may_differ = not role & Role.EXPERT and not any(part.quant_config.desc_act for part in quantised)
    for part in others:
        if not may_differ and not _are_quantised_alike(first, part):
            raise LitgenError(
                f"{part.name} in {part.file.path} is not quantised like {first.name}, with which it is stacked."
            )
    return replace(mapped, parts=list(quantised))


def stack_rows(parts: list[Stored], shape: tuple[int, ...], role: Role) -> MappedWeight:
    """Map a matrix that is made of all the rows of these tensors, in order."""
    slices = [SourceSlice(part.name, math.prod(part.shape[:-1]), None) for part in parts]
    return _with_common_storage(MappedWeight(parts, slices, shape, is_transposed=False), role)


def have_same_values(first: MappedWeight, second: MappedWeight) -> bool:
    if first.quantised or first.dtype != second.dtype or first.slices[0].num_rows != second.slices[0].num_rows:
        return False
    return all(torch.equal(a, b) for (_, a), (_, b) in zip(first.chunks(), second.chunks(), strict=True))


def is_filler_bias(name: str, tensors: Mapping[str, Stored]) -> bool:
    """AutoGPTQ gives every matrix a bias, of zeros where the model has none."""
    bias = tensors.get(name)
    if not name.endswith(".bias") or not isinstance(bias, StoredTensor):
        return False
    return isinstance(tensors.get(name.removesuffix("bias") + "weight"), StoredQuantized) and not bias.read().any()


def _by_short_name(tensors: Mapping[str, Stored], family: Family, where: str) -> dict[str, Stored]:
    strip_prefixes = prefix_stripper(family)
    found: dict[str, Stored] = {}
    for name, tensor in tensors.items():
        if name.endswith(family.ignore_suffixes) or is_unused_part(name):
            continue
        other = found.setdefault(strip_prefixes(name), tensor)
        if other is not tensor:
            raise LitgenError(f"{where} holds one weight under two names: {name} and {other.name}.")
    return found


def map_weights(
    model: GPT, tensors: Mapping[str, Stored], family: Family, *, where: str, is_tied: bool, resize_vocab: bool
) -> dict[str, MappedWeight]:
    """Find the stored tensors of each weight. A tied head has none, unless it differs from the stored embedding.

    With `resize_vocab`, the embedding and head may be stored with more or fewer rows than the model has.
    """
    found = _by_short_name(tensors, family, where)
    roles = roles_of(model)
    unused = dict(found)
    mapping: dict[str, MappedWeight] = {}
    missing: dict[str, list[str]] = {}
    for name, weight in named_weights(model).items():
        shape = tuple(weight.shape)
        candidates = candidate_names(name, shape, family, model.config)
        slices, is_transposed = next((each for each in candidates if each.slices[0].name in found), candidates[0])
        for source in slices:
            unused.pop(source.name, None)
        if absent := [source.name for source in slices if source.name not in found]:
            missing[name] = absent
            continue
        parts = [found[source.name] for source in slices]
        if resize_vocab and name in _ROW_PER_TOKEN:
            num_stored = parts[0].shape[0]
            slices = [SourceSlice(slices[0].name, num_stored, np.arange(min(shape[0], num_stored)))]
        mapped = MappedWeight(parts, slices, shape, is_transposed and isinstance(parts[0], StoredTensor))
        _check_shapes(mapped)
        mapping[name] = _with_common_storage(mapped, roles.get(name, Role.OTHER))

    if is_tied and HEAD not in mapping:
        del missing[HEAD]
    elif is_tied and (EMBEDDING in missing or have_same_values(mapping[HEAD], mapping[EMBEDDING])):
        missing.pop(EMBEDDING, None)
        mapping[EMBEDDING] = mapping.pop(HEAD)
    problems = []
    if missing:
        problems.append(f"lacks {format_names(name for names in missing.values() for name in names)}")
    if extra := [tensor.name for tensor in unused.values() if not is_filler_bias(tensor.name, tensors)]:
        problems.append(f"has tensors that the model has no place for: {format_names(extra)}")
    if problems:
        raise LitgenError(f"{where} {', and '.join(problems)}.")
    return mapping
