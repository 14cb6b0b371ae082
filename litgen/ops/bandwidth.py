"""Measure how fast a device reads its memory, which is what bounds one stream's decode."""

import time
from functools import cache
from statistics import median

import torch

from litgen.ops.memory import free_memory, zeros

_BUFFER_BYTES = 256 << 20  # more than most last-level caches hold
_ROW_LENGTH = 4096
_NUM_PASSES = 7
_READS_ON_GPU = 8  # for each pass, so that launching and waiting take little of its time


@cache
def measure_bandwidth(device: torch.device) -> float | None:
    """Return the bytes a second that the device reads, or `None` if it cannot be timed or lacks the room."""
    if device.type not in ("cpu", "cuda"):
        return None
    try:
        if free_memory(device) < 2 * _BUFFER_BYTES:
            return None
        matrix = zeros((_BUFFER_BYTES // (4 * _ROW_LENGTH), _ROW_LENGTH), torch.float32, device, dense=True)
        matrix.fill_(1)  # pages that were never written would all be one page
        return _BUFFER_BYTES / median(_seconds_to_read(matrix) for _ in range(_NUM_PASSES))
    except (RuntimeError, OSError, MemoryError):  # such as a card that another process has taken
        return None


def _seconds_to_read(matrix: torch.Tensor) -> float:
    num_reads = _READS_ON_GPU if matrix.is_cuda else 1
    start = time.perf_counter()
    sums = [matrix.sum(1) for _ in range(num_reads)]
    sums[-1][0].item()  # waits for the device
    return (time.perf_counter() - start) / num_reads
