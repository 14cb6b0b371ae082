"""Notice what a user does to a model between steps: hooks, modules of their own, and changed weights."""

from collections.abc import Callable
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.modules import module as torch_modules
from torch.optim.optimizer import register_optimizer_step_post_hook

from litgen.ops.lora import StackedLoRA
from litgen.ops.packed import Packed

_SETTINGS = (float, str, tuple)


class _FusedSteps:
    """A fused optimiser changes weights without marking them as changed."""

    count = 0

    def __call__(self, optimiser: torch.optim.Optimizer, *_: object) -> None:
        self.count += any(group.get("fused") for group in optimiser.param_groups)


_fused_steps = _FusedSteps()
register_optimizer_step_post_hook(_fused_steps)


class Fingerprint(NamedTuple):
    needs_eager: bool  # it does more than our ops, so it must run as a module
    identity: tuple[object, ...]  # when this changes, recordings and cached prefixes are out of date


def _is_stock(kind: type) -> bool:
    return kind in (nn.ModuleDict, nn.ModuleList, StackedLoRA, Packed) or kind.__module__.startswith("litgen.model.")


def fingerprint(model: nn.Module, is_transfer_hook: Callable[[Any], bool] = lambda hook: False) -> Fingerprint:
    """It runs before every replayed call, so it reads PyTorch's dictionaries directly."""
    hooks = [*torch_modules._global_forward_hooks.values(), *torch_modules._global_forward_pre_hooks.values()]
    identity: list[object] = [torch.get_num_threads(), _fused_steps.count]
    modules, seen, is_stock = [model], {id(model)}, True
    for module in modules:
        own = vars(module)
        children = {id(child): child for child in own["_modules"].values() if child is not None}
        modules += [child for key, child in children.items() if key not in seen]
        seen.update(children)
        identity += children
        hooks += chain(own["_forward_pre_hooks"].values(), own["_forward_hooks"].values())
        is_stock = is_stock and _is_stock(type(module)) and "forward" not in own
        identity += [value for value in own.values() if isinstance(value, _SETTINGS)]
        for tensor in chain(own["_parameters"].values(), own["_buffers"].values()):
            if tensor is not None:
                version = 0 if tensor.is_inference() or _is_pool(tensor) else tensor._version
                identity += id(tensor), tensor.data_ptr(), tensor.stride(), version
    return Fingerprint(not is_stock or not all(map(is_transfer_hook, hooks)), tuple(identity))


def _is_pool(tensor: torch.Tensor) -> bool:
    return tensor.dim() == 4 and not isinstance(tensor, nn.Parameter)  # the engine itself writes to these


def hooks_registered() -> int:
    """Changes whenever any hook is added, and costs nothing to read at every step."""
    return torch.utils.hooks.RemovableHandle.next_id
