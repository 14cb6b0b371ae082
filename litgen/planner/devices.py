"""From the ways that users name devices to real ones, and the dtype that each device can run."""

import os
from collections.abc import Sequence
from typing import Any

import torch

from litgen.errors import LitgenError
from litgen.options import PRECISIONS


def gpu_count() -> int:
    if not torch.cuda.is_available():  # spares a machine with no GPU the second that Fabric takes to import
        return 0
    from lightning.fabric.accelerators import CUDAAccelerator

    return CUDAAccelerator.auto_device_count()


def gpu_identity(device: torch.device) -> str:
    """Name a GPU in a way that all processes of a host agree on, whichever cards each of them can see."""
    uuid = str(torch.cuda.get_device_properties(device).uuid)
    if uuid.strip("0-"):
        return uuid
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")  # the driver gives no UUID
    return visible.split(",")[device.index].strip() if visible else str(device.index)


def resolve_device(name: Any, *, must_exist: bool = True) -> torch.device:
    """One device, spelt as its tensors will spell it. A bare number is a GPU's."""
    if type(name) is int or (isinstance(name, str) and name.isdecimal()):
        name = f"cuda:{name}"
    try:
        device = torch.device(name)
    except (RuntimeError, TypeError):
        raise LitgenError(f"{name!r} is not a device. Use names such as cpu and cuda:0.") from None
    if device.type == "cuda" and not must_exist:
        return torch.device("cuda", device.index or 0)
    if device.type == "cuda" and (device.index or 0) >= gpu_count():
        raise LitgenError(
            f"There is no {device}: PyTorch sees {gpu_count()} CUDA devices on this machine. "
            "To plan for another machine, give `litgen plan` its --max_memory."
        )
    if device.type == "meta":
        raise LitgenError("The meta device holds no values, so nothing can run on it.")
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, ImportError):
        raise LitgenError(f"This machine's PyTorch cannot use the device {device}.") from None


def _counted(count: int, root: torch.device) -> list[torch.device]:
    if count < 1:
        raise LitgenError(
            f"devices must be at least 1, not {count}. For the GPU of that number, say cuda:{abs(count)}."
        )
    if root.type == "cpu":
        return [root] * count
    if root.type == "cuda" and count > gpu_count():
        raise LitgenError(
            f"devices is {count}, but there are {gpu_count()} GPUs. To use others, list them: cuda:0,cpu."
        )
    others = [index for index in range(count) if index != root.index][: count - 1]
    return [root, *(resolve_device(torch.device(root.type, index)) for index in others)]


def is_count(devices: Any) -> bool:
    return type(devices) is int or (isinstance(devices, str) and devices.lstrip("-").isdecimal())


def resolve_devices(
    devices: Any, root: torch.device | None, most: int, stages: int | None = None, *, must_exist: bool = True
) -> list[torch.device]:
    """A device for each stage. "auto" gives `stages` of them if that is known, and never more than `most`."""
    if devices == "auto":
        first = root if root is not None and (root.type == "cuda" or not gpu_count()) else None
        return resolve_devices(stages or min(max(gpu_count(), 1), most), first, most)
    if is_count(devices):
        if int(devices) > most:
            raise LitgenError(f"The model's {most} blocks cannot be split over {devices} devices.")
        return _counted(int(devices), root or resolve_device("cuda:0" if gpu_count() else "cpu"))
    if isinstance(devices, str):
        devices = [name for part in devices.strip("[] ").split(",") if (name := part.strip(" '\""))]
    if isinstance(devices, torch.device):
        devices = [devices]
    if not isinstance(devices, Sequence) or not devices:
        raise LitgenError(f"devices must be auto, a count, a device or a list of devices, not {devices!r}.")
    return [resolve_device(name, must_exist=must_exist) for name in devices]


def _runs_bfloat16(device: torch.device) -> bool:
    is_here = device.type == "cuda" and device.index < gpu_count()
    return not is_here or torch.cuda.get_device_capability(device) >= (8, 0)


def weight_dtype(precision: str | None, own: torch.dtype, usual: torch.dtype, device: torch.device) -> torch.dtype:
    """The dtype for a weight stored as `own`, in a model that is mostly `usual`."""
    if precision is not None:
        dtype = getattr(torch, PRECISIONS[precision])
        if dtype == torch.bfloat16 and not _runs_bfloat16(device):
            raise LitgenError(f"{device} cannot run bf16-true. Use precision 16-true or 32-true.")
        return dtype
    if device.type == "cpu":
        return own
    return torch.float16 if usual == torch.bfloat16 and not _runs_bfloat16(device) else usual
