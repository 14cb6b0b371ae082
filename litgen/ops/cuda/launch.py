"""Start a Triton kernel on the current stream of its tensors' device."""

from typing import cast

import torch
from torch import Tensor
from triton import JITFunction

_OPTIONS = {"enable_fp_fusion": True}  # unless it is told, Triton 3.9 warns, and 3.10 makes no multiply-adds


def launch(kernel: JITFunction, grid: tuple[int, ...], out: Tensor, *arguments: object, **constants: object) -> None:
    """Launch a kernel unless its grid is empty. Kernels read contiguous tensors, and write to the first."""
    if not all(grid):
        return
    inputs = [argument.contiguous() if isinstance(argument, Tensor) else argument for argument in arguments]
    run(kernel, grid, [out, *inputs], constants | _OPTIONS)


def run(kernel: JITFunction, grid: tuple[int, ...], arguments: list[object], constants: dict[str, object]) -> None:
    """Hand a launch to Triton. Tests replace this function to interpret or only compile the kernel."""
    with torch.cuda.device(cast(Tensor, arguments[0]).device):
        kernel[grid](*arguments, **constants)


def capability(device: torch.device) -> tuple[int, int]:
    return torch.cuda.get_device_capability(device) if device.type == "cuda" else (8, 0)  # else it is interpreted


def has_tensor_cores(x: Tensor) -> bool:
    """Say whether Triton multiplies such tiles on tensor cores. If not, large tiles spill their registers."""
    return x.itemsize == 2 and capability(x.device) >= (8, 0)
