"""Notice what a user does to a model, so that a replayed step gives the same answer as an eager call.

A recording holds only the `ops` calls that stock code made. So a change to a setting or a weight calls for a new
recording, and hooks or anybody else's code call for eager execution. This is the one module that reads `nn.Module`'s
private dictionaries.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import is_dataclass
from numbers import Number
from types import FunctionType, ModuleType
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_modules

from litgen import ops
from litgen.model import block, carried, gemma4_block, latent_attention, mixers, mlp, modules
from litgen.model.kv_cache import KVCache
from litgen.ops import reference
from litgen.ops.lora import StackedLoRA
from litgen.ops.modes import runs_under_a_mode
from litgen.ops.packed import Packed

_MODULE_INTERNALS = frozenset(vars(nn.Module()))
_SCALARS = frozenset({bool, int, float, str, type(None)})
_MAX_DEPTH = 4  # of settings within settings
_SAMPLE_SIZE = 16  # values of each weight
_INTEGER_BY_SIZE = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Fingerprint(NamedTuple):
    needs_eager: bool  # the model does more than call `ops`, so it must run as a module
    identity: tuple[object, ...]  # when this changes, recordings and cached prefixes are out of date


def fingerprint(
    model: nn.Module, is_transfer_hook: Callable[[object], bool] = lambda hook: False, *, read_weights: bool = True
) -> Fingerprint:
    """Sum up all that decides what a model computes. This runs often, so it avoids `nn.Module`'s slow iterators.

    Args:
        model: A `GPT`, or any other module.
        is_transfer_hook: Tells the hooks that only move tensors between devices, which a pipeline does by itself.
        read_weights: Also read values of the weights, to notice the writes that PyTorch does not count.
    """
    needs_eager = False
    identity: list[object] = [torch.get_num_threads()]
    hooks = [*torch_modules._global_forward_hooks.values(), *torch_modules._global_forward_pre_hooks.values()]
    weights: list[Tensor] = []
    found = [model]
    seen = {id(model), id(None)}
    for module in found:  # which grows as children are found
        attributes = vars(module)
        identity.append(type(module))
        for child in attributes["_modules"].values():
            identity.append(id(child))
            if id(child) not in seen:
                seen.add(id(child))
                found.append(child)
        if attributes["_forward_pre_hooks"] or attributes["_forward_hooks"]:
            hooks += (*attributes["_forward_pre_hooks"].values(), *attributes["_forward_hooks"].values())
        for name, value in attributes.items():
            if name in _MODULE_INTERNALS:
                continue
            if type(value) in _SCALARS:
                identity.append(value)
            elif callable(value) and hasattr(type(module), name):  # a method of this one instance was replaced
                needs_eager = True
            else:
                identity.append(_snapshot(value))
        for weight in attributes["_parameters"].values():
            identity.append(_describe(weight))
            if weight is not None:
                weights.append(weight)
        for buffer in attributes["_buffers"].values():
            identity.append(_describe(buffer, count_writes=type(module) is not KVCache))

    if read_weights:
        identity += _read_values(weights)
    needs_eager = (
        needs_eager
        or not all(map(is_transfer_hook, hooks))
        or not all(map(_is_stock_class, set(map(type, found))))
        or _functions_are_patched()
        or runs_under_a_mode(weights)
    )
    return Fingerprint(needs_eager, tuple(identity))


def hooks_registered() -> int:
    """Return a number that changes whenever any hook is added. It costs nothing to read at every step."""
    return torch.utils.hooks.RemovableHandle.next_id


def _snapshot(value: object, depth: int = 0) -> object:
    """Copy a setting into a value that compares with `==` and that later edits in place leave alone."""
    if type(value) in _SCALARS:
        return value
    if depth < _MAX_DEPTH:
        if isinstance(value, list | tuple):
            return [_snapshot(item, depth + 1) for item in value]
        if isinstance(value, dict):
            return {key: _snapshot(item, depth + 1) for key, item in value.items()}
        if is_dataclass(value):
            return _snapshot(getattr(value, "__dict__", None), depth)
    if isinstance(value, Tensor):
        return _describe(value)
    if isinstance(value, Number | str):
        return value
    return type(value)  # stock layers take no setting from any other object


def _describe(tensor: Tensor | None, *, count_writes: bool = True) -> tuple[object, ...] | None:
    """Return where a tensor lies, and how often PyTorch has seen it written to."""
    if tensor is None:
        return None
    if count_writes and not tensor.is_inference():
        return id(tensor), tensor.data_ptr(), tensor.stride(), tensor._version
    return id(tensor), tensor.data_ptr(), tensor.stride()


@torch.no_grad()
def _read_values(weights: Iterable[Tensor]) -> list[bytes]:
    """Read enough of each weight to notice a fused optimiser's step, or an update through `.data`.

    That is an evenly spaced sample. A weight that has a gradient is also summed whole, since a step may change only a
    few rows of an embedding. Values are gathered by device and dtype, so a GPU is waited for once for each dtype.
    """
    samples: dict[tuple[torch.device, torch.dtype], list[Tensor]] = defaultdict(list)
    for weight in weights:
        size = weight.numel()
        if type(weight) is not nn.Parameter or weight.is_meta or not size:
            continue
        num_values = min(size, _SAMPLE_SIZE)
        stride = max(size // num_values - 1, 1)  # one short, or the whole sample would lie in the first column
        group = samples[weight.device, weight.dtype]
        group.append(weight.contiguous().as_strided((num_values,), (stride,)))
        if weight.grad is not None:
            integer = _INTEGER_BY_SIZE[weight.element_size()]  # a sum of floats would round a small step away
            group.append(weight.view(integer).sum(dtype=integer)[None].view(weight.dtype))
    return [torch.cat(group).cpu().view(torch.uint8).numpy().tobytes() for group in samples.values()]


def _is_stock_class(kind: type) -> bool:
    """Tell whether a module's class is one of ours, with none of its methods or its bases' replaced."""
    if kind in (nn.ModuleDict, nn.ModuleList):
        return True
    if kind not in (StackedLoRA, Packed) and not kind.__module__.startswith("litgen.model."):
        return False
    ours = [base for base in kind.__mro__ if base.__module__.startswith("litgen.")]
    return all(_is_stock_member(member) for base in ours for member in vars(base).values())


def _is_stock_member(member: object) -> bool:
    if isinstance(member, property):
        member = member.fget
    elif isinstance(member, classmethod | staticmethod):
        member = member.__func__
    if not callable(member) and not hasattr(member, "func"):  # data, and not a `partialmethod`
        return True
    return _is_our_function(member)


def _is_our_function(function: object) -> bool:
    # By its globals, since `functools.wraps` gives a patch the name and `__module__` of the original.
    return isinstance(function, FunctionType) and function.__globals__.get("__name__", "").startswith("litgen.")


def _names_of_our_functions(namespace: ModuleType) -> set[str]:
    return {name for name, value in vars(namespace).items() if _is_our_function(value)}


# The functions that a forward pass calls, by module. An op has its name in both `ops` and `reference`, so it is listed
# even if one of the two was patched before this module was imported.
_OP_NAMES = _names_of_our_functions(ops) | _names_of_our_functions(reference)
_FUNCTION_NAMES = {
    **{module: _OP_NAMES & vars(module).keys() for module in (ops, reference)},
    **{
        module: _names_of_our_functions(module)
        for module in (block, carried, gemma4_block, latent_attention, mixers, mlp, modules)
    },
}


def _functions_are_patched() -> bool:
    return not all(
        _is_our_function(vars(module).get(name)) for module, names in _FUNCTION_NAMES.items() for name in names
    )
