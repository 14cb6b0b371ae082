"""Notice what a user does to a model between steps: hooks, modules of their own, and changed weights."""

from itertools import chain
from typing import NamedTuple

import torch
from torch import nn
from torch.nn.modules import module as torch_modules
from torch.optim.optimizer import register_optimizer_step_post_hook

from litgen.ops.low_rank import LowRank
from litgen.ops.packed import Packed
from litgen.placement.hooks import is_ours


class _FusedSteps:
    """A fused optimiser changes weights without marking them as changed."""

    count = 0

    def __call__(self, optimiser: torch.optim.Optimizer, *_: object) -> None:
        self.count += any(group.get("fused") for group in optimiser.param_groups)


_fused_steps = _FusedSteps()
register_optimizer_step_post_hook(_fused_steps)


class ModelState(NamedTuple):
    customised: bool  # it does more than our ops, so it must run as a module
    identity: tuple[object, ...]  # when this changes, recordings and cached prefixes are out of date


def _is_customised(module: nn.Module) -> bool:
    kind = type(module)
    is_stock = kind in (nn.ModuleDict, nn.ModuleList, LowRank, Packed) or kind.__module__.startswith("litgen.model.")
    hooks = chain(module._forward_pre_hooks.values(), module._forward_hooks.values())
    return not is_stock or "forward" in vars(module) or not all(map(is_ours, hooks))


def state_of(model: nn.Module) -> ModelState:
    modules = list(model.modules())
    has_global_hooks = bool(torch_modules._global_forward_hooks or torch_modules._global_forward_pre_hooks)
    tensors = [t for m in modules for t in chain(m._parameters.values(), m._buffers.values()) if t is not None]
    contents = ((id(t), t.data_ptr(), 0 if t.is_inference() else t._version) for t in tensors if not _is_pool(t))
    settings = (value for m in modules for value in vars(m).values() if isinstance(value, float | str | tuple))
    identity = (torch.get_num_threads(), _fused_steps.count, *settings, *map(id, modules), *map(id, tensors), *contents)
    return ModelState(has_global_hooks or any(map(_is_customised, modules)), identity)


def _is_pool(tensor: torch.Tensor) -> bool:
    return tensor.dim() == 4 and not isinstance(tensor, nn.Parameter)  # the engine itself writes to these


def hooks_registered() -> int:
    """Changes whenever any hook is added, and costs nothing to read at every step."""
    return torch.utils.hooks.RemovableHandle.next_id
