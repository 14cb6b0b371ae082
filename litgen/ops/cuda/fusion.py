"""Put off an addition until the next operation, so that a norm that follows can do both in one kernel.

This is safe only inside a stage's step, where nothing but `ops` calls can look at the sum.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor


class _State(threading.local):
    allowed = False
    owed: tuple[Tensor, Tensor, Tensor] | None = None  # two terms, and the tensor that is to hold their sum


_state = _State()


@contextmanager
def fusing() -> Iterator[None]:
    _state.allowed = True
    try:
        yield
        settle()
    finally:
        _state.allowed, _state.owed = False, None


def add(x: Tensor, y: Tensor) -> Tensor:
    settle()
    if not _state.allowed or x.shape != y.shape:
        return x + y
    _state.owed = x, y, x.new_empty(x.shape)
    return _state.owed[2]


def terms(x: Tensor) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """What `x` is still to be added up from, and `x`, which the caller must now fill; or else `x` alone."""
    if _state.owed is None or _state.owed[2] is not x:
        settle()
        return x, None, None
    owed, _state.owed = _state.owed, None
    return owed


def settle() -> None:
    if _state.owed is not None:
        (x, y, total), _state.owed = _state.owed, None
        torch.add(x, y, out=total)
