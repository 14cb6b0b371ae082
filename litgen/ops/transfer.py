"""The one way that data goes from device to device."""

import warnings
from functools import cache

import numpy as np
import torch
from torch import Tensor

from litgen.errors import LitgenError
from litgen.ops.memory import compute_dtype
from litgen.ops.streams import DEVICE_MODULES

_PROBE_SIZES = (1 << 8, 1 << 20)  # small and large copies take different paths


def upload(array: np.ndarray, device: torch.device) -> Tensor:
    """Copy an array to a device, without waiting for that device."""
    host = torch.from_numpy(array)
    if device.type in DEVICE_MODULES:
        return host.pin_memory().to(device, non_blocking=True)
    return host.to(device)


def upload_into(target: Tensor, array: np.ndarray) -> None:
    """Copy an array into a tensor on a GPU, without waiting for that GPU."""
    target.copy_(torch.from_numpy(array).pin_memory(), non_blocking=True)


@cache
def constant(values: tuple[float, ...], device: torch.device) -> Tensor:
    """Return a float32 tensor of these values, which is made once for each device and must not be changed."""
    with torch.inference_mode(False):
        return torch.tensor(values, dtype=torch.float32, device=device)


def _through_host(x: Tensor, device: torch.device) -> Tensor:
    device_module = DEVICE_MODULES[device.type]
    pinned = x.to("cpu", non_blocking=True)
    device_module.current_stream(device).wait_stream(device_module.current_stream(x.device))
    return pinned.to(device, non_blocking=True)


@cache
def copies_directly(source: torch.device, target: torch.device) -> bool:
    """Test whether a direct copy arrives whole. Some boards report peer access and then deliver zeros."""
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
    """Copy a tensor to a device, through the host if direct copies between the two are broken."""
    if torch.compiler.is_compiling() or copies_directly(x.device, device):
        return x.to(device)
    if x.requires_grad:  # the backward pass would not wait for an asynchronous copy
        return x.cpu().to(device)
    return _through_host(x, device)


def move(x: Tensor, device: torch.device, weights: torch.dtype) -> Tensor:
    """Send activations to the next stage's device, in the dtype that suits its weights."""
    return transfer(x, device).to(compute_dtype(device, weights))
