"""Put adapters into a model: beside its weights for requests to choose from, or merged into them."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from litgen.errors import LitgenError
from litgen.lora.reader import Adapter
from litgen.model import GPT
from litgen.model.modules import Embedding, LoRALayer
from litgen.model.weights import EMBEDDING, HEAD, set_weight
from litgen.ops.lora import LoRAWeights, StackedLoRA
from litgen.ops.memory import compute_dtype
from litgen.ops.packed import Packed

_ROWS_AT_ONCE = 1024


def _stacked(
    module: Any, updates: Mapping[int, LoRAWeights], slots: int, *, merged: bool = False
) -> StackedLoRA | None:
    device = module.weight.device
    like = torch.empty(0, dtype=compute_dtype(device, module.weight.dtype), device=device)
    return (
        StackedLoRA(updates, slots, like, looks_up=isinstance(module, Embedding), persistent=merged)
        if updates
        else None
    )


def _replaced(weight: Any, pieces: list[tuple[int, Tensor]]) -> Tensor | None:
    """The weight with these rows in it, or `None` if it has them already."""
    if isinstance(weight, Packed):
        whole = weight.dequantise().to(compute_dtype(weight.device, weight.dtype))
    elif all(torch.equal(weight[start : start + len(rows)].cpu().float(), rows) for start, rows in pieces):
        return None
    else:
        whole = weight.detach().to(compute_dtype(weight.device, weight.dtype), copy=True)
    for start, rows in pieces:
        whole[start : start + len(rows)].copy_(rows)
    return whole


def _masking_bias(head: Any, replaced: Tensor | None, vocab_size: int) -> Tensor:
    """Build a bias for the head that rules out the tokens from `vocab_size` on."""
    device = head.weight.device
    bias = torch.zeros(len(head.weight), dtype=compute_dtype(device, head.weight.dtype), device=device)
    if head.bias is not None:
        bias.copy_(head.bias if replaced is None else replaced)
    bias[vocab_size:] = torch.finfo(torch.float16).min / 2
    return bias


def _stand_in(module: Any, path: str, adapter: Adapter) -> nn.Module | None:
    """A copy of the module with the adapter's own weights, sharing the rest."""
    kinds = [kind for kind in ("weight", "bias") if f"{path}.{kind}" in adapter.replacements]
    changed = {kind: _replaced(getattr(module, kind), adapter.replacements[f"{path}.{kind}"]) for kind in kinds}
    if path == "lm_head" and adapter.vocab_size is not None:
        changed["bias"] = _masking_bias(module, changed.get("bias"), adapter.vocab_size)
    if all(weight is None for weight in changed.values()):
        return None
    twin = copy.copy(module)
    twin._parameters, twin._modules = dict(module._parameters), dict(module._modules)
    twin.adapters = twin.modules_to_save = None
    for kind, weight in changed.items():
        if weight is not None:
            set_weight(twin, kind, weight)
    return twin


def prepare(model: GPT, slots: int, added: Mapping[int, Adapter], removed: set[int]) -> Callable[[], None]:
    """Build all that the change needs, touching nothing, and return the function that makes it."""
    changes = []
    for path, module in model.named_modules():
        if not isinstance(module, LoRALayer) or ".modules_to_save." in path:
            continue
        updates = module.adapters.updates() if module.adapters else {}
        modules_to_save: dict[int, Any] = {int(slot): twin for slot, twin in (module.modules_to_save or {}).items()}
        updates |= {slot: adapter.updates[path] for slot, adapter in added.items() if path in adapter.updates}
        modules_to_save |= {slot: _stand_in(module, path, adapter) for slot, adapter in added.items()}
        kept = {str(slot): twin for slot, twin in modules_to_save.items() if twin is not None and slot not in removed}
        stacked = _stacked(module, {slot: update for slot, update in updates.items() if slot not in removed}, slots)
        changes.append((module, stacked, nn.ModuleDict(kept) if kept else None))

    def make() -> None:
        for module, stacked, twins in changes:
            module.adapters, module.modules_to_save = stacked, twins

    return make


def changes_tied_weights(adapter: Adapter) -> bool:
    """Tell whether merging the adapter makes a tied head differ from the embedding."""
    if {"transformer.wte", "lm_head"} & adapter.updates.keys():
        return True
    embedding = adapter.replacements.get(EMBEDDING, [])
    head = adapter.replacements.get(HEAD, [])
    if [start for start, _ in embedding] != [start for start, _ in head]:
        return True
    return not all(torch.equal(ours, theirs) for (_, ours), (_, theirs) in zip(embedding, head, strict=True))


def merge(model: GPT, adapter: Adapter) -> None:
    """Fold the adapter into the weights. Beside packed ones, which would round it away, it stays separate."""
    stays_tied = model.is_tied and not changes_tied_weights(adapter)
    if model.is_tied and not stays_tied and not isinstance(model.lm_head.weight, Packed):
        set_weight(model, HEAD, model.get_parameter(EMBEDDING).detach().clone())
    for name, pieces in adapter.replacements.items():
        if name == HEAD and stays_tied:
            continue
        path, _, kind = name.rpartition(".")
        old = getattr(model.get_submodule(path), kind)
        if (weight := _replaced(old, pieces)) is not None:
            set_weight(model, name, weight.to(old.dtype))
    if stays_tied:
        model.tie_head()
    for path, update in adapter.updates.items():
        module: Any = model.get_submodule(path)
        if isinstance(module.weight, Packed):
            module.merged = _stacked(module, {1: update}, 2, merged=True)
            continue
        down, up = (factor.to(module.weight.device) for factor in update)
        by_row, by_column = (down.T, up) if isinstance(module, Embedding) else (up.T, down)
        for rows, factors in zip(module.weight.split(_ROWS_AT_ONCE), by_row.split(_ROWS_AT_ONCE), strict=True):
            if not rows.copy_(torch.addmm(rows.float(), factors, by_column)).isfinite().all():
                raise LitgenError(
                    f"Merged with the adapter, {path} is too large for {rows.dtype}. Use precision 32-true."
                )


def move_lora(model: nn.Module, *, keep: bool) -> None:
    """Let updates that stayed separate follow their weights to a new device, or go with the old weights."""
    for module in model.modules():
        if isinstance(module, LoRALayer) and module.merged is not None:
            module.merged = _stacked(module, module.merged.updates(), 2, merged=True) if keep else None
