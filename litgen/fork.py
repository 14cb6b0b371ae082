"""Let objects repair themselves in a forked child, which has none of its parent's other threads."""

import os
import weakref
from collections.abc import Callable
from typing import cast

_callbacks: weakref.WeakKeyDictionary[object, Callable[[object], None]] = weakref.WeakKeyDictionary()


def call_after_fork[Owner](owner: Owner, function: Callable[[Owner], None]) -> None:
    """Call `function(owner)` in every forked child, for as long as the owner lives. Each owner has one function."""
    _callbacks[owner] = cast(Callable[[object], None], function)


def _run_callbacks() -> None:
    for owner, function in list(_callbacks.items()):
        function(owner)


os.register_at_fork(after_in_child=_run_callbacks)
