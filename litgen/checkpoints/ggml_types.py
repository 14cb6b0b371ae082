"""GGML's quantised types: the layout that holds each, and how its blocks become rows in that layout.

A block is one group of the layout. Nothing is rounded, so the weights are exactly those that GGML defines.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from litgen.ops.forking import kernel_setup_lock
from litgen.ops.packed import BITS, EXPONENT, QuantConfig, QuantizedRows, pack_words

_FEWEST_BYTES_TO_COMPILE = 1 << 19


def _halves(octets: Tensor) -> Tensor:
    return octets.contiguous().view(torch.float16)


def _fields(octets: Tensor, bits: int, span: int) -> Tensor:
    """Split bytes as GGML packs them: each `span` of bytes gives all its lowest fields, then the next, and so on."""
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=octets.device)[:, None]
    return ((octets.unflatten(-1, (-1, 1, span)) >> shifts) & (2**bits - 1)).flatten(-3)


def _q4_0(blocks: Tensor) -> QuantizedRows:
    scale, codes = blocks.split([2, 16], -1)
    return QuantizedRows(_fields(codes, 4, 16), _halves(scale))


def _q4_1(blocks: Tensor) -> QuantizedRows:
    scale, offset, codes = blocks.split([2, 2, 16], -1)
    return QuantizedRows(_fields(codes, 4, 16), _halves(scale), offsets=_halves(offset))


def _q5_0(blocks: Tensor) -> QuantizedRows:
    scale, high, low = blocks.split([2, 4, 16], -1)
    return QuantizedRows(_fields(low, 4, 16) | (_fields(high, 1, 1) << 4), _halves(scale))


def _q5_1(blocks: Tensor) -> QuantizedRows:
    scale, offset, high, low = blocks.split([2, 2, 4, 16], -1)
    return QuantizedRows(_fields(low, 4, 16) | (_fields(high, 1, 1) << 4), _halves(scale), offsets=_halves(offset))


def _q8_0(blocks: Tensor) -> QuantizedRows:
    scale, signed = blocks.split([2, 32], -1)
    return QuantizedRows(signed ^ 0x80, _halves(scale))


def _q2_k(blocks: Tensor) -> QuantizedRows:
    sub_scales, codes, scale, minimum = blocks.split([16, 64, 2, 2], -1)
    return QuantizedRows(_fields(codes, 2, 32), _halves(scale), offsets=-_halves(minimum), sub_scales=sub_scales)


def _signed_sub_scales(low: Tensor, high: Tensor) -> Tensor:
    return (low | (high << 4)).view(torch.int8) - 32


def _q3_k(blocks: Tensor) -> QuantizedRows:
    high, low, low_scales, high_scales, scale = blocks.split([32, 64, 8, 4, 2], -1)
    sub_scales = _signed_sub_scales(_fields(low_scales, 4, 8), _fields(high_scales, 2, 4))
    return QuantizedRows(_fields(low, 2, 32) | (_fields(high, 1, 32) << 2), _halves(scale), sub_scales=sub_scales)


def _with_k_header(header: Tensor, codes: Tensor) -> QuantizedRows:
    """Read the 16 bytes that start a block of Q4_K or Q5_K.

    Of eight sub-scales and eight sub-offsets, the first four of each have the low 6 bits of a byte. The last four have
    their high bits above those, and their low bits in the last four bytes.
    """
    scale, minimum, of_scales, of_offsets, shared = header.split([2, 2, 4, 4, 4], -1)
    first = torch.stack([of_scales, of_offsets], -1)
    last = torch.stack([shared & 15, shared >> 4], -1) | (first >> 6 << 4)
    sub_scales = torch.cat([first & 63, last], -2).flatten(-2).view(torch.int16)
    return QuantizedRows(codes, _halves(scale), offsets=-_halves(minimum), sub_scales=sub_scales)


def _q4_k(blocks: Tensor) -> QuantizedRows:
    header, codes = blocks.split([16, 128], -1)
    return _with_k_header(header, _fields(codes, 4, 32))


def _q5_k(blocks: Tensor) -> QuantizedRows:
    header, high, low = blocks.split([16, 32, 128], -1)
    return _with_k_header(header, _fields(low, 4, 32) | (_fields(high, 1, 32) << 4))


def _q6_k(blocks: Tensor) -> QuantizedRows:
    low, high, sub_scales, scale = blocks.split([128, 64, 16, 2], -1)
    codes = _fields(low, 4, 64) | (_fields(high, 2, 32) << 4)
    return QuantizedRows(codes, _halves(scale), sub_scales=sub_scales.view(torch.int8))


def _iq4_xs(blocks: Tensor) -> QuantizedRows:
    scale, high_scales, low_scales, codes = blocks.split([2, 2, 4, 128], -1)
    sub_scales = _signed_sub_scales(_fields(low_scales, 4, 1), _fields(high_scales, 2, 1))
    return QuantizedRows(_fields(codes, 4, 16), _halves(scale), sub_scales=sub_scales)


def _mxfp4(blocks: Tensor) -> QuantizedRows:
    exponent, codes = blocks.split([1, 16], -1)
    return QuantizedRows(_fields(codes, 4, 16), exponent)


class GGMLType(NamedTuple):
    """A quantised type. Each block holds `quant_config.group` weights."""

    quant_config: QuantConfig
    block_bytes: int
    split: Callable[[Tensor], QuantizedRows]  # takes (blocks, bytes). It may only move and flip bits: see `BitMover`.

    def convert(self, blocks: Tensor) -> QuantizedRows:
        """Make each block a row of its own, with packed codes."""
        rows = self.split(blocks)
        return rows._replace(codes=pack_words(rows.codes, BITS[self.quant_config.kind]))

    def rows(self, raw: Tensor) -> QuantizedRows:
        """Convert rows of blocks, given as a `(rows, bytes in a row)` uint8 tensor."""
        convert = _compiled(self) if raw.is_cpu and raw.numel() >= _FEWEST_BYTES_TO_COMPILE else self.convert
        converted = convert(raw.reshape(-1, self.block_bytes))
        codes, scales, *more = (None if values is None else values.reshape(len(raw), -1) for values in converted)
        assert codes is not None and scales is not None
        return QuantizedRows(codes, scales, *more)


@cache
def _compiled(ggml_type: GGMLType) -> Callable[[Tensor], Sequence[Tensor | None]]:
    try:
        with kernel_setup_lock:
            from litgen.ops.cpu.bit_moves import BitMover
    except ImportError:  # as for the other kernels, PyTorch serves without Numba
        return ggml_type.convert
    return BitMover(ggml_type.convert, ggml_type.block_bytes)


MXFP4 = QuantConfig("fp4", 32, EXPONENT, zero="symmetric")

GGML_TYPES = {  # by GGML's names
    "Q4_0": GGMLType(QuantConfig("int4", 32, zero="symmetric"), 18, _q4_0),
    "Q4_1": GGMLType(QuantConfig("int4", 32, zero="offset"), 20, _q4_1),
    "Q5_0": GGMLType(QuantConfig("int5", 32, zero="symmetric"), 22, _q5_0),
    "Q5_1": GGMLType(QuantConfig("int5", 32, zero="offset"), 24, _q5_1),
    "Q8_0": GGMLType(QuantConfig("int8", 32, zero="symmetric"), 34, _q8_0),
    "Q2_K": GGMLType(QuantConfig("int2", 256, zero="offset", sub_group=16), 84, _q2_k),
    "Q3_K": GGMLType(QuantConfig("int3", 256, zero="symmetric", sub_group=16), 110, _q3_k),
    "Q4_K": GGMLType(QuantConfig("int4", 256, zero="offset", sub_group=32), 144, _q4_k),
    "Q5_K": GGMLType(QuantConfig("int5", 256, zero="offset", sub_group=32), 176, _q5_k),
    "Q6_K": GGMLType(QuantConfig("int6", 256, zero="symmetric", sub_group=16), 210, _q6_k),
    "IQ4_NL": GGMLType(QuantConfig("nl4", 32, zero="symmetric"), 18, _q4_0),
    "IQ4_XS": GGMLType(QuantConfig("nl4", 256, zero="symmetric", sub_group=32), 136, _iq4_xs),
    "MXFP4": GGMLType(MXFP4, 17, _mxfp4),
}
