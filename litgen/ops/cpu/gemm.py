"""Choose the arithmetic for a matrix product, prepare its inputs and launch it.

| Weights                    | Inputs          | Kernel     |
|----------------------------|-----------------|------------|
| float32                    | float32         | `matmul`   |
| 16-bit, with AVX2          | 16-bit integers | `matmul16` |
| int8 and int4              | 16-bit integers | `packed`   |
| the same, with VNNI        | 8-bit integers  | `packed`   |
| FP8                        | float32         | `packed`   |

The choice never depends on the number of rows, so a row has the same bits in any batch.
"""

import math

import torch
from torch import Tensor

from litgen.ops import reference
from litgen.ops.cpu import matmul, matmul16, packed, packed_inputs, rounding16, runtime
from litgen.ops.cpu.runtime import empty, launch
from litgen.ops.cpu.shapes import check_shape, count_rows
from litgen.ops.cpu.simd import HAS_AVX2, HAS_VNNI, WIDTH
from litgen.ops.packed import Packed, Weight

_CODE_DTYPES = {"int4": torch.uint8, "int8": torch.int8, "fp8": torch.float8_e4m3fn}  # which select the kernel
# The most 8-bit inputs that share a step. Larger blocks are faster, but would double the error of 8-bit weights.
_BYTE_INPUT_BLOCKS = {"int8": 32, "int4": 128}
_BYTES_PER_PART = 2 << 20  # large enough to stream at full speed, small enough to even out unequal threads


def has_kernels(weight: Weight) -> bool:
    return not isinstance(weight, Packed) or weight.zeros is not None


def _codes(weight: Packed) -> Tensor:
    return weight.qweight.view(_CODE_DTYPES[weight.quant_config.kind])


def _takes_byte_inputs(weight: Packed) -> bool:
    """Say whether inputs are rounded to 8 bits. In the head, that would add a third to the error of an int8 model."""
    if weight.dtype == torch.float32 or weight.is_head:
        return False
    return HAS_VNNI and weight.quant_config.kind in _BYTE_INPUT_BLOCKS


def _block(weight: Packed) -> int:
    """Return how many inputs are rounded and summed together."""
    if _takes_byte_inputs(weight):
        return min(weight.block, _BYTE_INPUT_BLOCKS[weight.quant_config.kind])
    return weight.block


def packed_arguments(weight: Packed) -> tuple[Tensor | int, ...]:
    assert weight.zeros is not None
    return _codes(weight), weight.scales, weight.zeros, weight.padded_inputs, weight.quant_config.group, _block(weight)


def _prepare_packed_inputs(x: Tensor, weight: Packed, expert_starts: Tensor | None, num_experts: int) -> Tensor:
    """Reorder, pad and round rows as the quantised product reads them."""
    num_rows = count_rows(x)
    width = x.shape[-1]
    padded = weight.padded_inputs
    is_fp8 = weight.quant_config.kind == "fp8"
    if weight.quant_config.num_orders > 1:
        check_shape((num_experts, width), weight.order)
        copy = empty(num_rows, padded)
        launch(
            packed_inputs.copy_expert_inputs, num_rows, copy, x, weight.order, expert_starts, num_experts, width, padded
        )
        x = copy
    elif weight.order is not None or (is_fp8 and width < padded):
        copy = empty(num_rows, padded)
        launch(packed_inputs.copy_inputs, num_rows, copy, x, weight.order, width, padded)
        x = copy
    if is_fp8:
        return x
    block = _block(weight)
    stats_words = WIDTH + 2 * padded // block
    if _takes_byte_inputs(weight):
        rounded = empty(num_rows, padded // 4 + stats_words).view(torch.int32)
    else:
        rounded = empty(num_rows, padded // 2 + stats_words)
    sizes = (x.shape[-1], padded, block, rounded.shape[1])
    launch(packed_inputs.round_inputs, num_rows, rounded, x, weight.channel_scales, _codes(weight), *sizes)
    return rounded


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
    if isinstance(weight, Packed) and not has_kernels(weight):
        if expert_starts is None:
            return reference.linear(x, weight, None)
        experts = torch.arange(len(weight)).chunk(num_experts)
        rows = x.split(expert_starts.diff().tolist())
        return torch.cat([own @ weight.rows(expert).T for own, expert in zip(rows, experts, strict=True)])
    out = empty(*x.shape[:-1], out_features)
    kernel: runtime.Kernel
    matrix: tuple[runtime.Argument, ...]
    if isinstance(weight, Packed):
        x = _prepare_packed_inputs(x, weight, expert_starts, num_experts)
        kernel = packed.matmul
        matrix = (x.shape[-1], out_features, *packed_arguments(weight))
    elif may_round and HAS_AVX2 and weight.dtype != torch.float32 and in_features and in_features % WIDTH == 0:
        block = rounding16.block_size(in_features)
        x, steps = round_to_16_bits(x, block)
        kernel = matmul16.matmul
        matrix = (steps, weight, out_features, in_features, block)
    else:
        kernel = matmul.matmul
        matrix = (weight, out_features, in_features)
    parts = max(1, weight.nbytes // num_experts // _BYTES_PER_PART // torch.get_num_threads())
    launch(kernel, num_rows, out, x, expert_starts, num_experts, *matrix, parts_per_thread=parts)
    return out
