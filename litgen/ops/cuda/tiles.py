"""The inner loop that all matrix products share, and the choice of its tiles.

A tile of the result is `(N, M)`: `N` outputs by `M` rows of `x`. With the weights on the left, tensor cores waste
little on a few rows.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from litgen.ops.cuda import launch
from litgen.ops.cuda.launch import has_tensor_cores
from litgen.ops.cuda.packed import PLAIN, Matrix, unpack_tile
from litgen.ops.packed import Packed, Weight

# The heights of a tile. Without tensor cores, a few rows each take a tile of their own.
ONE_ROW = 1
FEW_ROWS = 16
MANY_ROWS = 64
MOST_SINGLE_ROWS = 4


class Tile(NamedTuple):
    """The constants of a launch."""

    M: int  # rows of `x`
    N: int  # outputs
    K: int  # inputs in a turn of the loop
    num_warps: int
    num_stages: int
    maxnreg: int = 255  # unless it is told, the assembler spills a few registers to reach a round number


def height_for(x: Tensor, num_rows: int) -> int:
    """Choose how many rows of `x` a tile takes."""
    if has_tensor_cores(x):
        return FEW_ROWS if num_rows <= FEW_ROWS else MANY_ROWS
    return ONE_ROW if num_rows <= MOST_SINGLE_ROWS else FEW_ROWS


def choose_tile(x: Tensor, weight: Weight, height: int) -> Tile:
    """Choose a tile whose registers do not spill, and whose shared memory fits the card."""
    if height == ONE_ROW:
        return Tile(height, N=32, K=256, num_warps=4, num_stages=2)
    if not has_tensor_cores(x):
        return Tile(height, N=32, K=32, num_warps=4, num_stages=2)
    if isinstance(weight, Packed):  # large tiles, to share the loop's fixed cost among many weights
        if height == FEW_ROWS:
            return Tile(height, N=32, K=256, num_warps=2, num_stages=3)
        major, _ = launch.capability(x.device)
        if major == 9:  # which has the shared memory for it
            return Tile(height, N=128, K=256, num_warps=8, num_stages=2)
        if major > 9:  # where four warps spill
            return Tile(height, N=128, K=128, num_warps=8, num_stages=2)
        return Tile(height, N=128, K=128, num_warps=4, num_stages=2)
    if height == MANY_ROWS:
        return Tile(height, N=64, K=64, num_warps=4, num_stages=4)
    # Narrow tiles give every multiprocessor work, and deep ones keep enough bytes in flight.
    if len(weight) <= 4096:
        return Tile(height, N=16, K=256, num_warps=2, num_stages=4)
    return Tile(height, N=32, K=256, num_warps=4, num_stages=4)


def count_splits(num_steps: int, most: int) -> int:
    """Return the most programs, up to `most`, among which a loop's steps can be shared evenly."""
    return max(count for count in range(1, max(most, 1) + 1) if num_steps % count == 0)


def choose_expert_tile(x: Tensor, weight: Weight, height: int) -> Tile:
    """Choose a tile for experts. Their rows are gathered, which takes registers."""
    tile = choose_tile(x, weight, height)
    if height == MANY_ROWS and isinstance(weight, Packed):
        return tile._replace(N=128, K=128, num_warps=8)
    return tile


@triton.jit
def multiply_add(sums: tensor, left: tensor, right: tensor) -> tensor:
    """Return `sums + left @ right` in float32, where `left` is first rounded to the dtype of `right`."""
    if right.shape[1] == 1:
        sums += tl.sum(left.to(tl.float32) * tl.trans(right).to(tl.float32), 1, keep_dims=True)
    else:
        sums = tl.dot(left.to(right.dtype), right, sums, input_precision="ieee")
    return sums


@triton.jit
def tile_outputs(OUTPUTS: constexpr, N: constexpr) -> tuple:
    """Return this program's outputs, with those past the end repeating the last, and which of them are real."""
    n = tl.program_id(0) * N + tl.arange(0, N)
    is_real = n < OUTPUTS
    if OUTPUTS % N:  # otherwise the compiler can see that they are consecutive
        n = tl.minimum(n, OUTPUTS - 1)
    return n, is_real


@triton.jit
def product_tile(
    matrix: Matrix, n: tensor, x: tensor, m: tensor, is_live: tensor, first: tensor, SPAN: constexpr, K: constexpr
) -> tensor:
    """Multiply the rows `n` of a matrix by the rows `m` of `x`, over `SPAN` inputs from `first` on."""
    N: tl.constexpr = n.shape[0]
    M: tl.constexpr = m.shape[0]
    sums = tl.zeros((N, M), tl.float32)
    x_rows = x + m.to(tl.int64)[None, :] * matrix.INPUTS
    for offset in range(0, SPAN, K):
        start = tl.multiple_of(first + offset, K)
        k = start + tl.arange(0, K)
        is_inside = (k < matrix.INPUTS) | (matrix.INPUTS % K == 0)
        if matrix.KIND == PLAIN:
            weight_rows = matrix.data + n.to(tl.int64)[:, None] * matrix.INPUTS
            weights = tl.load(weight_rows + k[None, :], is_inside[None, :], other=0.0)
        else:
            weights = unpack_tile(matrix, n, start, N, K)
        values = tl.load(x_rows + k[:, None], is_inside[:, None] & is_live[None, :], other=0.0)  # (K, M)
        sums = multiply_add(sums, weights, values)
    return sums
