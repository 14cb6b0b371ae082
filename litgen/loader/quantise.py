"""Round a matrix to 8 or 4 bits, a slice at a time and with no calibration data."""

from collections.abc import Callable, Iterable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from litgen.errors import LitgenError
from litgen.ops.packed import Packed, QuantConfig, QuantizedRows

_CPU_PIECE = 1 << 18  # weights worked on at a time, so that they stay in cache
_SMALLEST_SCALE = 2.0**-24  # of float16
_ENDS = ("transformer.wte.weight", "lm_head.weight")  # four bits here would add a quarter to the error
# Small, or read otherwise than by a product, or deciding a choice.
_KEPT = tuple(f"{name}.weight" for name in ("wpe", "conv", "in_proj_a", "in_proj_b", "mlp.gate", "shared_gate"))
_TOLERANT = ("attn.proj.weight", "fc_1.weight")  # these lose little from larger groups

Slices = Callable[[], Iterable[tuple[int, Tensor]]]  # rows of a matrix, each lot with the index of its first


def packing_for(name: str, shape: tuple[int, ...], quantize: str | None) -> QuantConfig | None:
    if quantize is None or len(shape) < 2 or name.endswith(_KEPT):
        return None
    if quantize == "int8" or name in _ENDS:
        return QuantConfig("int8", next((size for size in (128, 64) if not shape[-1] % size), 32))
    return QuantConfig("int4", 64 if name.endswith(_TOLERANT) and not shape[-1] % 64 else 32, smoothed=True)


def _pieces(slices: Slices, device: torch.device) -> Iterator[tuple[int, Tensor]]:
    for start, rows in slices():
        step = max(1, _CPU_PIECE // rows.shape[1]) if device.type == "cpu" else len(rows)
        for offset in range(0, len(rows), step):
            yield start + offset, rows[offset : offset + step].to(device).to(torch.float32, copy=True)


def _column_sizes(slices: Slices, target: Packed) -> Tensor:
    """Dividing by these stops a few large columns from setting the step for their groups."""
    total = torch.zeros(target.shape[-1], dtype=torch.int64, device=target.device)
    for _, rows in _pieces(slices, target.device):
        squares = rows.square_()  # summed as integers, so that it does not matter how the rows were sliced
        total += squares.div_(squares.mean(1, keepdim=True).clamp_(min=1e-30) / 4096).int().sum(0)
    return (total / total.float().mean().clamp(min=1)).sqrt().clamp(1 / 16, 16)


def _round(rows: Tensor, target: Packed) -> QuantizedRows:
    top, fineness = 2**target.bits - 1, 2 ** (8 - target.bits)
    groups = F.pad(rows, (0, target.padded_inputs - rows.shape[1])).view(len(rows), -1, target.quant_config.group)

    def codes(scale: Tensor, zero: Tensor) -> Tensor:
        return torch.addcmul(zero, groups, 1 / scale).round_().clamp_(0, top)

    low, high = groups.amin(-1, keepdim=True).clamp_(max=0), groups.amax(-1, keepdim=True).clamp_(min=0)
    scale = ((high - low) / top).clamp_(min=_SMALLEST_SCALE)
    zero = -low / scale
    if target.bits == 4:  # fit a line through the first rounding, by least squares
        centred = codes(scale, zero)
        middle = centred.mean(-1, keepdim=True)
        spread = torch.linalg.vecdot(centred.sub_(middle), centred)[..., None]
        fitted = torch.linalg.vecdot(centred, groups)[..., None] / spread
        scale = torch.where(spread > 0, fitted, scale).clamp_(min=_SMALLEST_SCALE)
        zero = middle - groups.mean(-1, keepdim=True) / scale
    scale, zero = scale.half(), (zero * fineness).round_().clamp_(0, 255)
    rounded = codes(scale.float(), zero / fineness).to(torch.int16).to(torch.uint8)  # quicker than in one step
    return QuantizedRows(rounded.flatten(1), scale[..., 0], zero[..., 0].to(torch.uint8))


def quantise(name: str, slices: Slices, target: Packed) -> None:
    if target.channel_scales is not None:
        target.channel_scales.copy_(_column_sizes(slices, target))
    for start, rows in _pieces(slices, target.device):
        target.write(start, _round(rows if target.channel_scales is None else rows.div_(target.channel_scales), target))
    if not target.scales.amax().isfinite():
        raise LitgenError(f"{name} cannot be quantised: it has values that are huge or not numbers.")
