"""Let objects repair themselves in a forked child, which has none of its parent's other threads."""

import os
import weakref
from collections.abc import Callable

_callbacks: dict[int, weakref.WeakMethod[Callable[[], None]]] = {}


def call_after_fork(method: Callable[[], None]) -> None:
    """Call a bound method in every forked child, for as long as its object lives."""
    reference = weakref.WeakMethod(method, lambda dead: _callbacks.pop(id(dead), None))
    _callbacks[id(reference)] = reference


def _run_callbacks() -> None:
    for reference in list(_callbacks.values()):
        if (method := reference()) is not None:
            method()


os.register_at_fork(after_in_child=_run_callbacks)
