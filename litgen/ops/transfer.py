"""The one way that data goes from device to device."""

import warnings
from functools import cache

import numpy as np
import torch
from torch import Tensor

from litgen.errors import LitgenError
from litgen.ops.memory import compute_dtype
from litgen.ops.streams import DEVICE_MODULES

_PROBE_SIZES = (1 << 8, 1 << 20)  # small and large copies take different roads


def upload(array: np.ndarray, device: torch.device) -> Tensor:
    """An array on a device, without waiting for that device."""
    host = torch.from_numpy(array)
    return host.pin_memory().to(device, non_blocking=True) if device.type in DEVICE_MODULES else host.to(device)


@cache
def constant(values: tuple[float, ...], device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return torch.tensor(values, dtype=torch.float32, device=device)


def _through_host(x: Tensor, device: torch.device) -> Tensor:
    runtime = DEVICE_MODULES[device.type]
    pinned = x.to("cpu", non_blocking=True)
    runtime.current_stream(device).wait_stream(runtime.current_stream(x.device))
    return pinned.to(device, non_blocking=True)


@cache
def copies_directly(source: torch.device, target: torch.device) -> bool:
    """Whether known data arrives whole. Some boards report peer access between two cards and then deliver zeros."""
    if source == target or source.type not in DEVICE_MODULES or target.type != source.type:
        return True
    known = [torch.arange(1, size + 1, dtype=torch.float32, device="cpu") for size in _PROBE_SIZES]
    if all(torch.equal(data.to(source).to(target).cpu(), data) for data in known):
        return True
    if not all(torch.equal(_through_host(data.to(source), target).cpu(), data) for data in known):
        raise LitgenError(
            f"Data sent from {source} to {target} arrives wrong, even through the host. Use other devices."
        )
    warnings.warn(f"Direct copies from {source} to {target} arrive wrong, so they go through the host.", stacklevel=2)
    return False


def transfer(x: Tensor, device: torch.device) -> Tensor:
    if torch.compiler.is_compiling() or copies_directly(x.device, device):
        return x.to(device)
    return x.cpu().to(device) if x.requires_grad else _through_host(x, device)


def move(x: Tensor, device: torch.device, weights: torch.dtype) -> Tensor:
    """Carry activations across a cut, to a device that holds weights of this dtype."""
    return transfer(x, device).to(compute_dtype(device, weights))
