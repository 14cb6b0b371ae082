"""Keep PyTorch and the kernels usable in a forked child, which inherits every lock but only one thread."""

import os
import threading

import torch

# Held while kernels are imported or compiled. A fork waits for it, or the child would inherit Python's import lock or
# Numba's compiler lock with no thread left to release it.
kernel_setup_lock = threading.RLock()

_IMPORTING_PID = os.getpid()


def is_forked_child() -> bool:
    return os.getpid() != _IMPORTING_PID


def _after_fork_in_child() -> None:
    kernel_setup_lock.release()
    # OpenMP would wait for ever for the parent's threads. A DataLoader worker does the same.
    torch.set_num_threads(1)


os.register_at_fork(
    before=kernel_setup_lock.acquire,
    after_in_parent=kernel_setup_lock.release,
    after_in_child=_after_fork_in_child,
)
