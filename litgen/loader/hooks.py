"""The hooks that carry a plain `model(x)` across the boundaries between devices."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from litgen.model import Block, ForwardBatch
from litgen.model.decoder import Decoder
from litgen.ops.transfer import move, transfer
from litgen.planner.plan import Plan


def _carry(value: Any, device: torch.device, weights: torch.dtype | None) -> Any:
    if type(value) in (tuple, list):
        return type(value)(_carry(item, device, weights) for item in value)
    if isinstance(value, Tensor):
        return move(value, device, weights) if weights and value.is_floating_point() else transfer(value, device)
    return value.to(device) if isinstance(value, ForwardBatch) else value


def move_block_input(
    device: torch.device, module: nn.Module, ins: tuple[Any, ...], named: dict[str, Any] | None = None
) -> tuple[Any, ...]:
    """A forward pre-hook that brings a block's inputs to its device. Transformers' blocks take `named` ones too."""
    if named is not None:
        return _carry(ins, device, None), {name: _carry(value, device, None) for name, value in named.items()}
    return _carry(ins, device, next((weight.dtype for weight in module.parameters()), None))


def move_block_output(device: torch.device, module: nn.Module, ins: tuple[Any, ...], outs: Tensor) -> Tensor:
    """A forward hook that brings the last block's output back to the root."""
    return _carry(outs, device, outs.dtype if isinstance(module, Block) else None)


def is_transfer_hook(hook: Any) -> bool:
    return isinstance(hook, partial) and hook.func in (move_block_input, move_block_output)


def install_transfer_hooks(model: Decoder, plan: Plan) -> None:
    """Replace our hooks with those that the plan needs. Users' hooks stay, and see tensors on their block's device."""
    previous = plan.root
    for block, device in zip(model.blocks, plan.block_devices, strict=True):
        for hooks in (block._forward_pre_hooks, block._forward_hooks):
            for key in [key for key, hook in hooks.items() if is_transfer_hook(hook)]:
                del hooks[key]
        if device != plan.root or previous != plan.root:
            block.register_forward_pre_hook(
                partial(move_block_input, device), prepend=True, with_kwargs=not isinstance(block, Block)
            )
        previous = device
    if previous != plan.root:
        model.blocks[-1].register_forward_hook(partial(move_block_output, plan.root))
