"""Quantised matrices, in the one family of layouts that every scheme is mapped onto and every device reads.

A weight is `scale * sub_scale * value + offset * sub_offset`. A `QuantConfig` chooses each part:

- `kind` gives the codes' bits and their values: `code - zero`, an entry of a table, or an FP8 (E4M3) number.
- `zero` is "stored" (each group has a zero point), "symmetric" (it is `2 ** (bits - 1)`, or none for a table) or
  "offset" (it is 0, and each group has an offset). Only the last has the second term.
- With `sub_group`, so many inputs share a small integer `sub_scale` and `sub_offset`. Otherwise both are 1.
"""

import math
from collections.abc import Iterable
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from litgen.ops.memory import zeros
from litgen.ops.transfer import constant

PANEL = 16  # rows whose words lie side by side, so that a vector holds one word of each
GROUP_ALIGNMENT = 16  # a group is a multiple of this many inputs
RUN = 32  # inputs whose codes fill whole words, whatever their bits
DEQUANT_CHUNK = 1 << 26  # the most weights that a product unpacks at once
BITS = {"int2": 2, "int3": 3, "int4": 4, "int5": 5, "int6": 6, "int8": 8, "fp8": 8, "nl4": 4, "fp4": 4}
TABLES = {
    "nl4": (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113),  # of GGML's IQ4 types
    "fp4": (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12),  # E2M1, doubled to make it whole
}
EXPONENT = torch.uint8  # as a scale's dtype, `e` stands for 2 ** (e - 128): MX's E8M0, halved to suit the table
_SAME_SIZE_INTEGER = {torch.float16: torch.int16, torch.float32: torch.int32, EXPONENT: torch.uint8}


class QuantConfig(NamedTuple):
    """How a matrix is quantised."""

    kind: str  # a key of `BITS`, or "mixed"
    group: int  # inputs that share a scale, and a zero or an offset
    scale_dtype: torch.dtype = torch.float16  # or float32, or `EXPONENT`
    desc_act: bool = False  # the columns are stored in another order, to bring each group together
    smoothed: bool = False  # each column has a factor of its own
    num_orders: int = 1  # if `desc_act`; more when a stack of experts has an order for each
    zero: Literal["stored", "symmetric", "offset"] = "stored"
    sub_group: int = 0  # 16 or 32, if groups are divided
    parts: "tuple[tuple[int, QuantConfig], ...]" = ()  # if "mixed": each run of rows, by its count and its layout

    @property
    def sub_scale_dtype(self) -> torch.dtype:
        """With offsets, an element's low half is the `sub_scale` and its high half the `sub_offset`, both unsigned."""
        if self.zero != "offset":
            return torch.int8
        return torch.uint8 if self.kind == "int2" else torch.int16

    def of_rows(self, rows: np.ndarray) -> "QuantConfig":
        """Return the layout of a matrix that has only these rows, which are in ascending order."""
        if not self.parts:
            return self
        counts, configs = zip(*self.parts, strict=True)
        ends = np.searchsorted(rows, np.cumsum(counts))
        return stacked_config(zip(np.diff(ends, prepend=0).tolist(), configs, strict=True))


def stacked_config(parts: Iterable[tuple[int, QuantConfig]]) -> QuantConfig:
    """Return the layout of matrices that are stacked, given each one's count of rows and its own layout.

    Where they differ each keeps its own, so nothing grows. Such a weight serves only a linear layer, and none of its
    parts may be `desc_act` or `smoothed`.
    """
    runs: list[tuple[int, QuantConfig]] = []
    for num_rows, config in parts:
        if runs and runs[-1][1] == config:
            runs[-1] = (runs[-1][0] + num_rows, config)
        elif num_rows:
            runs.append((num_rows, config))
    if len(runs) == 1:
        return runs[0][1]
    return QuantConfig("mixed", math.lcm(*(config.group for _, config in runs)), parts=tuple(runs))


class QuantizedRows(NamedTuple):
    """Rows of a matrix. What their layout lacks is `None`."""

    codes: Tensor  # (rows, inputs) uint8; or int32 words, as `pack_words` makes them
    scales: Tensor  # (rows, groups)
    zeros: Tensor | None = None  # (rows, groups) uint8, counting in steps of `1 / 2 ** (8 - bits)`
    offsets: Tensor | None = None  # (rows, groups), in the scales' dtype
    sub_scales: Tensor | None = None  # (rows, sub-groups), in `QuantConfig.sub_scale_dtype`

    def take(self, rows: Tensor | slice) -> "QuantizedRows":
        """Select some of the rows."""
        more = (None if values is None else values[rows] for values in self[2:])
        return QuantizedRows(self.codes[rows], self.scales[rows], *more)

    def take_columns(self, columns: np.ndarray, config: QuantConfig, group: int) -> "QuantizedRows":
        """Select or reorder columns. Each new `group` must lie within one of `config`'s, whose scale it takes."""

        def of_groups(values: Tensor, size: int, old_size: int) -> Tensor:
            return values[:, torch.from_numpy(columns[::size] // old_size)]

        codes = unpack_words(self.codes, BITS[config.kind]) if self.codes.dtype == torch.int32 else self.codes
        is_one_run = (np.diff(columns) == 1).all()
        return QuantizedRows(
            codes=codes[:, columns[0] : columns[-1] + 1] if is_one_run else of_groups(codes, 1, 1),
            scales=of_groups(self.scales, group, config.group),
            zeros=None if self.zeros is None else of_groups(self.zeros, group, config.group),
            offsets=None if self.offsets is None else of_groups(self.offsets, group, config.group),
            sub_scales=None if self.sub_scales is None else of_groups(self.sub_scales, *[config.sub_group] * 2),
        )


def _ceil_div(a: int, b: int) -> int:
    return (a + b - 1) // b


def split_bits(bits: int) -> tuple[int, int]:
    """Return how many of a code's bits lie in the low words, and how many in the high words."""
    low = 1 << (bits.bit_length() - 1)
    return low, bits - low


def _pack_fields(fields: Tensor, bits: int) -> Tensor:
    """Join neighbours in the last dimension of a uint8 tensor into bytes, the first in the lowest bits."""
    while bits < 8:
        pairs = fields.contiguous().view(torch.int16)
        fields = (pairs | (pairs >> (8 - bits))).to(torch.uint8)
        bits *= 2
    return fields


def _unpack_fields(octets: Tensor, bits: int) -> Tensor:
    if bits == 8:
        return octets
    return torch.stack([(octets >> shift) & (2**bits - 1) for shift in range(0, 8, bits)], -1).flatten(-2)


def pack_words(codes: Tensor, bits: int) -> Tensor:
    """Pack rows of uint8 codes into int32 words.

    Codes of 2, 4 or 8 bits follow each other, from a word's lowest bits on. With 3, 5 or 6 bits, each `RUN` of codes
    takes `bits` words: first low words, which hold the low 2 or 4 bits in just that way, then 1 or 2 high words.

    A code's high bits lie in the same byte of their word as its low bits, so shifts and masks join four codes at once.
    With `low, high = split_bits(bits)`, take the code in field `s` of byte `b` of the run's low word `j`, and let
    `place = high * (j * 8 // low + s)`. Its high bits start at bit `8 * b + place % 8` of high word `place // 8`.
    """
    low, high = split_bits(bits)
    if not high:
        return _pack_fields(codes, bits).contiguous().view(torch.int32)
    runs = codes.unflatten(1, (-1, RUN))
    tops = (runs >> low).unflatten(2, (high, low // high, 4, 8 // low))  # (rows, runs, high word, j, b, s)
    planes = _pack_fields(runs & (2**low - 1), low), _pack_fields(tops.transpose(3, 4).flatten(2), high)
    return torch.cat(planes, 2).flatten(1).view(torch.int32)


def unpack_words(words: Tensor, bits: int) -> Tensor:
    """Split rows of int32 words into uint8 codes. It undoes `pack_words`."""
    octets = words.contiguous().flatten().view(torch.uint8).view(len(words), 4 * words.shape[1])
    low, high = split_bits(bits)
    if not high:
        return _unpack_fields(octets, bits)
    low_octets, high_octets = octets.unflatten(1, (-1, 4 * bits)).split([4 * low, 4 * high], 2)
    tops = _unpack_fields(high_octets, high).unflatten(2, (high, 4, low // high, 8 // low))
    return (_unpack_fields(low_octets, low) | (tops.transpose(3, 4).flatten(2) << low)).flatten(1)


def _code_values(codes: Tensor, config: QuantConfig) -> Tensor:
    """Return what uint8 codes stand for in float32, short of a stored zero point."""
    if config.kind == "fp8":
        # Move its fields to float16's places, which any device can read, then correct the exponent's bias.
        float16_bits = ((codes.int() << 24) >> 17) & ~0x4000
        return float16_bits.to(torch.int16).view(torch.float16).float() * 256
    if config.kind in TABLES:
        return constant(tuple(map(float, TABLES[config.kind])), codes.device)[codes.int()]
    if config.zero == "symmetric":
        return codes.float() - 2 ** (BITS[config.kind] - 1)
    return codes.float()


def _float_scales(scales: Tensor) -> Tensor:
    if scales.dtype != EXPONENT:
        return scales.float()
    exponents = scales.int()
    return torch.where(exponents < 2, (exponents + 1) << 21, (exponents - 1) << 23).view(torch.float32)


def dequantise_rows(rows: QuantizedRows, config: QuantConfig) -> Tensor:
    """Return rows in float32. Their codes must fill whole groups."""
    bits = BITS[config.kind]
    codes = unpack_words(rows.codes, bits) if rows.codes.dtype == torch.int32 else rows.codes
    # The dimensions are (row, group, sub-group, input).
    size = config.sub_group or config.group
    values = _code_values(codes, config).unflatten(1, (-1, config.group // size, size))
    if rows.zeros is not None and config.kind != "fp8":
        values = values - rows.zeros[..., None, None] / 2 ** (8 - bits)
    scales = _float_scales(rows.scales)[..., None, None]
    offsets = None if rows.offsets is None else rows.offsets.float()[..., None, None]
    if rows.sub_scales is not None:
        sub_scales = rows.sub_scales.view(*values.shape[:3], 1)
        if offsets is not None:
            half = 4 * sub_scales.itemsize
            offsets = offsets * ((sub_scales >> half) & (2**half - 1))
            sub_scales = sub_scales & (2**half - 1)
        scales = scales * sub_scales
    weights = values * scales
    return (weights if offsets is None else weights + offsets).flatten(1)


def _with_fp8_nans(scales: Tensor, codes: Tensor, group: int) -> Tensor:
    """Give a NaN scale to each group that has FP8's code for NaN, which the kernels would read as 480."""
    magnitudes = (codes & 0x7F).unflatten(1, (-1, group))  # (rows, groups, group)
    return torch.where(magnitudes.amax(-1) == 0x7F, torch.nan, scales)


def packed_shapes(shape: tuple[int, ...], quant_config: QuantConfig) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
    """Return the shape and dtype of each buffer of a packed matrix."""
    num_inputs = shape[-1]
    if quant_config.parts:
        return {
            f"part_{index}.{name}": buffer
            for index, (num_rows, config) in enumerate(quant_config.parts)
            for name, buffer in packed_shapes((num_rows, num_inputs), config).items()
        }
    num_panels = _ceil_div(math.prod(shape[:-1]), PANEL)
    num_groups = _ceil_div(num_inputs, quant_config.group)
    padded_inputs = num_groups * quant_config.group
    per_group = (num_panels, num_groups, PANEL)
    buffers: dict[str, tuple[tuple[int, ...], torch.dtype]] = {
        "qweight": ((num_panels, padded_inputs * BITS[quant_config.kind] // 32, PANEL), torch.int32),
        "raw_scales": (per_group, _SAME_SIZE_INTEGER[quant_config.scale_dtype]),
    }
    if quant_config.zero == "stored":
        buffers["zeros"] = (per_group, torch.uint8)
    if quant_config.zero == "offset":
        buffers["raw_offsets"] = buffers["raw_scales"]
    if quant_config.sub_group:
        per_sub_group = (num_panels, padded_inputs // quant_config.sub_group, PANEL)
        buffers["sub_scales"] = (per_sub_group, quant_config.sub_scale_dtype)
    if quant_config.desc_act:
        order_shape = (num_inputs,) if quant_config.num_orders == 1 else (quant_config.num_orders, num_inputs)
        buffers["order"] = (order_shape, torch.int32)
    if quant_config.smoothed:
        buffers["raw_channel_scales"] = ((num_inputs,), torch.int32)
    return buffers


class Packed(nn.Module):
    """A quantised weight. It reports the shape, dtype and device of the plain weight that it replaces.

    A "mixed" one has no buffers of its own, only `parts`.
    """

    qweight: Tensor  # (panels, words in a row, PANEL) int32. `pack_words` describes a row's words.
    raw_scales: Tensor  # (panels, groups, PANEL) as integers, so that casting the model does not round them
    zeros: Tensor | None  # (panels, groups, PANEL)
    raw_offsets: Tensor | None  # (panels, groups, PANEL)
    sub_scales: Tensor | None  # (panels, sub-groups, PANEL)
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
        self.like = nn.Parameter(torch.empty(0, dtype=dtype, device=device), requires_grad=False)
        self.padded_inputs = _ceil_div(shape[-1], quant_config.group) * quant_config.group
        self.block = math.gcd(quant_config.group, 128)  # kernels sum this many inputs before they apply a scale
        for name in ("zeros", "raw_offsets", "sub_scales", "order", "raw_channel_scales"):
            self.register_buffer(name, None)
        for index, (num_rows, config) in enumerate(quant_config.parts):
            part = Packed((num_rows, shape[-1]), config, dtype, device, is_head=is_head)
            del part.like  # as a parameter, it would make the part count as a weight of the model
            part.register_buffer("like", self.like.detach(), persistent=False)
            self.add_module(f"part_{index}", part)
        if not quant_config.parts:
            for name, (buffer_shape, buffer_dtype) in packed_shapes(tuple(shape), quant_config).items():
                self.register_buffer(name, zeros(buffer_shape, buffer_dtype, device, dense=True))

    @property
    def parts(self) -> "list[Packed]":
        """The matrices that a mixed weight stacks, from its first row on. Any other weight has none."""
        return [part for part in self.children() if isinstance(part, Packed)]

    @property
    def bits(self) -> int:
        return BITS[self.quant_config.kind]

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
    def offsets(self) -> Tensor | None:
        return None if self.raw_offsets is None else self.raw_offsets.view(self.quant_config.scale_dtype)

    @property
    def panels(self) -> QuantizedRows:
        """The buffers that have something for each row."""
        return QuantizedRows(self.qweight, self.scales, self.zeros, self.offsets, self.sub_scales)

    @property
    def channel_scales(self) -> Tensor | None:
        return None if self.raw_channel_scales is None else self.raw_channel_scales.view(torch.float32)

    @property
    def nbytes(self) -> int:
        return sum(buffer.nbytes for buffer in self.buffers())

    def __len__(self) -> int:
        return self.shape[0]

    def extra_repr(self) -> str:
        if self.quant_config.parts:
            return str(tuple(self.shape))
        return f"{tuple(self.shape)}, {self.quant_config.kind} in groups of {self.quant_config.group}"

    def write(self, start: int, rows: QuantizedRows) -> None:
        """Store rows of the matrix, from row `start` on. In a mixed weight they must all belong to one part."""
        for part in self.parts:
            if start < len(part):
                part.write(start, rows)
                return
            start -= len(part)

        codes = rows.codes.to(self.device)
        if codes.dtype == torch.uint8:
            codes = pack_words(nn.functional.pad(codes, (0, self.padded_inputs - codes.shape[1])), self.bits)
        scales = rows.scales.to(self.device)
        if self.quant_config.kind == "fp8":
            scales = _with_fp8_nans(scales, codes.view(torch.uint8), self.quant_config.group)

        end = start + len(codes)
        index = torch.arange(start, end, device=self.device)
        is_whole_panels = start % PANEL == 0 and end % PANEL == 0
        for buffer, values in zip(self.panels, rows._replace(codes=codes, scales=scales), strict=True):
            if buffer is None:
                continue
            assert values is not None
            values = values.to(self.device, buffer.dtype)
            if is_whole_panels:
                buffer[start // PANEL : end // PANEL] = values.unflatten(0, (-1, PANEL)).transpose(1, 2)
            else:
                buffer[index // PANEL, :, index % PANEL] = values

    def rows(self, index: Tensor) -> Tensor:
        """Dequantise these rows to float32, with their columns in the stored order."""
        if self.quant_config.parts:
            return self._mixed_rows(index)
        panel = index.flatten() // PANEL
        lane = index.flatten() % PANEL
        more = (None if buffer is None else buffer[panel, :, lane] for buffer in self.panels[2:])
        rows = QuantizedRows(self.qweight[panel, :, lane], self.scales[panel, :, lane], *more)
        weights = dequantise_rows(rows, self.quant_config)[:, : self.shape[-1]].view(*index.shape, self.shape[-1])
        return weights if self.channel_scales is None else weights * self.channel_scales

    def _mixed_rows(self, index: Tensor) -> Tensor:
        """Look the rows up in every part, since finding which holds them would wait for the device."""
        first, *others = self.parts
        weights = first.rows(index.clamp(max=len(first) - 1))
        start = len(first)
        for part in others:
            own = part.rows((index - start).clamp(0, len(part) - 1))
            weights = torch.where(index[..., None] >= start, own, weights)
            start += len(part)
        return weights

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
