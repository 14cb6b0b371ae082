"""Quantised matrices, in the one layout that every scheme is mapped onto and every device reads."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from litgen.ops.memory import zeros

PANEL = 16  # rows whose words lie side by side, so that a vector holds one word of each
GROUP_ALIGNMENT = 16  # a group is a multiple of this many inputs
DEQUANT_CHUNK = 1 << 26  # the most weights that a product unpacks at once
BITS = {"int4": 4, "int8": 8, "fp8": 8}
_SAME_SIZE_INTEGER = {torch.float16: torch.int16, torch.float32: torch.int32}


class QuantConfig(NamedTuple):
    """How a matrix is quantised."""

    kind: str  # a key of `BITS`
    group: int  # inputs that share a scale and a zero
    scale_dtype: torch.dtype = torch.float16  # or float32
    desc_act: bool = False  # the columns are stored in another order, to bring each group together
    smoothed: bool = False  # each column has a factor of its own
    num_orders: int = 1  # if `desc_act`; more when a stack of experts has an order for each


class QuantizedRows(NamedTuple):
    """Rows of a matrix. A weight is `scale * (code - zero / 2 ** (8 - bits))`, or `scale * code` in FP8 (E4M3)."""

    codes: Tensor  # (rows, inputs) uint8; or int32 words that are packed already
    scales: Tensor  # (rows, groups)
    zeros: Tensor  # (rows, groups) uint8


def _ceil_div(a: int, b: int) -> int:
    return (a + b - 1) // b


def unpack_words(words: Tensor, bits: int) -> Tensor:
    """Split rows of int32 words into uint8 codes, lowest bits first."""
    octets = words.contiguous().flatten().view(torch.uint8).view(len(words), -1)
    return octets if bits == 8 else torch.stack([octets & 15, octets >> 4], -1).flatten(1)


def _with_fp8_nans(scales: Tensor, codes: Tensor, group: int) -> Tensor:
    """Give a NaN scale to each group that has FP8's code for NaN, which the kernels would read as 480."""
    magnitudes = (codes & 0x7F).unflatten(1, (-1, group))  # (rows, groups, group)
    return torch.where(magnitudes.amax(-1) == 0x7F, torch.nan, scales)


def packed_shapes(shape: tuple[int, ...], quant_config: QuantConfig) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
    """Return the shape and dtype of each buffer of a packed matrix."""
    num_inputs = shape[-1]
    num_panels = _ceil_div(math.prod(shape[:-1]), PANEL)
    num_groups = _ceil_div(num_inputs, quant_config.group)
    words_per_row = num_groups * quant_config.group * BITS[quant_config.kind] // 32
    buffers: dict[str, tuple[tuple[int, ...], torch.dtype]] = {
        "qweight": ((num_panels, words_per_row, PANEL), torch.int32),
        "raw_scales": ((num_panels, num_groups, PANEL), _SAME_SIZE_INTEGER[quant_config.scale_dtype]),
        "zeros": ((num_panels, num_groups, PANEL), torch.uint8),
    }
    if quant_config.desc_act:
        order_shape = (num_inputs,) if quant_config.num_orders == 1 else (quant_config.num_orders, num_inputs)
        buffers["order"] = (order_shape, torch.int32)
    if quant_config.smoothed:
        buffers["raw_channel_scales"] = ((num_inputs,), torch.int32)
    return buffers


class Packed(nn.Module):
    """A quantised weight. It reports the shape, dtype and device of the plain weight that it replaces."""

    qweight: Tensor  # (panels, words in a row, PANEL) int32, each with its first code in its lowest bits
    raw_scales: Tensor  # (panels, groups, PANEL) as integers, so that casting the model does not round them
    zeros: Tensor  # (panels, groups, PANEL)
    order: Tensor | None  # (inputs,) or (experts, inputs): the input that each stored column multiplies
    raw_channel_scales: Tensor | None  # (inputs,)

    def __init__(
        self,
        shape: tuple[int, ...],
        quant_config: QuantConfig,
        dtype: torch.dtype,
        device: torch.device,
        *,
        is_head: bool = False,
    ) -> None:
        super().__init__()
        self.shape = torch.Size(shape)
        self.quant_config = quant_config
        self.is_head = is_head  # it may make the logits, so kernels keep its inputs more exact
        self.bits = BITS[quant_config.kind]
        self.like = nn.Parameter(torch.empty(0, dtype=dtype, device=device), requires_grad=False)
        self.padded_inputs = _ceil_div(shape[-1], quant_config.group) * quant_config.group
        self.block = math.gcd(quant_config.group, 128)  # kernels sum this many inputs before they apply a scale
        for name in ("order", "raw_channel_scales"):
            self.register_buffer(name, None)
        for name, (buffer_shape, buffer_dtype) in packed_shapes(tuple(shape), quant_config).items():
            self.register_buffer(name, zeros(buffer_shape, buffer_dtype, device, dense=True))

    @property
    def dtype(self) -> torch.dtype:
        return self.like.dtype

    @property
    def device(self) -> torch.device:
        return self.like.device

    @property
    def scales(self) -> Tensor:
        return self.raw_scales.view(self.quant_config.scale_dtype)

    @property
    def channel_scales(self) -> Tensor | None:
        return None if self.raw_channel_scales is None else self.raw_channel_scales.view(torch.float32)

    @property
    def nbytes(self) -> int:
        return sum(buffer.nbytes for buffer in self.buffers())

    def __len__(self) -> int:
        return self.shape[0]

    def extra_repr(self) -> str:
        return f"{tuple(self.shape)}, {self.quant_config.kind} in groups of {self.quant_config.group}"

    def _pack_codes(self, codes: Tensor) -> Tensor:
        """Pad rows of uint8 codes to whole groups, and put 4-bit codes two to a byte."""
        codes = nn.functional.pad(codes, (0, self.padded_inputs - codes.shape[1])).contiguous()
        if self.bits == 8:
            return codes
        pairs = codes.view(torch.int16)
        return (pairs | (pairs >> 4)).to(torch.uint8)

    def write(self, start: int, rows: QuantizedRows) -> None:
        """Store rows of the matrix, from row `start` on."""
        codes = rows.codes.to(self.device)
        if codes.dtype == torch.uint8:
            codes = self._pack_codes(codes)
        scales = rows.scales.to(self.device)
        if self.quant_config.kind == "fp8":
            scales = _with_fp8_nans(scales, codes.view(torch.uint8), self.quant_config.group)

        end = start + len(codes)
        index = torch.arange(start, end, device=self.device)
        is_whole_panels = start % PANEL == 0 and end % PANEL == 0
        for buffer, values in (
            (self.qweight, codes.view(torch.int32)),
            (self.scales, scales),
            (self.zeros, rows.zeros),
        ):
            values = values.to(self.device, buffer.dtype)
            if is_whole_panels:
                buffer[start // PANEL : end // PANEL] = values.unflatten(0, (-1, PANEL)).transpose(1, 2)
            else:
                buffer[index // PANEL, :, index % PANEL] = values

    def rows(self, index: Tensor) -> Tensor:
        """Dequantise these rows to float32, with their columns in the stored order."""
        panel = index // PANEL
        lane = index % PANEL
        words = self.qweight[panel, :, lane]  # (rows, words)
        scales = self.scales[panel, :, lane]  # (rows, groups)
        shifts = torch.arange(0, 32, self.bits, dtype=torch.int32, device=self.device)
        mask = (1 << self.bits) - 1
        codes = ((words[..., None] >> shifts) & mask).view(*scales.shape, self.quant_config.group)
        if self.quant_config.kind == "fp8":
            # Move its fields to float16's places, which any device can read, then correct the exponent's bias.
            float16_bits = ((codes << 24) >> 17) & ~0x4000
            values = float16_bits.to(torch.int16).view(torch.float16).float() * 256
        else:
            zero_points = self.zeros[panel, :, lane] / 2 ** (8 - self.bits)
            values = codes - zero_points[..., None]
        weights = (values * scales[..., None]).flatten(-2)[..., : self.shape[-1]]
        return weights if self.channel_scales is None else weights * self.channel_scales

    def order_of(self, expert: int) -> Tensor | None:
        """Return the order of one expert's columns in a stack."""
        if self.order is None or self.quant_config.num_orders == 1:
            return self.order
        return self.order[expert]

    def dequantise(self) -> Tensor:
        """Return the whole matrix in float32, with its columns in the inputs' order."""
        weights = self.rows(torch.arange(len(self), device=self.device))
        if self.order is None:
            return weights
        by_expert = weights.unflatten(0, (self.quant_config.num_orders, -1))  # (experts, rows, inputs)
        columns = self.order.view(self.quant_config.num_orders, 1, -1).argsort()
        return by_expert.take_along_dim(columns, -1).flatten(0, 1)


Weight = Tensor | Packed


def like(weight: Weight) -> Tensor:
    """Return a tensor with the weight's dtype and device."""
    return weight.like if isinstance(weight, Packed) else weight
