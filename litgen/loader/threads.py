"""Choose how many threads compute on the CPU."""

import math
import os
from functools import cache

import psutil
import torch

from litgen import cgroups


@cache  # once, so that a count which the user sets later stays
def limit_threads() -> None:
    """Lower PyTorch's default thread count to the CPU quota and affinity. A count that the user chose is kept.

    Threads wait for each other at every operation, so one that the kernel throttles holds up all the rest.
    """
    if os.environ.get("OMP_NUM_THREADS") or os.environ.get("MKL_NUM_THREADS"):
        return
    num_logical = psutil.cpu_count() or 1
    num_physical = psutil.cpu_count(logical=False) or num_logical
    num_usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else num_logical
    # PyTorch does not say whether its count was set. Its default is one of these, depending on the build.
    defaults = (num_logical, num_physical, num_usable, num_usable * num_physical // num_logical)
    if torch.get_num_threads() not in defaults:
        return
    if (quota := cgroups.cpu_quota()) is not None:
        num_usable = min(num_usable, max(math.floor(quota), 1))
    if num_usable < torch.get_num_threads():
        torch.set_num_threads(num_usable)
