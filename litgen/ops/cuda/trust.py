"""Compare each kernel with the reference when a card first runs it. A card on which one fails uses the reference."""

import threading
import warnings
from collections.abc import Callable, Hashable

import torch
from torch import Tensor

from litgen.ops.memory import is_out_of_memory
from litgen.ops.packed import Packed

# Checks and timings wait for the whole device, which would break another thread's capture of a graph.
setting_up = threading.RLock()
_passed: set[Hashable] = set()
_distrusted: set[torch.device] = set()


def is_trusted(device: torch.device) -> bool:
    return device not in _distrusted


def summary(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[-200:]}"


def agree(found: Tensor, expected: Tensor) -> bool:
    """To a few roundings of each row's largest value. Rows that overflow in the reference too say nothing."""
    tolerance = 1e-3 if expected.dtype == torch.float32 else 4e-2
    scale = expected.float().abs().amax(-1, keepdim=True)
    return bool((((found.float() - expected.float()).abs() <= tolerance * scale) | ~scale.isfinite()).all())


def passes(name: str, variant: Hashable, device: torch.device, check: Callable[[], bool]) -> bool:
    """Whether a kernel may run. `variant` holds all that would make Triton compile it anew."""
    if device in _distrusted:
        return False
    if (name, variant, device) in _passed:
        return True
    with setting_up:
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
    return (argument.dtype, argument.shape[-1]) if isinstance(argument, Tensor) else argument


def checked(tuned: Callable[..., Tensor], reference: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """An operation that is checked on the first inputs of each width and dtype that it gets."""

    def operation(*arguments: object) -> Tensor:
        variant = tuple(map(_variant, arguments))
        device = arguments[0].device  # type: ignore[attr-defined]
        name = tuned.__name__
        is_right = passes(name, variant, device, lambda: agree(tuned(*arguments), reference(*arguments)))
        return (tuned if is_right else reference)(*arguments)

    return operation
