"""Published quantised checkpoints. Each matrix's several tensors become one, whose rows are read as `QuantizedRows`."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NoReturn

import numpy as np
import torch
from torch import Tensor

from litgen.checkpoints.files import StoredTensor, TensorFile
from litgen.checkpoints.ggml_types import MXFP4
from litgen.checkpoints.merge_shards import TensorShard, merge_shards
from litgen.checkpoints.names import is_unused_part
from litgen.checkpoints.quant_config import Scheme
from litgen.errors import LitgenError
from litgen.ops.packed import GROUP_ALIGNMENT, Packed, QuantConfig, QuantizedRows, unpack_words

_AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]  # where in a word each of its eight outputs lies
# Activations keep their own precision, and the ranges that calibration saw are in the scales already.
_UNUSED_KINDS = (
    "input_scale",
    "input_zero_point",
    "input_scale_ub",
    "activation_scale",
    "qscale_act",
    "input_quantizer._amax",
    "weight_quantizer._amax",
)
_BLOCK_SCALE_KINDS = ("weight_scale_inv", "scale", "qscale_weight")  # as transformers, DeepSeek and Mistral name them
_WHOLE_ROW = 1 << 30  # a group size that is larger than any row


@dataclass(frozen=True)
class StoredQuantized:
    """A quantised matrix in a checkpoint, which is not read until it is asked for."""

    name: str
    shape: tuple[int, ...]  # (outputs, inputs), however the checkpoint stores such matrices unquantised
    file: TensorFile
    quant_config: QuantConfig
    order: Tensor | None
    rows: Callable[[slice], QuantizedRows]  # with their columns in `order`
    channel_scales: Tensor | None = None
    dtype: torch.dtype | None = None  # that it stands for, if the checkpoint's plain weights do not show it


class _Matrix:
    """The stored tensors of one quantised module. Taking one removes it from `tensors`."""

    def __init__(self, module: str, tensors: dict[str, StoredTensor | StoredQuantized], where: str) -> None:
        self.module = module
        self._tensors = tensors
        self._where = where

    def __contains__(self, kind: str) -> bool:
        return f"{self.module}.{kind}" in self._tensors

    def refuse(self, reason: str) -> NoReturn:
        raise LitgenError(f"{self.module} in {self._where} {reason}.")

    def take(self, kind: str, *dtypes: object, shape: tuple[int, ...] | None = None) -> StoredTensor:
        if kind not in self:
            self.refuse(f"is quantised but lacks its {kind}")
        tensor = self._tensors.pop(f"{self.module}.{kind}")
        assert isinstance(tensor, StoredTensor)
        if dtypes and tensor.dtype not in dtypes:
            self.refuse(f"has a {kind} of type {tensor.dtype}, which is not supported")
        if shape not in (None, tensor.shape):
            self.refuse(f"has a {kind} of shape {tensor.shape}, where its quantization_config implies {shape}")
        return tensor

    def take_scales(self, kind: str, shape: tuple[int, ...] | None = None) -> StoredTensor:
        return self.take(kind, torch.float16, torch.bfloat16, torch.float32, torch.float8_e8m0fnu, shape=shape)

    @property
    def block_scale_kind(self) -> str | None:
        return next((kind for kind in _BLOCK_SCALE_KINDS if kind in self), None)

    def _take_order(self, kind: str, *, num_inputs: int, group: int) -> Tensor | None:
        """Read a `g_idx`, which gives each input's group, as the order of columns that puts each group together."""
        if kind not in self:
            return None
        groups, order = self.take(kind, shape=(num_inputs,)).read().long().sort(stable=True)
        if not torch.equal(groups, torch.arange(num_inputs, device="cpu") // group):
            self.refuse(f"has a {kind} whose groups are not of {group} inputs each")
        if bool((order.diff() == 1).all()):
            return None
        return order

    def join(
        self,
        codes: StoredTensor,
        scales: StoredTensor,
        read: Callable[[slice], QuantizedRows],
        *,
        shape: tuple[int, int],
        kind: str,
        group: int,
        g_idx: str,
    ) -> StoredQuantized:
        """Make the joined matrix. `read` gives rows in the stored order of columns, which `g_idx` may change."""
        num_inputs = shape[1]
        group = min(group, math.ceil(num_inputs / GROUP_ALIGNMENT) * GROUP_ALIGNMENT)
        if group % GROUP_ALIGNMENT:
            self.refuse(f"has groups of {group} inputs; they must be a multiple of {GROUP_ALIGNMENT}")
        order = self._take_order(g_idx, num_inputs=num_inputs, group=group)
        scale_dtype = torch.float16 if scales.dtype == torch.float16 else torch.float32
        quant_config = QuantConfig(kind, group, scale_dtype, desc_act=order is not None)

        def read_in_order(which: slice) -> QuantizedRows:
            rows = read(which)
            if order is None:
                return rows
            return rows._replace(codes=rows.codes[:, order])

        return StoredQuantized(
            name=codes.name, shape=shape, file=codes.file, quant_config=quant_config, order=order, rows=read_in_order
        )


def _gptq_or_awq(matrix: _Matrix, scheme: Scheme) -> StoredQuantized:
    """Join `qweight`, `scales` and `qzeros`, which are stored with the outputs as their columns."""
    bits = scheme.bits
    per_word = 32 // bits
    is_awq = scheme.method == "awq"
    qweight = matrix.take("qweight", torch.int32)
    inputs, outputs = qweight.shape
    if is_awq:
        outputs *= per_word
    else:
        inputs *= per_word
    group = scheme.group or _WHOLE_ROW
    num_groups = math.ceil(inputs / group)
    scales = matrix.take_scales("scales", (num_groups, outputs))
    qzeros = matrix.take("qzeros", torch.int32, shape=(num_groups, outputs // per_word))
    zeros_offset = 0
    if scheme.zeros_less_one:
        zeros_offset = sum(1 << shift for shift in range(0, 32, bits))  # a 1 in each code of a word

    def unpack_outputs(tensor: StoredTensor, rows: slice, offset: int = 0) -> Tensor:
        """Unpack codes that are packed along the outputs, to a row for each output."""
        words = tensor.read()[:, rows.start // per_word : math.ceil(rows.stop / per_word)]
        codes = unpack_words(words + offset, bits)
        if is_awq:
            codes = codes.unflatten(1, (-1, 8))[..., _AWQ_ORDER].flatten(1)
        return codes.T[rows.start % per_word :][: rows.stop - rows.start]

    def read(rows: slice) -> QuantizedRows:
        codes = unpack_outputs(qweight, rows) if is_awq else unpack_words(qweight.read()[:, rows].T, bits)
        zeros = unpack_outputs(qzeros, rows, zeros_offset) << (8 - bits)
        return QuantizedRows(codes, scales.read()[:, rows].T, zeros)

    return matrix.join(qweight, scales, read, shape=(outputs, inputs), kind=f"int{bits}", group=group, g_idx="g_idx")


def _take_codes(matrix: _Matrix) -> tuple[StoredTensor, tuple[int, int], int]:
    """Take the codes of a compressed-tensors or FP8 matrix. Return them, its shape, and the bits in a code."""
    if "weight_packed" not in matrix:
        weight = matrix.take("weight", torch.int8, torch.float8_e4m3fn)
        outputs, inputs = weight.shape
        return weight, (outputs, inputs), 8
    packed = matrix.take("weight_packed", torch.int32)
    outputs, inputs = matrix.take("weight_shape", shape=(2,)).read().tolist()
    bits = 4 if packed.shape[-1] == math.ceil(inputs / 8) else 8
    if packed.shape != (outputs, math.ceil(inputs * bits / 32)):
        matrix.refuse(f"has a weight_packed of shape {packed.shape}, which is neither 4 nor 8 bits for each weight")
    return packed, (outputs, inputs), bits


def _scale_grid(scales: StoredTensor) -> tuple[int, ...]:
    """Return how many scales there are down the rows and across the inputs."""
    if len(scales.shape) == 4:  # ModelOpt's are (down, 1, across, 1)
        return scales.shape[::2]
    return (*scales.shape, 1, 1)[:2]


def _compressed_or_fp8(matrix: _Matrix, scheme: Scheme) -> StoredQuantized:
    """Join rows of codes with their scales, which are for the matrix, each row, each group or each block."""
    weight, shape, bits = _take_codes(matrix)
    outputs, inputs = shape
    kind = "fp8" if weight.dtype == torch.float8_e4m3fn else f"int{bits}"
    if matrix.block_scale_kind or scheme.inverse:
        scales = matrix.take_scales(matrix.block_scale_kind or "weight_scale_inv")
    else:
        scales = matrix.take_scales("weight_scale")
    zero_points = None
    if "weight_zero_point" in matrix or scheme.asymmetric:
        zero_points = matrix.take("weight_zero_point", torch.int32, weight.dtype)
    for unused in _UNUSED_KINDS:
        if unused in matrix:
            matrix.take(unused)

    down, across = _scale_grid(scales)
    if scheme.block:
        rows_per_scale, group = scheme.block
    else:
        rows_per_scale = 1 if down > 1 else outputs
        group = math.ceil(inputs / across)
    if (down, across) != (math.ceil(outputs / rows_per_scale), math.ceil(inputs / group)):
        matrix.refuse(f"has scales of shape {scales.shape}, which do not suit its shape of {shape}")
    if across == 1:
        group = _WHOLE_ROW

    def read_codes(rows: slice) -> Tensor:
        stored = weight.rows(rows)
        if weight.dtype == torch.int32:
            return unpack_words(stored, bits)[:, :inputs]
        codes = stored.view(torch.uint8)
        if kind == "int8":
            return codes ^ 128  # signed to offset binary
        if (codes & 127).amax() == 127:  # FP8's NaN
            matrix.refuse("has weights that are not numbers")
        return codes

    def read_zeros(scale_rows: Tensor) -> Tensor:
        if zero_points is None:
            return torch.full((len(scale_rows), across), 128, dtype=torch.uint8, device="cpu")
        if zero_points.dtype == torch.int32:  # packed down the rows
            return unpack_words(zero_points.read().T, bits).T[scale_rows] << (8 - bits)
        return zero_points.read().view(down, across).view(torch.uint8)[scale_rows] ^ 128

    def read(rows: slice) -> QuantizedRows:
        scale_rows = torch.arange(rows.start, rows.stop, device="cpu") // rows_per_scale
        grid = scales.read().view(down, across)
        if grid.dtype == torch.float8_e8m0fnu:
            grid = grid.float()
        return QuantizedRows(read_codes(rows), grid[scale_rows], read_zeros(scale_rows))

    return matrix.join(weight, scales, read, shape=shape, kind=kind, group=group, g_idx="weight_g_idx")


def _fp4(matrix: _Matrix) -> StoredQuantized:
    """Join MXFP4 codes, two to an int8, with their exponents. DeepSeek V4 has such experts among its FP8 matrices."""
    weight = matrix.take("weight", torch.int8)
    outputs, inputs = weight.shape[0], 2 * weight.shape[1]
    if inputs % MXFP4.group:
        matrix.refuse(f"has {inputs} inputs, which do not make whole groups of {MXFP4.group}")
    kind = matrix.block_scale_kind or "scale"
    scales = matrix.take(kind, torch.float8_e8m0fnu, torch.uint8, shape=(outputs, inputs // MXFP4.group))

    def read(rows: slice) -> QuantizedRows:
        return QuantizedRows(weight.rows(rows).clone().view(torch.int32), scales.rows(rows).view(torch.uint8))

    shape = (outputs, inputs)
    return StoredQuantized(name=weight.name, shape=shape, file=weight.file, quant_config=MXFP4, order=None, rows=read)


def _fp8_stack(
    stack: str, tensors: dict[str, StoredTensor | StoredQuantized], scheme: Scheme, where: str
) -> StoredQuantized:
    """Join a stack of experts with its `_scale_inv`, as one tall matrix."""
    parts: dict[str, StoredTensor | StoredQuantized] = {}
    for name, kind in ((stack, "weight"), (f"{stack}_scale_inv", "weight_scale_inv")):
        tensor = tensors.pop(name)
        assert isinstance(tensor, StoredTensor)
        shape = (math.prod(tensor.shape[:-1]), *tensor.shape[-1:])
        parts[f"{stack}.{kind}"] = merge_shards([tensor], [TensorShard(tensor.rows, np.arange(shape[0]))], shape)
    return _compressed_or_fp8(_Matrix(stack, parts, where), scheme)


def _mxfp4_stack(stack: str, tensors: dict[str, StoredTensor | StoredQuantized], where: str) -> StoredQuantized:
    """Join a stack of experts' `_blocks`, `(experts, outputs, groups, 16)` bytes, with its exponents in `_scales`."""
    module, _, kind = stack.rpartition(".")
    matrix = _Matrix(module, tensors, where)
    blocks = matrix.take(f"{kind}_blocks", torch.uint8)
    if len(blocks.shape) != 4 or blocks.shape[-1] != MXFP4.group // 2:
        matrix.refuse(f"has a {kind}_blocks of shape {blocks.shape}, which is not MXFP4's")
    num_experts, num_outputs, num_groups, _ = blocks.shape
    scales = matrix.take(f"{kind}_scales", torch.uint8, shape=blocks.shape[:-1])

    def read(rows: slice) -> QuantizedRows:
        first_expert, first_row = divmod(rows.start, num_outputs)
        experts = blocks.rows(slice(first_expert, math.ceil(rows.stop / num_outputs)))
        codes = experts.flatten(2).flatten(0, 1)[first_row : first_row + rows.stop - rows.start]
        return QuantizedRows(codes.clone().view(torch.int32), scales.rows(rows))

    shape = (num_experts * num_outputs, num_groups * MXFP4.group)
    return StoredQuantized(name=blocks.name, shape=shape, file=blocks.file, quant_config=MXFP4, order=None, rows=read)


def with_expert_orders(experts: list[StoredQuantized]) -> list[StoredQuantized]:
    """Give the matrices of a stack of experts one table of all their column orders, where desc_act made them differ."""
    if all(expert.order is None for expert in experts):
        return experts
    unchanged = torch.arange(experts[0].shape[1], device="cpu")
    orders = torch.stack([unchanged if expert.order is None else expert.order for expert in experts])
    return [
        replace(expert, order=orders, quant_config=expert.quant_config._replace(desc_act=True, num_orders=len(experts)))
        for expert in experts
    ]


def dequantised(matrix: StoredQuantized, dtype: torch.dtype) -> StoredTensor:
    """Present a quantised matrix as a plain one, which is unpacked as its rows are read."""

    def read(rows: slice) -> Tensor:
        packed = Packed((rows.stop - rows.start, matrix.shape[1]), matrix.quant_config, dtype, torch.device("cpu"))
        packed.write(0, matrix.rows(rows))
        packed.order = matrix.order
        return packed.dequantise().to(dtype)

    source = StoredTensor(matrix.name, matrix.shape, dtype, matrix.file)
    return merge_shards([source], [TensorShard(read, np.arange(matrix.shape[0]))], matrix.shape)


def join_quantised(
    tensors: dict[str, StoredTensor], scheme: Scheme, where: str
) -> dict[str, StoredTensor | StoredQuantized]:
    """Replace each quantised module's tensors with one `weight`. `where` names the checkpoint in errors."""
    joined: dict[str, StoredTensor | StoredQuantized] = dict(tensors)
    for name, tensor in tensors.items():
        if is_unused_part(name):
            continue
        module, _, kind = name.rpartition(".")
        matrix = _Matrix(module, joined, where)
        is_matrix = len(tensor.shape) == 2
        if scheme.method == "mxfp4":
            if name.endswith("_blocks"):
                stack = name.removesuffix("_blocks")
                joined[f"{stack}.weight"] = _mxfp4_stack(stack, joined, where)
        elif scheme.method in ("gptq", "awq"):
            if kind == "qweight" and is_matrix:
                joined[f"{module}.weight"] = _gptq_or_awq(matrix, scheme)
        elif module.endswith(".experts") and f"{name}_scale_inv" in tensors:
            joined[name] = _fp8_stack(name, joined, scheme, where)
        elif scheme.method == "fp8" and is_matrix and kind == "weight" and tensor.dtype == torch.int8:
            joined[name] = _fp4(matrix)
        elif is_matrix and (kind == "weight_packed" or (kind == "weight" and not tensor.is_float)):
            joined[f"{module}.weight"] = _compressed_or_fp8(matrix, scheme)
    return joined
