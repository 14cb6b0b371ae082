"""Round a matrix to 8 or 4 bits, a chunk at a time and with no calibration data."""

from collections.abc import Iterable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from litgen.errors import LitgenError
from litgen.ops.packed import BITS, Packed, QuantConfig, QuantizedRows

_CPU_CHUNK = 1 << 18  # weights worked on at a time, so that they stay in cache
_MIN_SCALE = 2.0**-24  # of float16
_OCTAVE = 128  # see `_integer_logs`
_LOWEST_LOG = -12 * _OCTAVE  # against a row's largest weight, so that a few vanishing ones cannot decide a column

Chunks = Iterable[tuple[int, Tensor]]  # rows of a matrix, each chunk with the index of its first


def _float_chunks(chunks: Chunks, device: torch.device) -> Iterator[tuple[int, Tensor]]:
    for start, rows in chunks:
        step = max(1, _CPU_CHUNK // rows.shape[1]) if device.type == "cpu" else len(rows)
        for offset in range(0, len(rows), step):
            yield start + offset, rows[offset : offset + step].to(device).to(torch.float32, copy=True)


def _integer_logs(rows: Tensor) -> Tensor:
    """Read float32 magnitudes as integers, which rise by `_OCTAVE` with each doubling. It overwrites the rows."""
    return rows.abs_().view(torch.int32).bitwise_right_shift_(16)


def compute_channel_scales(chunks: Chunks, num_inputs: int, device: torch.device) -> Tensor:
    """Measure each column's typical size: the geometric mean of its weights, relative to the median column's.

    A column's rounding error is in proportion to its scale. Where an input is huge, training leaves most of its column
    tiny, so those weights need the finest steps. A root mean square would miss that, because such a column is often
    large in some rows: those that make a massive activation, or the queries and keys that are stacked above the values.
    """
    # Integers, so that it does not matter how the rows were chunked.
    total = torch.zeros(num_inputs, dtype=torch.int64, device=device)
    count = torch.zeros_like(total)
    for _, rows in _float_chunks(chunks, device):
        logs = _integer_logs(rows)
        is_counted = logs.sign()  # a pruned weight says nothing of the size of the others
        relative = logs.sub_(logs.amax(1, keepdim=True)).clamp_(min=_LOWEST_LOG)
        total += relative.mul_(is_counted).sum(0, dtype=torch.int32)
        count += is_counted.sum(0, dtype=torch.int32)
    octaves = total.double() / (count * _OCTAVE)  # NaN for a column of zeros
    scales = (octaves - octaves.nanmedian()).exp2()
    return scales.nan_to_num(0).clamp(1 / 16, 16).float()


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
