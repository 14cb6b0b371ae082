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
_RAW = {torch.float16: torch.int16, torch.float32: torch.int32}


class QuantConfig(NamedTuple):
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


def unpack_words(words: Tensor, bits: int) -> Tensor:
    """Codes from rows of int32 words, lowest bits first."""
    octets = words.contiguous().flatten().view(torch.uint8).view(len(words), -1)
    return octets if bits == 8 else torch.stack([octets & 15, octets >> 4], -1).flatten(1)


def _with_fp8_nans(scales: Tensor, codes: Tensor, group: int) -> Tensor:
    """Give a NaN scale to each group that has FP8's code for NaN, which the kernels would read as 480."""
    magnitudes = (codes & 0x7F).unflatten(1, (-1, group))  # (rows, groups, group)
    return torch.where(magnitudes.amax(-1) == 0x7F, torch.nan, scales)


def packed_shapes(shape: tuple[int, ...], quant_config: QuantConfig) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
    """The buffers of a packed matrix."""
    panels, groups = -(-math.prod(shape[:-1]) // PANEL), -(-shape[-1] // quant_config.group)
    order_shape = shape[-1:] if quant_config.num_orders == 1 else (quant_config.num_orders, shape[-1])
    return {
        "qweight": ((panels, groups * quant_config.group * BITS[quant_config.kind] // 32, PANEL), torch.int32),
        "raw_scales": ((panels, groups, PANEL), _RAW[quant_config.scale_dtype]),
        "zeros": ((panels, groups, PANEL), torch.uint8),
        **({"order": (order_shape, torch.int32)} if quant_config.desc_act else {}),
        **({"raw_channel_scales": (shape[-1:], torch.int32)} if quant_config.smoothed else {}),
    }


class Packed(nn.Module):
    """Stands in for a weight, and has the shape, dtype and device of the one that it stands for."""

    qweight: Tensor  # (panels, words in a row, PANEL) int32, each with its first code in its lowest bits
    raw_scales: Tensor  # (panels, groups, PANEL) as integers, so that casting the model does not round them
    zeros: Tensor  # (panels, groups, PANEL)
    order: Tensor | None  # (inputs,) or (experts, inputs): the input that each stored column multiplies
    raw_channel_scales: Tensor | None  # (inputs,)

    def __init__(
        self, shape: tuple[int, ...], quant_config: QuantConfig, dtype: torch.dtype, device: torch.device
    ) -> None:
        super().__init__()
        self.shape, self.quant_config, self.bits = torch.Size(shape), quant_config, BITS[quant_config.kind]
        self.like = nn.Parameter(torch.empty(0, dtype=dtype, device=device), requires_grad=False)
        self.padded_inputs = -(-shape[-1] // quant_config.group) * quant_config.group
        self.block = math.gcd(quant_config.group, 128)  # kernels sum this many inputs before they apply a scale
        for name in ("order", "raw_channel_scales"):
            self.register_buffer(name, None)
        for name, (size, kind) in packed_shapes(tuple(shape), quant_config).items():
            self.register_buffer(name, zeros(size, kind, device, dense=True))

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

    def write(self, start: int, rows: QuantizedRows) -> None:
        codes = rows.codes.to(self.device)
        if codes.dtype == torch.uint8:
            codes = nn.functional.pad(codes, (0, self.padded_inputs - codes.shape[1])).contiguous()
            if self.bits == 4:
                pairs = codes.view(torch.int16)
                codes = (pairs | pairs >> 4).to(torch.uint8)
        index = torch.arange(start, start + len(codes), device=self.device)
        scales = rows.scales.to(self.device)
        if self.quant_config.kind == "fp8":
            scales = _with_fp8_nans(scales, codes.view(torch.uint8), self.quant_config.group)
        columns = (codes.view(torch.int32), scales, rows.zeros)
        for target, values in zip((self.qweight, self.scales, self.zeros), columns, strict=True):
            values = values.to(self.device, target.dtype)
            if start % PANEL or len(codes) % PANEL:
                target[index // PANEL, :, index % PANEL] = values
            else:
                target[start // PANEL :][: len(codes) // PANEL] = values.unflatten(0, (-1, PANEL)).transpose(1, 2)

    def rows(self, index: Tensor) -> Tensor:
        """These rows in float32, with their columns in the stored order."""
        words, scales, zero = (t[index // PANEL, :, index % PANEL] for t in (self.qweight, self.scales, self.zeros))
        shifts = torch.arange(0, 32, self.bits, dtype=torch.int32, device=self.device)
        codes = (words[..., None] >> shifts & (1 << self.bits) - 1).view(*scales.shape, self.quant_config.group)
        if self.quant_config.kind == "fp8":  # its fields in float16's places, which any device can read
            values = ((codes << 24 >> 17) & ~0x4000).to(torch.int16).view(torch.float16).float() * 256
        else:
            values = codes - zero[..., None] / (1 << 8 - self.bits)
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
    """A tensor with the weight's dtype and device."""
    return weight.like if isinstance(weight, Packed) else weight
