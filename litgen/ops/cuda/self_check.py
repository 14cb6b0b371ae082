"""Compare each kernel with the reference when a card first runs it. One that fails gives way to the reference."""

import threading
import warnings
from collections.abc import Callable, Hashable

import torch
from torch import Tensor

from litgen.ops.lora import StackedLoRA
from litgen.ops.memory import is_out_of_memory
from litgen.ops.packed import Packed, Weight

# Checks and timings wait for the whole device, which would break another thread's capture of a graph.
setup_lock = threading.RLock()
_passed: set[Hashable] = set()
_failures: dict[torch.device, dict[str, str]] = {}  # for each kernel that has fallen back, why

_EVERY_KERNEL = "all"  # stands for a kernel's name when none can be built
_NO_COMPILER = "Failed to find C compiler"  # Triton's words
_NEEDS_COMPILER = "cannot be built, nor can any other, without a C compiler (install gcc, or set CC)"
# The kernels whose fallback, in a decode step, neither waits for the device nor reads the step's metadata on the host.
_CAPTURABLE_FALLBACKS = frozenset(
    {"activate", "add_and_norm", "add_lora", "dequant_gemm", "embedding", "fused_linear", "gemm", "qk_norm"}
    | {"chunked recurrence", "grouped_moe", "library attention"}  # which only prompts use
    | {"sampling"}  # which then runs after the graph
)


def fallbacks(device: torch.device) -> dict[str, str]:
    """Return the kernels that have fallen back on a device so far, each with its first problem."""
    return dict(_failures.get(device, {}))


def is_trusted(device: torch.device) -> bool:
    """Say whether a CUDA graph can hold a step on this device, with whatever has fallen back."""
    return _failures.get(device, {}).keys() <= _CAPTURABLE_FALLBACKS


def summary(error: BaseException) -> str:
    """Shorten the first error of a chain to one line. A compiler puts the cause last."""
    earlier = error.__cause__ if error.__suppress_context__ else error.__context__
    if earlier is not None:
        return summary(earlier)
    return f"{type(error).__name__}: {' '.join(str(error).split())[-200:]}"


def agree(found: Tensor, expected: Tensor) -> bool:
    """Compare to a few roundings of each row's largest value. Rows that overflow in the reference are ignored."""
    tolerance = 1e-3 if expected.dtype == torch.float32 else 4e-2
    scale = expected.float().abs().amax(-1, keepdim=True)
    is_close = (found.float() - expected.float()).abs() <= tolerance * scale
    return bool((is_close | ~scale.isfinite()).all())


def _has_failed(name: str, device: torch.device) -> bool:
    failures = _failures.get(device, ())
    return name in failures or _EVERY_KERNEL in failures


def fall_back(name: str, device: torch.device, problem: str) -> None:
    """Note that a kernel gives way to the reference, and warn the first time."""
    if _has_failed(name, device):
        return
    _failures.setdefault(device, {})[name] = problem
    warnings.warn(f"On {device}, the {name} kernel {problem}, so slower PyTorch operations run.", stacklevel=3)


def passes(name: str, variant: Hashable, device: torch.device, check: Callable[[], bool]) -> bool:
    """Say whether a kernel may run, calling `check` once for each `variant`: all that makes Triton compile anew."""
    if _has_failed(name, device):
        return False
    if (name, variant, device) in _passed:
        return True
    with setup_lock:
        if _has_failed(name, device):  # on another thread, while this one waited
            return False
        try:
            agrees = check()
        except Exception as error:  # a compiler can fail in any way
            if is_out_of_memory(error):
                raise
            if _NO_COMPILER in str(error):
                fall_back(name, device, _NEEDS_COMPILER)
                _failures[device][_EVERY_KERNEL] = _NEEDS_COMPILER
            else:
                fall_back(name, device, f"does not build or run ({summary(error)})")
            return False
        if agrees:
            _passed.add((name, variant, device))
        else:
            fall_back(name, device, "does not agree with the reference")
    return agrees


def variant_of(argument: object) -> Hashable:
    """Return what of a kernel's argument may make Triton compile anew."""
    if isinstance(argument, tuple):
        return tuple(map(variant_of, argument))
    if isinstance(argument, StackedLoRA):
        return argument.up.dtype, argument.is_embedding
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

        if passes(tuned.__name__, variant_of(arguments), first.device, agrees):
            return tuned(*arguments)
        return reference(*arguments)

    return operation
