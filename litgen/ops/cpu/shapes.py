"""Check shapes before a launch, since kernels read bare pointers."""

from torch import Tensor

from litgen.ops.packed import Weight


def check_shape(shape: tuple[int, ...], *tensors: Weight | None) -> None:
    for tensor in tensors:
        if tensor is not None and tensor.shape != shape:
            raise RuntimeError(f"Expected a tensor of shape {tuple(shape)}, not {tuple(tensor.shape)}.")


def count_rows(x: Tensor) -> int:
    return x.shape[:-1].numel()
