"""The hooks that carry a plain `model(x)` across the boundaries between devices."""

from functools import partial
from typing import cast

import torch
from torch import Tensor, nn

from litgen.model import Block, ForwardBatch
from litgen.model.decoder import Decoder
from litgen.ops.transfer import move, transfer
from litgen.planner.plan import Plan


def _to_device[T](value: T, device: torch.device, weight_dtype: torch.dtype | None = None) -> T:
    """Move the tensors in `value`. Given `weight_dtype`, also cast activations to suit such weights."""
    moved: object = value
    if isinstance(value, tuple | list) and type(value) in (tuple, list):  # a subclass may take other arguments
        moved = type(value)(_to_device(item, device, weight_dtype) for item in value)
    elif isinstance(value, Tensor) and value.is_floating_point() and weight_dtype is not None:
        moved = move(value, device, weight_dtype)
    elif isinstance(value, Tensor):
        moved = transfer(value, device)
    elif isinstance(value, ForwardBatch):
        moved = value.to(device)
    return cast(T, moved)


def move_block_input(
    device: torch.device, module: nn.Module, ins: tuple[object, ...], kwargs: dict[str, object] | None = None
) -> tuple[object, ...]:
    """Bring a block's inputs to its device, as a forward pre-hook. Only transformers' blocks are given `kwargs`."""
    if kwargs is not None:
        return _to_device(ins, device), {name: _to_device(value, device) for name, value in kwargs.items()}
    weight_dtype = next((weight.dtype for weight in module.parameters()), None)
    return _to_device(ins, device, weight_dtype)


def move_block_output(device: torch.device, module: nn.Module, ins: tuple[object, ...], outs: Tensor) -> Tensor:
    """Bring the last block's output back to the root, as a forward hook."""
    if isinstance(module, Block):
        return _to_device(outs, device, outs.dtype)
    return _to_device(outs, device)


def is_transfer_hook(hook: object) -> bool:
    """Tell our hooks from a user's."""
    return isinstance(hook, partial) and hook.func in (move_block_input, move_block_output)


def _remove_transfer_hooks(block: nn.Module) -> None:
    # Handles would not do, since a deep copy of the model has the hooks without them.
    for hooks in (block._forward_pre_hooks, block._forward_hooks):
        for key, hook in list(hooks.items()):
            if is_transfer_hook(hook):
                del hooks[key]


def install_transfer_hooks(model: Decoder, plan: Plan) -> None:
    """Replace our hooks with those that the plan needs. Users' hooks stay, and see tensors on their block's device."""
    previous = plan.root
    for block, device in zip(model.blocks, plan.block_devices, strict=True):
        _remove_transfer_hooks(block)
        # Positions and masks are made on the root, so every block elsewhere needs the hook.
        if device != plan.root or previous != plan.root:
            hook = partial(move_block_input, device)
            block.register_forward_pre_hook(hook, prepend=True, with_kwargs=not isinstance(block, Block))
        previous = device
    if previous != plan.root:
        model.blocks[-1].register_forward_hook(partial(move_block_output, plan.root))
