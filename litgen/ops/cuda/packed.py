"""Dequantise tiles and rows of a packed matrix."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from litgen.ops.cuda.launch import launch
from litgen.ops.packed import DEQUANT_CHUNK, PANEL, Packed

_PANEL = constexpr(PANEL)
_TWO_TO_23 = constexpr(0x4B000000)  # as float32 bits; a byte put in them converts faster than by an instruction


@triton.jit
def unpack_tile(
    words: tensor,
    scales: tensor,
    zeros: tensor,
    channel_scales: tensor,
    n: tensor,
    start: tensor,
    INPUTS: constexpr,
    KIND: constexpr,
    PADDED: constexpr,
    GROUP: constexpr,
    BLOCK: constexpr,
    N: constexpr,
    K: constexpr,
) -> tensor:
    """Dequantise `K` columns from `start` on of the `N` rows `n`, to float32. Columns past the end are zero."""
    BITS: tl.constexpr = 4 if KIND == "int4" else 8
    PER_WORD: tl.constexpr = 32 // BITS
    panel = (n // _PANEL).to(tl.int64)[:, None]
    lane = (n % _PANEL)[:, None]
    word = start // PER_WORD + tl.arange(0, K // PER_WORD)[None, :]
    loaded = tl.load(words + (panel * (PADDED // PER_WORD) + word) * _PANEL + lane, word < PADDED // PER_WORD, other=0)
    codes = (loaded[:, :, None] >> (tl.arange(0, PER_WORD) * BITS)[None, None, :]) & (2**BITS - 1)
    codes = tl.reshape(codes, (N, K // BLOCK, BLOCK))
    group = (start + tl.arange(0, K // BLOCK)[None, :] * BLOCK) // GROUP
    where = (panel * (PADDED // GROUP) + group) * _PANEL + lane
    inside = group < PADDED // GROUP
    scale = tl.load(scales + where, inside, other=0.0).to(tl.float32)
    if KIND == "fp8":  # its fields in float16's places, so the card needs no FP8 units
        values = ((codes & 0x80) << 8 | (codes & 0x7F) << 7).to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)
        scale *= 256
    else:
        zero = (tl.load(zeros + where, inside, other=0).to(tl.int32) | _TWO_TO_23).to(tl.float32, bitcast=True)
        values = (codes << (8 - BITS) | _TWO_TO_23).to(tl.float32, bitcast=True) - zero[:, :, None]
        scale /= 2 ** (8 - BITS)
    weights = tl.reshape(values * scale[:, :, None], (N, K))
    if channel_scales is not None:
        k = start + tl.arange(0, K)
        weights *= tl.load(channel_scales + k, k < INPUTS, other=0.0)[None, :]
    return weights


@triton.jit(do_not_specialize=["first", "rows"])
def _dequantise(
    out: tensor,
    ids: tensor,
    first: tensor,
    rows: tensor,
    words: tensor,
    scales: tensor,
    zeros: tensor,
    channel_scales: tensor,
    INPUTS: constexpr,
    KIND: constexpr,
    PADDED: constexpr,
    GROUP: constexpr,
    BLOCK: constexpr,
    N: constexpr,
    K: constexpr,
) -> None:
    row = tl.program_id(0) * N + tl.arange(0, N)
    start = tl.program_id(1) * K
    n = first + row
    k = start + tl.arange(0, K)
    if ids is not None:
        n = tl.maximum(tl.load(ids + row, row < rows, other=0), 0).to(tl.int32)
    weights = unpack_tile(words, scales, zeros, channel_scales, n, start, INPUTS, KIND, PADDED, GROUP, BLOCK, N, K)
    inside = (row < rows)[:, None] & (k < INPUTS)[None, :]
    tl.store(out + row.to(tl.int64)[:, None] * INPUTS + k[None, :], weights, inside)


def buffers(weight: Packed) -> tuple[Tensor | None, ...]:
    return weight.qweight, weight.scales, weight.zeros, weight.channel_scales


def describe(weight: Packed, depth: int) -> dict[str, int | str]:
    """Return the constants that `unpack_tile` needs, for tiles of `depth` columns."""
    kind = weight.quant_config.kind
    group = weight.quant_config.group
    sizes = {"INPUTS": weight.shape[-1], "PADDED": weight.padded_inputs, "N": PANEL, "K": depth}
    return {"KIND": kind, "GROUP": group, "BLOCK": min(weight.block, depth), **sizes}


def _dequantise_rows(weight: Packed, ids: Tensor | None, first: int, rows: int) -> Tensor:
    out = weight.like.new_empty(rows, weight.shape[-1])
    grid = (triton.cdiv(rows, PANEL), triton.cdiv(weight.shape[-1], 256))
    launch(_dequantise, grid, out, ids, first, rows, *buffers(weight), **describe(weight, 256))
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
