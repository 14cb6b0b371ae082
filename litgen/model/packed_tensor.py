"""Let code that expects a plain weight, as transformers' modules do, run on a packed one."""

import copy
from collections.abc import Callable, Mapping, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_map_only

from litgen import ops
from litgen.errors import LitgenError
from litgen.ops.memory import compute_dtype
from litgen.ops.packed import PANEL, Packed, packed_shapes

_READ_ONLY = "A quantised weight cannot be changed in place. Load the model without quantisation to edit it."


class PackedTensor(Tensor):
    """A read-only tensor with no storage of its own, whose values are those of a packed matrix or stack of experts.

    `F.linear`, `F.embedding` and indexing one expert read the codes. Any other operation gets a dequantised copy.
    """

    packed: Packed  # the rows of a stack make one tall matrix
    _experts: dict[int, "PackedTensor"]
    _experts_of: Tensor | None  # the codes that `_experts` are views of

    def __new__(cls, packed: Packed, shape: Sequence[int]) -> "PackedTensor":
        tensor = Tensor._make_wrapper_subclass(cls, shape, dtype=packed.dtype, device=packed.device)
        assert isinstance(tensor, PackedTensor)
        tensor.packed = packed
        tensor._experts = {}
        tensor._experts_of = None
        return tensor

    # These follow the packed matrix when its model is moved or cast.
    @property
    def dtype(self) -> torch.dtype:  # type: ignore[override]
        return self.packed.dtype

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return self.packed.device

    def __repr__(self) -> str:  # type: ignore[override]
        return f"PackedTensor({self.packed.extra_repr()})"

    def __reduce_ex__(self, protocol: object) -> tuple[object, ...]:
        return PackedTensor, (self.packed, tuple(self.shape))

    def __deepcopy__(self, memo: dict[int, object]) -> "PackedTensor":
        return PackedTensor(copy.deepcopy(self.packed, memo), self.shape)

    def __setitem__(self, index: object, value: object) -> None:
        raise LitgenError(_READ_ONLY)

    def __getitem__(self, index: object) -> Tensor:
        is_number = type(index) is int or (isinstance(index, Tensor) and index.dim() == 0)
        if self.dim() == 3 and is_number:
            return self._expert(range(len(self))[index])  # type: ignore[call-overload]
        return self.dequantize()[index]  # type: ignore[index]

    def dequantize(self) -> Tensor:
        return self.packed.dequantise().to(self.dtype).view(self.shape)

    def _expert(self, index: int) -> Tensor:
        num_rows = self.shape[1]
        if num_rows % PANEL:  # it shares a panel with its neighbour
            rows = self.packed.rows(torch.arange(index * num_rows, (index + 1) * num_rows, device=self.device))
            order = self.packed.order_of(index)
            return (rows if order is None else rows[:, order.argsort()]).to(self.dtype)
        if self._experts_of is not self.packed.qweight:
            self._experts = {}
            self._experts_of = self.packed.qweight
        if index not in self._experts:
            self._experts[index] = PackedTensor(_view_of_expert(self.packed, index, num_rows), self.shape[1:])
        return self._experts[index]

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        kernel = _KERNELS.get(func)
        if kernel is not None and (out := kernel(*args, **kwargs)) is not None:
            return out
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls,
        func: torch._ops.OpOverload,
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        first = args[0]
        if func is torch.ops.aten.detach.default and isinstance(first, PackedTensor):
            return PackedTensor(first.packed, first.shape)
        if func._schema.is_mutable and isinstance(kwargs.get("out", first), PackedTensor):
            raise LitgenError(_READ_ONLY)
        args, kwargs = tree_map_only(PackedTensor, PackedTensor.dequantize, (args, kwargs))
        return func(*args, **kwargs)


def _view_of_expert(stack: Packed, index: int, num_rows: int) -> Packed:
    """Return one expert's matrix, which shares the stack's memory."""
    shape = (num_rows, stack.shape[-1])
    quant_config = stack.quant_config._replace(num_orders=1)
    expert = Packed(shape, quant_config, stack.dtype, torch.device("meta"))
    expert.like = stack.like
    num_panels = num_rows // PANEL
    for name in packed_shapes(shape, quant_config):
        buffer = getattr(stack, name)
        has_panels = buffer.dim() == 3
        setattr(expert, name, buffer[index * num_panels : (index + 1) * num_panels] if has_panels else buffer)
    expert.order = stack.order_of(index)
    return expert


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:  # with PyTorch's names
    if not isinstance(weight, PackedTensor) or weight.dim() != 2:
        return None
    x = input.to(compute_dtype(weight.device, weight.dtype)).contiguous()
    return ops.linear(x, weight.packed, bias).to(input.dtype)


def _embedding(input: Tensor, weight: PackedTensor, max_norm: float | None = None, **others: object) -> Tensor | None:
    if max_norm is not None:  # the other options change only gradients
        return None
    return ops.embedding(weight.packed, input).to(weight.dtype)


_KERNELS: dict[object, Callable[..., Tensor | None]] = {F.linear: _linear, F.embedding: _embedding}
