"""Published quantised checkpoints. Each matrix's several tensors become one, whose rows are read as `QuantizedRows`."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from litgen.checkpoints.files import StoredTensor, TensorFile
from litgen.checkpoints.merge_shards import TensorShard, merge_shards
from litgen.checkpoints.names import is_unused_part
from litgen.checkpoints.quant_config import Scheme
from litgen.errors import LitgenError
from litgen.ops.packed import GROUP_ALIGNMENT, Packed, QuantConfig, QuantizedRows, unpack_words

_AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]  # where in a word each of its eight outputs lies
# Activations keep their own precision, and the ranges that calibration saw are in the scales already.
_UNUSED_KINDS = (
    "input_scale", "input_zero_point", "input_scale_ub", "activation_scale",
    "input_quantizer._amax", "weight_quantizer._amax",
)  # fmt: skip


@dataclass(frozen=True)
class StoredQuantized:
    name: str
    shape: tuple[int, ...]  # (outputs, inputs), however the checkpoint stores such matrices unquantised
    file: TensorFile
    quant_config: QuantConfig
    order: Tensor | None
    rows: Callable[[slice], QuantizedRows]  # with their columns in `order`
    channel_scales: Tensor | None = None


class _Matrix:
    """The tensors of one module. Those that are taken are accounted for."""

    def __init__(self, module: str, tensors: dict[str, Any], where: str) -> None:
        self.module, self._tensors, self._where = module, tensors, where

    def __contains__(self, kind: str) -> bool:
        return f"{self.module}.{kind}" in self._tensors

    def refuse(self, reason: str) -> NoReturn:
        raise LitgenError(f"{self.module} in {self._where} {reason}.")

    def take(self, kind: str, *dtypes: object, shape: tuple[int, ...] | None = None) -> StoredTensor:
        if kind not in self:
            self.refuse(f"is quantised but lacks its {kind}")
        tensor = self._tensors.pop(f"{self.module}.{kind}")
        if dtypes and tensor.dtype not in dtypes:
            self.refuse(f"has a {kind} of type {tensor.dtype}, which is not supported")
        if shape not in (None, tensor.shape):
            self.refuse(f"has a {kind} of shape {tensor.shape}, where its quantization_config implies {shape}")
        return tensor

    def take_scales(self, kind: str, shape: tuple[int, ...] | None = None) -> StoredTensor:
        return self.take(kind, torch.float16, torch.bfloat16, torch.float32, shape=shape)

    def stored(
        self, first: StoredTensor, shape: tuple[int, int], kind: str, group: int, scales: StoredTensor,
        read: Callable[[slice], QuantizedRows], groups_of: str = "",
    ) -> StoredQuantized:  # fmt: skip
        """`groups_of` names the tensor that may give each input's group."""
        group = min(group, -(-shape[1] // GROUP_ALIGNMENT) * GROUP_ALIGNMENT)
        if group % GROUP_ALIGNMENT:
            self.refuse(f"has groups of {group} inputs; they must be a multiple of {GROUP_ALIGNMENT}")
        order = None
        if groups_of in self:
            groups, order = self.take(groups_of, shape=shape[1:]).read().long().sort(stable=True)
            if not torch.equal(groups, torch.arange(shape[1], device="cpu") // group):
                self.refuse(f"has a {groups_of} whose groups are not of {group} inputs each")
            order = None if bool((order.diff() == 1).all()) else order
        scale_dtype = torch.float16 if scales.dtype == torch.float16 else torch.float32
        quant_config = QuantConfig(kind, group, scale_dtype, desc_act=order is not None)

        def in_order(which: slice) -> QuantizedRows:
            rows = read(which)
            return rows if order is None else rows._replace(codes=rows.codes[:, order])

        return StoredQuantized(first.name, shape, first.file, quant_config, order, in_order)


def _gptq_or_awq(matrix: _Matrix, scheme: Scheme) -> StoredQuantized:
    bits, per_word, is_awq = scheme.bits, 32 // scheme.bits, scheme.method == "awq"
    words = matrix.take("qweight", torch.int32)
    inputs, outputs = (
        (words.shape[0], words.shape[1] * per_word) if is_awq else (words.shape[0] * per_word, words.shape[1])
    )
    group = scheme.group or 1 << 30
    groups = -(-inputs // group)
    scales = matrix.take_scales("scales", (groups, outputs))
    zeros = matrix.take("qzeros", torch.int32, shape=(groups, outputs // per_word))

    def by_output(tensor: StoredTensor, rows: slice, added: int = 0) -> Tensor:
        """Codes that are packed along the outputs."""
        codes = unpack_words(tensor.read()[:, rows.start // per_word : -(-rows.stop // per_word)] + added, bits)
        codes = codes.unflatten(1, (-1, 8))[..., _AWQ_ORDER].flatten(1) if is_awq else codes
        return codes.T[rows.start % per_word :][: rows.stop - rows.start]

    def read(rows: slice) -> QuantizedRows:
        codes = by_output(words, rows) if is_awq else unpack_words(words.read()[:, rows].T, bits)
        ones = sum(1 << shift for shift in range(0, 32, bits)) if scheme.zeros_less_one else 0
        return QuantizedRows(codes, scales.read()[:, rows].T, by_output(zeros, rows, ones) << 8 - bits)

    return matrix.stored(words, (outputs, inputs), f"int{bits}", group, scales, read, "g_idx")


def _scaled(matrix: _Matrix, scheme: Scheme) -> StoredQuantized:
    """compressed-tensors and FP8: rows of codes, with scales for the matrix, each row, each group or each block."""
    if "weight_packed" in matrix:
        words = matrix.take("weight_packed", torch.int32)
        outputs, inputs = matrix.take("weight_shape", shape=(2,)).read().tolist()
        bits = 4 if words.shape[-1] == -(-inputs // 8) else 8
        if words.shape != (outputs, -(-inputs * bits // 32)):
            matrix.refuse(f"has a weight_packed of shape {words.shape}, which is neither 4 nor 8 bits for each weight")
    else:
        words = matrix.take("weight", torch.int8, torch.float8_e4m3fn)
        (outputs, inputs), bits = words.shape, 8
    kind = "fp8" if words.dtype == torch.float8_e4m3fn else f"int{bits}"
    scales = matrix.take_scales(
        "weight_scale_inv" if "weight_scale_inv" in matrix or scheme.inverse else "weight_scale"
    )
    if "weight_zero_point" not in matrix and scheme.asymmetric:
        matrix.refuse("is quantised but lacks its weight_zero_point")
    zeros = matrix.take("weight_zero_point", torch.int32, words.dtype) if "weight_zero_point" in matrix else None
    for unused in _UNUSED_KINDS:
        if unused in matrix:
            matrix.take(unused)

    # ModelOpt's scales for blocks are (down, 1, across, 1).
    down, across = scales.shape[::2] if len(scales.shape) == 4 else (*scales.shape, 1, 1)[:2]
    tall, group = scheme.block or (1 if down > 1 else outputs, -(-inputs // across))
    if (down, across) != (-(-outputs // tall), -(-inputs // group)):
        matrix.refuse(f"has scales of shape {scales.shape}, which do not suit its shape of {(outputs, inputs)}")

    def read(rows: slice) -> QuantizedRows:
        codes, index = words.read()[rows], torch.arange(rows.start, rows.stop, device="cpu") // tall
        if words.dtype == torch.int32:
            codes = unpack_words(codes, bits)[:, :inputs]
        elif kind == "int8":
            codes = codes.view(torch.uint8) ^ 128
        elif ((codes := codes.view(torch.uint8)) & 127).amax() == 127:
            matrix.refuse("has weights that are not numbers")
        zero = torch.full((len(index), across), 128, dtype=torch.uint8, device="cpu")
        if zeros is not None and zeros.dtype == torch.int32:  # packed down the rows
            zero = unpack_words(zeros.read().T, bits).T[index] << 8 - bits
        elif zeros is not None:
            zero = zeros.read().view(down, across).view(torch.uint8)[index] ^ 128
        return QuantizedRows(codes, scales.read().view(down, across)[index], zero)

    return matrix.stored(words, (outputs, inputs), kind, group if across > 1 else 1 << 30, scales, read, "weight_g_idx")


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
    joined: dict[str, StoredTensor | StoredQuantized] = dict(tensors)
    for name, tensor in tensors.items():
        if is_unused_part(name):
            continue
        module, _, kind = name.rpartition(".")
        matrix, is_matrix = _Matrix(module, joined, where), len(tensor.shape) == 2
        if scheme.method in ("gptq", "awq"):
            if kind == "qweight" and is_matrix:
                joined[f"{module}.weight"] = _gptq_or_awq(matrix, scheme)
        elif is_matrix and (kind == "weight_packed" or (kind == "weight" and not tensor.is_float)):
            joined[f"{module}.weight"] = _scaled(matrix, scheme)
    return joined
