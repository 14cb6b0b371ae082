"""Allocate tensors, and account for memory."""

import contextlib
import errno
import math
import mmap
import os
import resource
import sys
from collections.abc import Iterable, Iterator

import psutil
import torch
from torch import Tensor

from litgen import cgroups
from litgen.errors import LitgenError

OOM_HINT = "Lower max_batch_size, max_seq_length or that device's max_memory."
_SMALLEST_MAPPING = 64 * 1024
_LIBRARY_ADDRESS_SPACE = 512 << 20  # Numba, LLVM and the tokenizer are mapped after planning
_THREAD_ADDRESS_SPACE = 72 << 20  # a stack and a malloc arena
_NUM_SERVICE_THREADS = 4


def compute_dtype(device: torch.device, weights: torch.dtype) -> torch.dtype:
    """Return the dtype of activations for such weights. CPUs upcast 16-bit weights as they read them."""
    return torch.promote_types(weights, torch.float32) if device.type == "cpu" else weights


def zeros(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device, *, dense: bool = False) -> Tensor:
    """Allocate zeros that, on the CPU, take memory only where they are written and give it back when dropped.

    `dense` says that all of it will be written, so huge pages waste nothing; they make reading weights faster.
    """
    size = math.prod(shape) * dtype.itemsize
    with torch.inference_mode(False):  # an inference tensor could never be differentiated or updated again
        if device.type != "cpu" or size < _SMALLEST_MAPPING:
            return torch.zeros(shape, dtype=dtype, device=device)
        memory = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
        if hasattr(mmap, "MADV_HUGEPAGE"):
            with contextlib.suppress(OSError):  # a kernel built without huge pages
                memory.madvise(mmap.MADV_HUGEPAGE if dense else mmap.MADV_NOHUGEPAGE)
        return torch.frombuffer(memory, dtype=dtype).view(shape).detach()


def free_host_memory() -> int:
    """Return the bytes of RAM that are free both on the host and in this process's cgroups."""
    available = psutil.virtual_memory().available
    in_cgroups = cgroups.available_memory()
    return available if in_cgroups is None else min(available, in_cgroups)


def free_address_space() -> int | None:
    """Return the bytes that tensors may still map under `ulimit -v`, written or not, or `None` without a limit."""
    limit, _ = resource.getrlimit(resource.RLIMIT_AS)
    if limit == resource.RLIM_INFINITY:
        return None
    unmapped = max(limit - psutil.Process().memory_info().vms, 0)
    num_threads = 2 * torch.get_num_threads() + _NUM_SERVICE_THREADS  # PyTorch and Numba may have a pool each
    # Threads share arenas when there is no room for more, so many cores need not take it all.
    for_threads = min(num_threads * _THREAD_ADDRESS_SPACE, unmapped // 3)
    return max(unmapped - _LIBRARY_ADDRESS_SPACE - for_threads, 0)


def free_memory(device: torch.device) -> int:
    """Return the bytes that can still be allocated. Devices other than CUDA's draw on the host's memory."""
    if device.type != "cuda":
        return min(size for size in (free_host_memory(), free_address_space()) if size is not None)
    free_in_driver, _ = torch.cuda.mem_get_info(device)
    free_in_allocator = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return free_in_driver + free_in_allocator


def peak_memory(devices: Iterable[torch.device]) -> dict[str, int]:
    """Return the most bytes held so far on each GPU among these, and by the process on the host."""
    peaks = {str(device): torch.cuda.max_memory_allocated(device) for device in devices if device.type == "cuda"}
    unit = 1 if sys.platform == "darwin" else 1024
    return peaks | {"cpu": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit}


def is_out_of_memory(error: BaseException) -> bool:
    """Recognise a device running out of memory, which the driver, cuBLAS and Triton report only in words."""
    words = ("out of memory", "CUBLAS_STATUS_ALLOC_FAILED")
    return isinstance(error, torch.OutOfMemoryError) or any(word in str(error) for word in words)


def _is_out_of_host_memory(error: Exception) -> bool:
    """Recognise ENOMEM, which PyTorch's CPU allocator and file mappings report only in words."""
    return isinstance(error, MemoryError) or os.strerror(errno.ENOMEM) in str(error)


@contextlib.contextmanager
def memory_errors(hint: str) -> Iterator[None]:
    """Turn running out of host or device memory into a `LitgenError` that ends with `hint`."""
    try:
        yield
    except (RuntimeError, OSError, MemoryError) as error:
        if _is_out_of_host_memory(error):
            raise LitgenError(f"The host ran out of memory, or of address space under ulimit -v. {hint}") from None
        if not is_out_of_memory(error):
            raise
        summary = ". ".join(str(error).partition("\n")[0].split(". ")[:3]).rstrip(".")
        raise LitgenError(f"{summary}. {hint}") from None


@contextlib.contextmanager
def no_grad_no_autocast() -> Iterator[None]:
    """Turn off gradients and autocast, whatever the caller has set."""
    with torch.no_grad(), torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
        yield


@contextlib.contextmanager
def writing_weights(hint: str = "Lower max_memory for that device, or quantize.") -> Iterator[None]:
    """Create or change weights outside inference mode, in which they could never be differentiated or updated."""
    with torch.inference_mode(False), no_grad_no_autocast(), memory_errors(hint):
        yield
