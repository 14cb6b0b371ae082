"""Choose the arithmetic for a matrix product, prepare its inputs and launch it.

| Weights                                          | Inputs          | Kernel     |
|--------------------------------------------------|-----------------|------------|
| float32                                          | float32         | `matmul`   |
| 16-bit, with AVX2                                | 16-bit integers | `matmul16` |
| Integer codes                                    | 16-bit integers | `packed`   |
| The same with VNNI, or up to 6 bits with AVX2    | 8-bit integers  | `packed`   |
| FP8                                              | float32         | `packed`   |

The choice never depends on the number of rows, so a row has the same bits in any batch.
"""

import math

import torch
from torch import Tensor

from litgen.ops.cpu import matmul, matmul16, packed, packed_embedding, packed_inputs, rounding16, runtime
from litgen.ops.cpu.packed_layout import Arithmetic, Layout
from litgen.ops.cpu.runtime import empty, launch
from litgen.ops.cpu.shapes import check_shape, count_rows
from litgen.ops.cpu.simd import HAS_AVX2, HAS_VNNI, WIDTH
from litgen.ops.packed import RUN, Packed, Weight, split_bits

_SPARE_WORDS = 16  # after a row of prepared inputs, so that a tile's rows do not share the cache's sets
_BYTES_PER_PART = 2 << 20  # large enough to stream at full speed, small enough to even out unequal threads


def _layout(weight: Packed, arithmetic: Arithmetic, most_inputs: int) -> Layout:
    config = weight.quant_config
    block = min(weight.block, config.sub_group or most_inputs, most_inputs)
    if split_bits(weight.bits)[1]:
        block = min(block, RUN)
    sizes = (config.scale_dtype.itemsize, config.sub_scale_dtype.itemsize)
    return Layout(config.kind, config.zero, config.sub_group, *sizes, arithmetic, block)


def _exact_layout(weight: Packed, most_inputs: int) -> Layout:
    return _layout(weight, "floats" if weight.quant_config.kind == "fp8" else "shorts", most_inputs)


def _product_layout(weight: Packed) -> Layout:
    """Choose the arithmetic. In the head, 8-bit inputs would add a third to the error of an int8 model."""
    if weight.dtype == torch.float32 or weight.is_head or weight.quant_config.kind == "fp8":
        return _exact_layout(weight, weight.block)
    if HAS_VNNI:  # larger blocks are faster, but would double the error of 8-bit weights
        return _layout(weight, "quads", RUN if weight.bits == 8 else weight.block)
    layout = _layout(weight, "pairs", RUN)
    largest_sum = layout.block // 2 * layout.largest_value * 127
    return layout if HAS_AVX2 and largest_sum < 2**15 else _exact_layout(weight, weight.block)


def _packed_arguments(weight: Packed) -> tuple[runtime.Argument, ...]:
    zeros = weight.raw_offsets if weight.zeros is None else weight.zeros
    buffers = (weight.qweight, weight.raw_scales, zeros, weight.sub_scales)
    pointers = (None if buffer is None else buffer.view(torch.uint8) for buffer in buffers)
    return *pointers, weight.padded_inputs, weight.quant_config.group


def look_up_packed(out: Tensor, table: Packed, ids: Tensor) -> None:
    """Look up and dequantise rows of a table."""
    kernel = packed_embedding.embedding(_exact_layout(table, RUN))
    launch(kernel, ids.numel(), out, ids.int(), table.shape[1], *_packed_arguments(table))


def _parts_per_thread(weight: Weight, num_experts: int) -> int:
    return max(1, weight.nbytes // num_experts // _BYTES_PER_PART // torch.get_num_threads())


def _multiply_packed(
    out: Tensor, first_column: int, x: Tensor, weight: Packed, expert_starts: Tensor | None, num_experts: int
) -> None:
    num_rows = count_rows(x)
    width = x.shape[-1]
    if weight.order is not None:
        orders: tuple[Tensor | None, int] = (None, 1)
        if weight.quant_config.num_orders > 1:
            check_shape((num_experts, width), weight.order)
            orders = (expert_starts, num_experts)
        reordered = empty(num_rows, width)
        launch(packed_inputs.reorder, num_rows, reordered, x, weight.order, *orders, width)
        x = reordered

    layout = _product_layout(weight)
    pitch = weight.padded_inputs // layout.block * layout.block_words + _SPARE_WORDS
    prepared = empty(num_rows, pitch)
    launch(
        packed_inputs.prepare(layout), num_rows, prepared, x, weight.channel_scales, width, weight.padded_inputs, pitch
    )

    operands = (out, out.shape[-1], first_column, prepared, pitch, expert_starts, num_experts)
    matrix = (len(weight) // num_experts, *_packed_arguments(weight))
    launch(packed.matmul(layout), num_rows, *operands, *matrix, parts_per_thread=_parts_per_thread(weight, num_experts))


def round_to_16_bits(x: Tensor, block: int) -> tuple[Tensor, Tensor]:
    """Return the rows as `matmul16` reads them, and each block's step."""
    num_rows = count_rows(x)
    num_blocks = math.ceil(x.shape[-1] / block)
    rounded = empty(num_blocks, num_rows, block // 2)
    steps = empty(num_blocks, num_rows)
    launch(rounding16.round_inputs, num_rows, rounded, steps, x, x.shape[-1], block)
    return rounded, steps


def multiply(
    x: Tensor, weight: Weight, expert_starts: Tensor | None = None, num_experts: int = 1, *, may_round: bool = True
) -> Tensor:
    """Compute `x @ weight.T`. With `expert_starts`, the rows are sorted by expert and the weight stacks the experts."""
    in_features = x.shape[-1]
    out_features = len(weight) // num_experts
    check_shape((num_experts * out_features, in_features), weight)
    num_rows = count_rows(x)
    out = empty(*x.shape[:-1], out_features)
    if isinstance(weight, Packed):
        first_column = 0
        for part in weight.parts or [weight]:
            _multiply_packed(out, first_column, x, part, expert_starts, num_experts)
            first_column += len(part)
        return out

    kernel: runtime.Kernel
    matrix: tuple[runtime.Argument, ...]
    if may_round and HAS_AVX2 and weight.dtype != torch.float32 and in_features and in_features % WIDTH == 0:
        block = rounding16.block_size(in_features)
        x, steps = round_to_16_bits(x, block)
        kernel = matmul16.matmul
        matrix = (steps, weight, out_features, in_features, block)
    else:
        kernel = matmul.matmul
        matrix = (weight, out_features, in_features)
    parts = _parts_per_thread(weight, num_experts)
    launch(kernel, num_rows, out, x, expert_starts, num_experts, *matrix, parts_per_thread=parts)
    return out
