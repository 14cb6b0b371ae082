"""Fill one rank's part of a weight from its rows, casting, quantising and slicing them on the way."""

from collections.abc import Callable, Iterable

import numpy as np
import torch
from torch import Tensor

from litgen.errors import LitgenError
from litgen.loader.quantise import Chunks, check_finite, compute_channel_scales, quantise_chunks
from litgen.loader.weight_mapping import MappedWeight
from litgen.ops.packed import Packed, QuantizedRows, Weight
from litgen.planner.weight_spec import WeightSpec

ReadRows = Callable[[np.ndarray | None], Chunks]  # reads these rows of the whole weight, or all, with every column


def select_columns(values: Tensor, columns: np.ndarray | None) -> Tensor:
    if columns is None:
        return values
    is_one_run = columns[-1] - columns[0] == len(columns) - 1
    return values[:, columns[0] : columns[-1] + 1] if is_one_run else values[:, torch.from_numpy(columns)]


def write_mapped(name: str, mapped: MappedWeight, spec: WeightSpec, target: Weight) -> None:
    """Fill a weight from a checkpoint."""
    if (stored := mapped.quantised) is None:
        write_floats(name, mapped.chunks, spec, target)
        return
    assert isinstance(target, Packed)
    _write_codes(mapped.quantised_chunks(spec.shard.rows), stored.channel_scales, spec, target)
    if target.order is not None and stored.order is not None:
        target.order.copy_(stored.order)


def write_floats(name: str, read: ReadRows, spec: WeightSpec, target: Weight) -> None:
    """Fill a weight from rows of floats."""

    def own_part() -> Chunks:
        return ((start, select_columns(rows, spec.shard.columns)) for start, rows in read(spec.shard.rows))

    if not isinstance(target, Packed):
        _copy(name, own_part(), target)
        return
    device = target.device
    channel_scales = None
    if spec.quant_config is not None and spec.sliced_quant_config is not None:
        # Round as the whole matrix would be rounded, so that the number of ranks changes no code.
        if spec.quant_config.smoothed:
            channel_scales = compute_channel_scales(read(None), spec.shape[-1], device)
        codes = quantise_chunks(read(spec.shard.rows), spec.quant_config, channel_scales, device)
        _write_codes(codes, channel_scales, spec, target)
    else:
        if target.channel_scales is not None:
            channel_scales = target.channel_scales.copy_(compute_channel_scales(own_part(), target.shape[-1], device))
        for start, rows in quantise_chunks(own_part(), target.quant_config, channel_scales, device):
            target.write(start, rows)
    check_finite(name, target)


def _copy(name: str, chunks: Chunks, target: Tensor) -> None:
    for start, rows in chunks:
        written = target[start : start + len(rows)].copy_(rows)
        if target.dtype == torch.float16 and rows.dtype != torch.float16 and written.isinf().any():
            raise LitgenError(f"{name} has values too large for float16. Use precision bf16-true or 32-true.")


def _write_codes(
    chunks: Iterable[tuple[int, QuantizedRows]], channel_scales: Tensor | None, spec: WeightSpec, target: Packed
) -> None:
    """Write this rank's columns of rows that were quantised whole."""
    assert spec.quant_config is not None
    columns = spec.shard.columns
    for start, rows in chunks:
        if columns is not None:
            rows = rows.take_columns(columns, spec.quant_config, target.quant_config.group)
        target.write(start, rows)
    if target.channel_scales is not None and channel_scales is not None:
        target.channel_scales.copy_(select_columns(channel_scales[None], columns)[0])
