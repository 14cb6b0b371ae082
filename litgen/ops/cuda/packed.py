"""Dequantise tiles and rows of a packed matrix.

Decoding is most of a quantised product's instructions, so no code is converted from an integer. Each byte is shifted
to the top of a float32's mantissa, where it reads as `1 + byte / 256`, and one multiply-add makes that a weight.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from litgen.ops.cuda.launch import launch
from litgen.ops.packed import DEQUANT_CHUNK, PANEL, Packed, Weight

_PANEL = constexpr(PANEL)
_IS_COMPILED = constexpr(not triton.knobs.runtime.interpret)
_ONE_BITS = 0x3F800000  # 1.0 in float32
_DEQUANT_DEPTH = 256

# The kinds of matrix. They are numbers, since Triton 3.6 cannot pass a string inside a tuple.
PLAIN = constexpr(0)
_INT4 = constexpr(1)
_INT8 = constexpr(2)
_FP8 = constexpr(3)
_KINDS = {"int4": _INT4, "int8": _INT8, "fp8": _FP8}


class Matrix(NamedTuple):
    """A plain or packed matrix as a kernel's argument. The fields after `INPUTS` are those of `Packed`."""

    data: Tensor
    INPUTS: constexpr
    KIND: constexpr = PLAIN
    PADDED: constexpr = constexpr(0)
    GROUP: constexpr = constexpr(0)
    BLOCK: constexpr = constexpr(0)
    scales: Tensor | None = None
    zeros: Tensor | None = None
    channel_scales: Tensor | None = None
    one_bits: int | None = None  # not a constant, since an instruction holds only one, and the mask is the other


def as_matrix(weight: Weight) -> Matrix:
    """Describe a weight for a kernel."""
    if not isinstance(weight, Packed):
        return Matrix(weight.contiguous(), constexpr(weight.shape[-1]))
    return Matrix(
        data=weight.qweight,
        INPUTS=constexpr(weight.shape[-1]),
        KIND=_KINDS[weight.quant_config.kind],
        PADDED=constexpr(weight.padded_inputs),
        GROUP=constexpr(weight.quant_config.group),
        BLOCK=constexpr(weight.block),
        scales=weight.scales,
        zeros=weight.zeros,
        channel_scales=weight.channel_scales,
        one_bits=_ONE_BITS,
    )


def has_kernels(weight: Weight) -> bool:
    """Say whether `as_matrix` can describe a weight. For any other, the reference runs."""
    return not isinstance(weight, Packed) or (weight.quant_config.kind in _KINDS and weight.zeros is not None)


def has_order(weight: Weight) -> bool:
    """Say whether a matrix's columns are stored in another order than its inputs."""
    return isinstance(weight, Packed) and weight.order is not None


@triton.jit
def _decode(tile: tl.tuple, KIND: constexpr, INDEX: constexpr) -> tensor:
    """Dequantise the code at this index of every word."""
    words, scale, zero, one_bits = tile
    BYTE: tl.constexpr = INDEX // 2 if KIND == _INT4 else INDEX
    # The byte goes to bits 15 to 22. Two int4 codes share this shift.
    bits = words << (15 - 8 * BYTE) if BYTE < 2 else words >> (8 * BYTE - 15)
    if KIND == _FP8:  # its fields in float16's places, so the card needs no FP8 units
        half_bits = ((bits >> 7) & 0x8000) | ((bits >> 8) & 0x3F80)
        weights = half_bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32) * (256 * scale)
    else:
        CODE_MASK: tl.constexpr = 0xFF if KIND == _INT8 else 0x0F
        MASK: tl.constexpr = CODE_MASK << 4 if KIND == _INT4 and INDEX % 2 else CODE_MASK
        if KIND == _INT4:
            zero *= 1 / 16
        DIVISOR: tl.constexpr = 16 if MASK == 0xF0 else 256
        value = ((bits & (MASK << 15)) | one_bits).to(tl.float32, bitcast=True)  # 1 + code / DIVISOR
        weights = value * (DIVISOR * scale) + (-DIVISOR - zero) * scale
    return weights


@triton.jit
def _decode_four(tile: tl.tuple, KIND: constexpr, FIRST: constexpr, STEP: constexpr) -> tensor:
    """Dequantise four codes of every word, into two new last dimensions. Joins stay in a thread's registers."""
    code_0 = _decode(tile, KIND, FIRST)
    code_1 = _decode(tile, KIND, FIRST + STEP)
    code_2 = _decode(tile, KIND, FIRST + 2 * STEP)
    code_3 = _decode(tile, KIND, FIRST + 3 * STEP)
    return tl.join(tl.join(code_0, code_2), tl.join(code_1, code_3))


@triton.jit
def _opaque(values: tensor) -> tensor:
    """Return float32 values unchanged, at no cost, hiding from Triton how they were made.

    Otherwise it gives decoded weights a layout that takes several moves for each tensor-core instruction.
    """
    if _IS_COMPILED:
        values = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [values], tl.float32, is_pure=False, pack=1)
    return values


@triton.jit
def unpack_tile(matrix: Matrix, n: tensor, start: tensor, N: constexpr, K: constexpr) -> tensor:
    """Dequantise `K` columns from `start` on of the `N` rows `n`, to float32. Columns past the last group are zero."""
    PER_WORD: tl.constexpr = 8 if matrix.KIND == _INT4 else 4
    BLOCK: tl.constexpr = min(matrix.BLOCK, 32)  # columns that share a scale; more make the layouts worse
    NUM_WORDS: tl.constexpr = matrix.PADDED // PER_WORD
    NUM_GROUPS: tl.constexpr = matrix.PADDED // matrix.GROUP
    IS_WHOLE: tl.constexpr = matrix.INPUTS % K == 0  # so the masks cost nothing

    # The dimensions are (row, block, word in the block).
    panel = (n // _PANEL).to(tl.int64)[:, None, None]
    lane = (n % _PANEL)[:, None, None]
    block = start // BLOCK + tl.arange(0, K // BLOCK)[None, :, None]
    word = block * (BLOCK // PER_WORD) + tl.arange(0, BLOCK // PER_WORD)[None, None, :]
    words = tl.load(matrix.data + panel * (NUM_WORDS * _PANEL) + lane + word * _PANEL, (word < NUM_WORDS) | IS_WHOLE)

    group = block // (matrix.GROUP // BLOCK)
    offsets = panel * (NUM_GROUPS * _PANEL) + lane + group * _PANEL
    is_inside = (group < NUM_GROUPS) | IS_WHOLE
    scale = tl.load(matrix.scales + offsets, is_inside, other=0.0).to(tl.float32)
    zero = tl.load(matrix.zeros + offsets, is_inside, other=0).to(tl.float32)

    one_bits = matrix.one_bits + (n >> 31)[:, None, None]  # adds zero, but puts it in a register
    tile = (words, scale, zero, one_bits)
    if matrix.KIND == _INT4:
        weights = tl.join(_decode_four(tile, matrix.KIND, 0, 2), _decode_four(tile, matrix.KIND, 1, 2))
    else:
        weights = _decode_four(tile, matrix.KIND, 0, 1)
    weights = _opaque(tl.reshape(weights, (N, K)))

    if matrix.channel_scales is not None:
        k = start + tl.arange(0, K)
        channel_scales = tl.load(matrix.channel_scales + k, (k < matrix.INPUTS) | IS_WHOLE, other=0.0)
        weights = _opaque(weights * channel_scales[None, :])
    return weights


@triton.jit(do_not_specialize=["first", "num_rows"])
def _dequantise(out: tensor, matrix: Matrix, ids: tensor, first: tensor, num_rows: tensor, K: constexpr) -> None:
    """Write the rows that `ids` names, or else those from `first` on."""
    row = tl.program_id(0) * _PANEL + tl.arange(0, _PANEL)
    start = tl.program_id(1) * K
    n = first + row
    if ids is not None:
        n = tl.maximum(tl.load(ids + row, row < num_rows, other=0), 0).to(tl.int32)
    weights = unpack_tile(matrix, n, start, _PANEL, K)
    k = start + tl.arange(0, K)
    is_inside = (row < num_rows)[:, None] & (k < matrix.INPUTS)[None, :]
    tl.store(out + row.to(tl.int64)[:, None] * matrix.INPUTS + k[None, :], weights, is_inside)


def _dequantise_rows(weight: Packed, ids: Tensor | None, first: int, num_rows: int) -> Tensor:
    out = weight.like.new_empty(num_rows, weight.shape[-1])
    grid = (triton.cdiv(num_rows, PANEL), triton.cdiv(weight.shape[-1], _DEQUANT_DEPTH))
    launch(_dequantise, grid, out, as_matrix(weight), ids, first, num_rows, K=_DEQUANT_DEPTH)
    return out


def embedding(table: Packed, ids: Tensor) -> Tensor:
    return _dequantise_rows(table, ids, 0, ids.numel()).view(*ids.shape, -1)


def dequant_gemm(x: Tensor, weight: Packed, bias: Tensor | None) -> Tensor:
    """Dequantise the matrix a chunk at a time and call cuBLAS, which is quicker for many rows."""
    outputs, inputs = weight.shape
    if weight.order is not None:
        x = x.index_select(-1, weight.order)
    step = max(DEQUANT_CHUNK // inputs // PANEL, 1) * PANEL
    pieces = []
    for first in range(0, outputs, step):
        chunk = _dequantise_rows(weight, None, first, min(step, outputs - first))
        pieces.append(F.linear(x, chunk, None if bias is None else bias[first : first + step]))
    return pieces[0] if len(pieces) == 1 else torch.cat(pieces, -1)
