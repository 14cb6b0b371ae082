"""Check that a step holds nothing but `ops` calls and views, so that replaying it gives what calling it would.

On the CPU a replay would skip any other tensor operation. A CUDA graph would skip those on the host, and would show
the rest a padded batch of several requests. Python values cannot be watched here: a recording keeps the ones it saw.
"""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NoReturn

import torch
from torch._ops import OpOverload
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from litgen.ops.forking import kernel_setup_lock

# Tensor methods that reach a tensor's memory without going through the dispatcher. `__set__` is `x.data = y`.
_UNDISPATCHED = frozenset(
    {"numpy", "tolist", "data_ptr", "untyped_storage", "storage", "apply_", "map_", "map2_"}
    | {"__array__", "__dlpack__", "__repr__", "__format__", "__reduce_ex__", "__deepcopy__", "__set__"}
)


class NotRecordableError(Exception):
    """A step does something that its recording would skip. The message is a sentence that says what."""


class _State(threading.local):
    checking = False
    trusts_backends = False
    error: NotRecordableError | None = None  # the first, in case the model's own code catches it


_state = _State()


def reject(action: str) -> NoReturn:
    """Fail the step that is being checked. `action` completes the sentence "The model ..."."""
    if _state.error is None:
        _state.error = NotRecordableError(f"The model {action}, which a recorded step cannot repeat.")
    raise _state.error


class _DispatchGuard(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or PyTorch imports `torch._dynamo` at the first operation, which takes seconds

    def __torch_dispatch__(
        self, func: OpOverload, types: object, args: Sequence[object] = (), kwargs: Mapping[str, object] | None = None
    ) -> object:
        kwargs = kwargs or {}
        if not _state.checking:
            return func(*args, **kwargs)
        # In inference mode `reshape` and its like arrive whole, and only their parts show whether they copy.
        with self:
            result = func.decompose(*args, **kwargs)
        if result is not NotImplemented:
            return result
        if func is torch.ops.aten.lift_fresh.default:
            reject("makes a tensor from Python or NumPy values")
        if func is torch.ops.aten._local_scalar_dense.default:
            reject("reads a tensor's value, as Tensor.item does")
        if not func.is_view:
            reject(f"calls {func.overloadpacket} outside litgen's kernels")
        return func(*args, **kwargs)


class _FunctionGuard(TorchFunctionMode):
    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        if _state.checking and getattr(func, "__name__", None) in _UNDISPATCHED:
            reject(f"calls Tensor.{func.__name__}")
        return func(*args, **(kwargs or {}))


@contextmanager
def only_ops(*, trust_backends: bool = False) -> Iterator[None]:
    """Raise `NotRecordableError` in place of running any tensor operation, other than a view, on this thread.

    Args:
        trust_backends: Let a backend's functions use PyTorch freely, as they may when a CUDA graph captures them.
            Otherwise they must mark what is safe with `unchecked`.
    """
    # A dispatch mode saves and restores process-wide flags, so two threads must not interleave theirs.
    with kernel_setup_lock, _FunctionGuard(), _DispatchGuard():
        _state.checking = True
        _state.trusts_backends = trust_backends
        try:
            yield
            if _state.error is not None:
                raise _state.error
        finally:
            _state.checking = False
            _state.trusts_backends = False
            _state.error = None


@contextmanager
def unchecked() -> Iterator[None]:
    """Allow any tensor operation inside `only_ops`, for work that a replay need not repeat."""
    was_checking = _state.checking
    _state.checking = False
    try:
        yield
    finally:
        _state.checking = was_checking


def trusts_backends() -> bool:
    """Say whether this thread is inside `only_ops(trust_backends=True)`."""
    return _state.trusts_backends


class UncheckedBackend:
    """Wraps a backend so that each of its functions runs under `unchecked`."""

    def __init__(self, backend: object) -> None:
        self._backend = backend

    def __getattr__(self, name: str) -> Callable[..., object]:
        return unchecked()(getattr(self._backend, name))
