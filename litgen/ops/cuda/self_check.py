"""Compare each kernel with the reference when a card first runs it. A card on which one fails uses the reference."""

import threading
import warnings
from collections.abc import Callable, Hashable

import torch
from torch import Tensor

from litgen.ops.memory import is_out_of_memory
from litgen.ops.packed import Packed, Weight

# Checks and timings wait for the whole device, which would break another thread's capture of a graph.
setup_lock = threading.RLock()
_passed: set[Hashable] = set()
_distrusted: set[torch.device] = set()


def is_trusted(device: torch.device) -> bool:
    return device not in _distrusted


def summary(error: Exception) -> str:
    """Shorten an error to one line. A compiler puts the cause last."""
    return f"{type(error).__name__}: {' '.join(str(error).split())[-200:]}"


def agree(found: Tensor, expected: Tensor) -> bool:
    """Compare to a few roundings of each row's largest value. Rows that overflow in the reference are ignored."""
    tolerance = 1e-3 if expected.dtype == torch.float32 else 4e-2
    scale = expected.float().abs().amax(-1, keepdim=True)
    is_close = (found.float() - expected.float()).abs() <= tolerance * scale
    return bool((is_close | ~scale.isfinite()).all())


def passes(name: str, variant: Hashable, device: torch.device, check: Callable[[], bool]) -> bool:
    """Say whether a kernel may run, calling `check` once for each `variant`: all that makes Triton compile anew."""
    if device in _distrusted:
        return False
    if (name, variant, device) in _passed:
        return True
    with setup_lock:
        try:
            problem = None if check() else "does not agree with the reference"
        except Exception as error:  # a compiler can fail in any way
            if is_out_of_memory(error):
                raise
            problem = f"does not build or run ({summary(error)})"
        if problem is None:
            _passed.add((name, variant, device))
        elif device not in _distrusted:
            _distrusted.add(device)
            warnings.warn(f"On {device}, the {name} kernel {problem}, so slower PyTorch operations run.", stacklevel=2)
    return problem is None


def _variant(argument: object) -> Hashable:
    if isinstance(argument, Packed):
        return argument.dtype, argument.shape, argument.quant_config
    if isinstance(argument, Tensor):
        return argument.dtype, argument.shape[-1]
    return argument


def checked(tuned: Callable[..., Tensor], reference: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Wrap a kernel so that it is compared with the reference on its first inputs of each width and dtype."""

    def operation(first: Weight, *others: object) -> Tensor:
        arguments = (first, *others)

        def agrees() -> bool:
            return agree(tuned(*arguments), reference(*arguments))

        if passes(tuned.__name__, tuple(map(_variant, arguments)), first.device, agrees):
            return tuned(*arguments)
        return reference(*arguments)

    return operation
