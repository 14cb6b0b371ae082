"""Round a matrix to 8 or 4 bits, a chunk at a time and with no calibration data."""

from collections.abc import Iterable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from litgen.errors import LitgenError
from litgen.ops.packed import BITS, Packed, QuantConfig, QuantizedRows

_CPU_CHUNK = 1 << 18  # weights worked on at a time, so that they stay in cache
_MIN_SCALE = 2.0**-24  # of float16

Chunks = Iterable[tuple[int, Tensor]]  # rows of a matrix, each chunk with the index of its first


def _float_chunks(chunks: Chunks, device: torch.device) -> Iterator[tuple[int, Tensor]]:
    for start, rows in chunks:
        step = max(1, _CPU_CHUNK // rows.shape[1]) if device.type == "cpu" else len(rows)
        for offset in range(0, len(rows), step):
            yield start + offset, rows[offset : offset + step].to(device).to(torch.float32, copy=True)


def compute_channel_scales(chunks: Chunks, num_inputs: int, device: torch.device) -> Tensor:
    """Measure each column's size. Dividing by it stops a few large columns from setting the step for their groups."""
    total = torch.zeros(num_inputs, dtype=torch.int64, device=device)
    for _, rows in _float_chunks(chunks, device):
        squares = rows.square_()
        relative = squares.div_(squares.mean(1, keepdim=True).clamp_(min=1e-30) / 4096)
        total += relative.int().sum(0)  # as integers, so that it does not matter how the rows were chunked
    return (total / total.float().mean().clamp(min=1)).sqrt().clamp(1 / 16, 16)


def _round(rows: Tensor, config: QuantConfig) -> QuantizedRows:
    bits = BITS[config.kind]
    max_code = 2**bits - 1
    zero_steps = 2 ** (8 - bits)  # a zero point has 8 bits, so it can lie between codes
    groups = F.pad(rows, (0, -rows.shape[1] % config.group)).view(len(rows), -1, config.group)

    def to_codes(scale: Tensor, zero: Tensor) -> Tensor:
        return torch.addcmul(zero, groups, 1 / scale).round_().clamp_(0, max_code)

    low = groups.amin(-1, keepdim=True).clamp_(max=0)
    high = groups.amax(-1, keepdim=True).clamp_(min=0)
    scale = ((high - low) / max_code).clamp_(min=_MIN_SCALE)
    zero = -low / scale
    if bits == 4:  # fit a line through the first rounding, by least squares
        codes = to_codes(scale, zero)
        mean_code = codes.mean(-1, keepdim=True)
        centred = codes.sub_(mean_code)
        variance = torch.linalg.vecdot(centred, centred)[..., None]
        slope = torch.linalg.vecdot(centred, groups)[..., None] / variance
        scale = torch.where(variance > 0, slope, scale).clamp_(min=_MIN_SCALE)
        zero = mean_code - groups.mean(-1, keepdim=True) / scale
    scale = scale.half()
    zero = (zero * zero_steps).round_().clamp_(0, 255)
    codes = to_codes(scale.float(), zero / zero_steps).to(torch.int16).to(torch.uint8)  # quicker than in one step
    return QuantizedRows(codes.flatten(1), scale[..., 0], zero[..., 0].to(torch.uint8))


def quantise_chunks(
    chunks: Chunks, config: QuantConfig, channel_scales: Tensor | None, device: torch.device
) -> Iterator[tuple[int, QuantizedRows]]:
    for start, rows in _float_chunks(chunks, device):
        if channel_scales is not None:
            rows.div_(channel_scales)
        yield start, _round(rows, config)


def check_finite(name: str, weight: Packed) -> None:
    if not weight.scales.amax().isfinite():
        raise LitgenError(f"{name} cannot be quantised: it has values that are huge or not numbers.")
