"""Dequantise tiles and rows of a packed matrix.

Decoding is most of a quantised product's instructions, so no code is converted from an integer. Each byte is shifted
to the top of a float32's mantissa, where it reads as `1 + byte / 256`, and one multiply-add makes that a weight.
Codes that are split between words, or that index a table, are first made into bytes, four at a time.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from litgen.ops.cuda.launch import launch
from litgen.ops.packed import DEQUANT_CHUNK, PANEL, TABLES, Packed, Weight, split_bits

_PANEL = constexpr(PANEL)
_IS_COMPILED = constexpr(not triton.knobs.runtime.interpret)
_ONE_BITS = 0x3F800000  # 1.0 in float32
_DEQUANT_DEPTH = 256

# The kinds of matrix. They are numbers, since Triton 3.6 cannot pass a string inside a tuple.
PLAIN = constexpr(0)
_INTEGER = constexpr(1)
_FP8 = constexpr(2)
_TABLE = constexpr(3)
_KINDS = {"fp8": _FP8} | dict.fromkeys(TABLES, _TABLE)
_TABLE_ZERO = constexpr(128)  # is added to a table's entries, to make them unsigned bytes
_EACH_BYTE = constexpr(0x01010101)


class Matrix(NamedTuple):
    """A plain or packed matrix as a kernel's argument. The tensors are those of `Packed`."""

    data: Tensor
    INPUTS: constexpr
    KIND: constexpr = PLAIN
    LOW_BITS: constexpr = constexpr(0)  # of a code, as `split_bits` divides it
    HIGH_BITS: constexpr = constexpr(0)
    TABLE: constexpr = constexpr(0)  # its 16 bytes as one integer, the first lowest
    PADDED: constexpr = constexpr(0)
    GROUP: constexpr = constexpr(0)
    SUB_GROUP: constexpr = constexpr(0)
    BLOCK: constexpr = constexpr(0)  # columns that are decoded with one scale
    scales: Tensor | None = None
    zeros: Tensor | None = None
    offsets: Tensor | None = None
    sub_scales: Tensor | None = None
    channel_scales: Tensor | None = None
    one_bits: int | None = None  # not a constant, since an instruction holds only one, and the mask is the other


def as_matrix(weight: Weight) -> Matrix:
    """Describe a weight for a kernel. It must not be a mixed one."""
    if not isinstance(weight, Packed):
        return Matrix(weight.contiguous(), constexpr(weight.shape[-1]))
    config = weight.quant_config
    low_bits, high_bits = split_bits(weight.bits)
    table = bytes(entry + _TABLE_ZERO.value for entry in TABLES.get(config.kind, ()))
    return Matrix(
        data=weight.qweight,
        INPUTS=constexpr(weight.shape[-1]),
        KIND=_KINDS.get(config.kind, _INTEGER),
        LOW_BITS=constexpr(low_bits),
        HIGH_BITS=constexpr(high_bits),
        TABLE=constexpr(int.from_bytes(table, "little")),
        PADDED=constexpr(weight.padded_inputs),
        GROUP=constexpr(config.group),
        SUB_GROUP=constexpr(config.sub_group),
        BLOCK=constexpr(min(config.sub_group or weight.block, 32)),  # more make Triton's layouts worse
        scales=weight.scales,
        zeros=weight.zeros,
        offsets=weight.offsets,
        sub_scales=weight.sub_scales,
        channel_scales=weight.channel_scales,
        one_bits=_ONE_BITS,
    )


def is_mixed(weight: Weight) -> bool:
    """Say whether a matrix stacks parts of different layouts, each of which needs a launch of its own."""
    return isinstance(weight, Packed) and bool(weight.quant_config.parts)


def has_order(weight: Weight) -> bool:
    """Say whether a matrix's columns are stored in another order than its inputs."""
    return isinstance(weight, Packed) and weight.order is not None


@triton.jit
def _pick_bytes(low: tensor, high: tensor, indices: tensor) -> tensor:
    """Make a word of four of these two words' eight bytes. The low four nibbles of `indices` say which."""
    if _IS_COMPILED:
        arguments = (low, high, indices)
        picked = tl.inline_asm_elementwise("prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", arguments, tl.int32, True, pack=1)
    else:
        picked = tl.zeros_like(indices)
        for place in tl.static_range(4):
            index = (indices >> (4 * place)) & 7
            picked |= ((tl.where(index < 4, low, high) >> (index % 4 * 8)) & 0xFF) << (8 * place)
    return picked


@triton.jit
def _table_word(like: tensor, TABLE: constexpr, INDEX: constexpr) -> tensor:
    WORD: tl.constexpr = TABLE // 2 ** (32 * INDEX) % 2**32
    return tl.full(like.shape, WORD, tl.uint32).to(tl.int32, bitcast=True)


@triton.jit
def _look_up(codes: tensor, TABLE: constexpr) -> tensor:
    """Turn the low four nibbles of each word into their four bytes of a table."""
    within_half = codes & 0x7777
    first_half = _pick_bytes(_table_word(codes, TABLE, 0), _table_word(codes, TABLE, 1), within_half)
    second_half = _pick_bytes(_table_word(codes, TABLE, 2), _table_word(codes, TABLE, 3), within_half)
    return _pick_bytes(first_half, second_half, ((codes >> 1) & 0x4444) | 0x3210)


@triton.jit
def _decode(matrix: Matrix, tile: tl.tuple, INDEX: constexpr) -> tensor:
    """Dequantise the code at this index of every word. The compiler shares what neighbouring codes have in common."""
    words, high_words, scale, intercept, one_bits = tile
    LOW: tl.constexpr = matrix.LOW_BITS
    HIGH: tl.constexpr = matrix.HIGH_BITS
    FIELD: tl.constexpr = INDEX * LOW % 8 // LOW  # within its byte
    if matrix.KIND == _TABLE:
        words = _look_up(words >> (INDEX // 4 * 16), matrix.TABLE)
    elif HIGH > 0:
        tops = (high_words >> (HIGH * FIELD)) & (_EACH_BYTE * (2**HIGH - 1))
        words = ((words >> (LOW * FIELD)) & (_EACH_BYTE * (2**LOW - 1))) | (tops << LOW)
    IS_WHOLE_BYTE: tl.constexpr = matrix.KIND == _TABLE or HIGH > 0
    BYTE: tl.constexpr = INDEX % 4 if matrix.KIND == _TABLE else INDEX * LOW // 8
    FIRST_BIT: tl.constexpr = 0 if IS_WHOLE_BYTE else LOW * FIELD
    MASK: tl.constexpr = 0xFF if IS_WHOLE_BYTE else (2**LOW - 1) * 2**FIRST_BIT

    bits = words << (15 - 8 * BYTE) if BYTE < 2 else words >> (8 * BYTE - 15)  # the byte goes to bits 15 to 22
    if matrix.KIND == _FP8:  # its fields in float16's places, so the card needs no FP8 units
        half_bits = ((bits >> 7) & 0x8000) | ((bits >> 8) & 0x3F80)
        weights = half_bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32) * (256 * scale)
    else:
        DIVISOR: tl.constexpr = 256 // 2**FIRST_BIT
        value = ((bits & (MASK << 15)) | one_bits).to(tl.float32, bitcast=True)  # 1 + code / DIVISOR
        weights = value * (DIVISOR * scale) + (intercept - DIVISOR * scale)
    return weights


@triton.jit
def _decode_four(matrix: Matrix, tile: tl.tuple, FIRST: constexpr, STEP: constexpr) -> tensor:
    """Dequantise four codes of every word, into two new last dimensions. Joins stay in a thread's registers."""
    code_0 = _decode(matrix, tile, FIRST)
    code_1 = _decode(matrix, tile, FIRST + STEP)
    code_2 = _decode(matrix, tile, FIRST + 2 * STEP)
    code_3 = _decode(matrix, tile, FIRST + 3 * STEP)
    return tl.join(tl.join(code_0, code_2), tl.join(code_1, code_3))


@triton.jit
def _decode_eight(matrix: Matrix, tile: tl.tuple, FIRST: constexpr, STEP: constexpr) -> tensor:
    return tl.join(_decode_four(matrix, tile, FIRST, 2 * STEP), _decode_four(matrix, tile, FIRST + STEP, 2 * STEP))


@triton.jit
def _opaque(values: tensor) -> tensor:
    """Return float32 values unchanged, at no cost, hiding from Triton how they were made.

    Otherwise it gives decoded weights a layout that takes several moves for each tensor-core instruction.
    """
    if _IS_COMPILED:
        values = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [values], tl.float32, is_pure=False, pack=1)
    return values


@triton.jit
def _load_panels(buffer: tensor, n: tensor, index: tensor, LENGTH: constexpr, IS_WHOLE: constexpr) -> tensor:
    """Load from a `(panels, LENGTH, PANEL)` buffer, for the rows `n`. Past a row's end there are zeros."""
    first = buffer + (n // _PANEL).to(tl.int64) * (LENGTH * _PANEL) + n % _PANEL
    return tl.load(first + index * _PANEL, (index < LENGTH) | IS_WHOLE, other=0)


@triton.jit
def _load_scales(matrix: Matrix, n: tensor, block: tensor, IS_WHOLE: constexpr) -> tuple:
    """Return, for each row and block, the scale and intercept that make a weight of a code."""
    NUM_GROUPS: tl.constexpr = matrix.PADDED // matrix.GROUP
    BITS: tl.constexpr = matrix.LOW_BITS + matrix.HIGH_BITS
    group = block // (matrix.GROUP // matrix.BLOCK)
    scale = _load_panels(matrix.scales, n, group, NUM_GROUPS, IS_WHOLE)
    if scale.dtype == tl.uint8:  # an exponent, of which the lowest two make subnormal numbers
        exponent = scale.to(tl.int32)
        scale = tl.where(exponent < 2, (exponent + 1) << 21, (exponent - 1) << 23).to(tl.float32, bitcast=True)
    scale = scale.to(tl.float32)
    if matrix.sub_scales is not None:
        sub_scale = _load_panels(matrix.sub_scales, n, block, matrix.PADDED // matrix.SUB_GROUP, IS_WHOLE).to(tl.int32)

    if matrix.offsets is not None:
        intercept = _load_panels(matrix.offsets, n, group, NUM_GROUPS, IS_WHOLE).to(tl.float32)
        if matrix.sub_scales is not None:
            HALF: tl.constexpr = 4 if BITS == 2 else 8  # see `QuantConfig.sub_scale_dtype`
            intercept *= ((sub_scale >> HALF) & (2**HALF - 1)).to(tl.float32)
            scale *= (sub_scale & (2**HALF - 1)).to(tl.float32)
    else:
        if matrix.sub_scales is not None:
            scale *= sub_scale.to(tl.float32)
        if matrix.zeros is not None:
            zero = _load_panels(matrix.zeros, n, group, NUM_GROUPS, IS_WHOLE).to(tl.float32) * 2.0 ** (BITS - 8)
        else:
            zero = _TABLE_ZERO if matrix.KIND == _TABLE else 2 ** (BITS - 1)
        intercept = -zero * scale
    return scale, intercept


@triton.jit
def unpack_tile(matrix: Matrix, n: tensor, start: tensor, N: constexpr, K: constexpr) -> tensor:
    """Dequantise `K` columns from `start` on of the `N` rows `n`, to float32. Columns past the last group are zero."""
    LOW: tl.constexpr = matrix.LOW_BITS
    HIGH: tl.constexpr = matrix.HIGH_BITS
    WORDS_PER_BLOCK: tl.constexpr = matrix.BLOCK * LOW // 32
    NUM_WORDS: tl.constexpr = matrix.PADDED * (LOW + HIGH) // 32
    IS_WHOLE: tl.constexpr = matrix.INPUTS % K == 0  # so the masks cost nothing

    # The dimensions are (row, block, low word in the block). `pack_words` describes the words.
    rows = n[:, None, None]
    block = start // matrix.BLOCK + tl.arange(0, K // matrix.BLOCK)[None, :, None]
    word = block * WORDS_PER_BLOCK + tl.arange(0, WORDS_PER_BLOCK)[None, None, :]
    if HIGH > 0:
        run_start = word // LOW * (LOW + HIGH)
        place = word % LOW * (8 * HIGH // LOW)
        words = _load_panels(matrix.data, rows, run_start + word % LOW, NUM_WORDS, IS_WHOLE)
        high_words = _load_panels(matrix.data, rows, run_start + LOW + place // 8, NUM_WORDS, IS_WHOLE) >> (place % 8)
    else:
        words = _load_panels(matrix.data, rows, word, NUM_WORDS, IS_WHOLE)
        high_words = words  # unused
    scale, intercept = _load_scales(matrix, rows, block, IS_WHOLE)

    one_bits = matrix.one_bits + (rows >> 31)  # adds zero, but puts it in a register
    tile = (words, high_words, scale, intercept, one_bits)
    if LOW == 2:
        weights = tl.join(_decode_eight(matrix, tile, 0, 2), _decode_eight(matrix, tile, 1, 2))
    elif LOW == 4:
        weights = _decode_eight(matrix, tile, 0, 1)
    else:
        weights = _decode_four(matrix, tile, 0, 1)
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
