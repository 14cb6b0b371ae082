"""Start a Triton kernel on the current stream of its tensors' device."""

from typing import Any

import torch
from torch import Tensor


def launch(kernel: Any, grid: tuple[int, ...], out: Tensor, *arguments: Any, **constants: Any) -> None:
    """Kernels read bare pointers to contiguous tensors, and write to the first."""
    if all(grid):
        run(kernel, grid, [out, *(a.contiguous() if isinstance(a, Tensor) else a for a in arguments)], constants)


def run(kernel: Any, grid: tuple[int, ...], arguments: list[Any], constants: dict[str, Any]) -> None:
    with torch.cuda.device(arguments[0].device):
        kernel[grid](*arguments, **constants)


def capability(device: torch.device) -> tuple[int, int]:
    return torch.cuda.get_device_capability(device) if device.type == "cuda" else (8, 0)  # else it is interpreted


def has_tensor_cores(x: Tensor) -> bool:
    """Whether Triton multiplies such tiles on them. If not, large tiles spill their registers."""
    return x.itemsize == 2 and capability(x.device) >= (8, 0)
