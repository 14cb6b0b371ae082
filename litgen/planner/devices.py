"""Turn the ways that users name devices into real ones, and choose the dtype that each device can run."""

import os
from collections.abc import Sequence

import torch

from litgen.errors import LitgenError
from litgen.options import PRECISIONS

DeviceName = int | str | torch.device
Devices = DeviceName | Sequence[DeviceName]  # "auto", a count, or one or more names


def gpu_count() -> int:
    """Count the CUDA devices that this process can see."""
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
    if visible:
        return visible.split(",")[device.index].strip()
    return str(device.index)


def resolve_device(name: DeviceName, *, must_exist: bool = True) -> torch.device:
    """Parse one device's name, and return the device as its tensors will report it. A bare number is a GPU's."""
    if type(name) is int or (isinstance(name, str) and name.isdecimal()):
        name = f"cuda:{name}"
    try:
        device = torch.device(name)
    except (RuntimeError, TypeError):
        raise LitgenError(f"{name!r} is not a device. Use names such as cpu and cuda:0.") from None
    if device.type == "cuda":
        index = device.index or 0
        if not must_exist:
            return torch.device("cuda", index)
        if index >= gpu_count():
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


def as_count(devices: Devices) -> int | None:
    """Return the number of devices if that is all that was given, else `None`."""
    if type(devices) is int:
        return devices
    if isinstance(devices, str) and devices.removeprefix("-").isdecimal():
        return int(devices)
    return None


def _take_devices(count: int, root: torch.device | None) -> list[torch.device]:
    """List the root and then the lowest-numbered others of its type. By default the root is the first GPU."""
    if root is None:
        root = resolve_device("cuda:0" if gpu_count() else "cpu")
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
    other_indices = [index for index in range(count) if index != root.index]
    others = [resolve_device(torch.device(root.type, index)) for index in other_indices[: count - 1]]
    return [root, *others]


def _list_names(devices: Devices) -> Sequence[DeviceName]:
    """Split text such as `cuda:0,cpu` or `['0', '1']` into names, or pass on a list."""
    if isinstance(devices, torch.device):
        return [devices]
    if isinstance(devices, str):
        names = [part.strip(" '\"") for part in devices.strip("[] ").split(",")]
        devices = [name for name in names if name]
    if not isinstance(devices, Sequence) or not devices:
        raise LitgenError(f"devices must be auto, a count, a device or a list of devices, not {devices!r}.")
    return devices


def resolve_devices(
    devices: Devices,
    *,
    num_layers: int,
    root: torch.device | None = None,
    num_stages: int | None = None,
    must_exist: bool = True,
) -> list[torch.device]:
    """Choose a device for each stage.

    Args:
        devices: What the user gave.
        num_layers: The model's blocks. A count may not exceed them.
        root: The first device, for "auto" or a count.
        num_stages: How many devices "auto" takes. By default it takes every GPU.
        must_exist: If not, named GPUs may be another machine's.
    """
    count = as_count(devices)
    if devices == "auto":
        count = num_stages or min(max(gpu_count(), 1), num_layers)
        if gpu_count() and root is not None and root.type != "cuda":
            root = None  # the blocks go to the GPUs, wherever the root is
    if count is None:
        return [resolve_device(name, must_exist=must_exist) for name in _list_names(devices)]
    if count > num_layers:
        raise LitgenError(f"The model's {num_layers} blocks cannot be split over {count} devices.")
    return _take_devices(count, root)


def _runs_bfloat16(device: torch.device) -> bool:
    if device.type != "cuda" or device.index >= gpu_count():  # another machine's GPU is assumed to
        return True
    return torch.cuda.get_device_capability(device) >= (8, 0)


def weight_dtype(own: torch.dtype, device: torch.device, *, usual: torch.dtype, precision: str | None) -> torch.dtype:
    """Choose the dtype on `device` of a weight that is stored as `own`, in a model that is mostly `usual`."""
    if precision is not None:
        dtype = getattr(torch, PRECISIONS[precision])
        if dtype == torch.bfloat16 and not _runs_bfloat16(device):
            raise LitgenError(f"{device} cannot run bf16-true. Use precision 16-true or 32-true.")
        return dtype
    if device.type == "cpu":
        return own
    if usual == torch.bfloat16 and not _runs_bfloat16(device):
        return torch.float16
    return usual
