"""Put adapters into a model: beside its weights for requests to choose from, or merged into them."""

import copy
from collections.abc import Callable, Iterator, Mapping, Set

import torch
from torch import Tensor, nn

from litgen.errors import LitgenError
from litgen.lora.reader import Adapter, Replacement
from litgen.model import GPT
from litgen.model.modules import Embedding, LoRALayer
from litgen.model.weights import EMBEDDING, HEAD, get_weight, set_weight
from litgen.ops.lora import LoRAWeights, StackedLoRA
from litgen.ops.memory import compute_dtype
from litgen.ops.packed import Packed, Weight

_ROWS_AT_ONCE = 1024
_MASKED_LOGIT = torch.finfo(torch.float16).min / 2  # finite, so that it is not taken for a fault


def lora_layers(model: nn.Module) -> Iterator[tuple[str, LoRALayer]]:
    """Yield the layers that an adapter may change, without adapters' own copies of them."""
    for path, module in model.named_modules():
        if isinstance(module, LoRALayer) and ".modules_to_save." not in path:
            yield path, module


def _stack(layer: LoRALayer, loras: Mapping[int, LoRAWeights], num_ids: int, *, merged: bool = False) -> StackedLoRA:
    weight = get_weight(layer, "weight")
    like = torch.empty(0, dtype=compute_dtype(weight.device, weight.dtype), device=weight.device)
    return StackedLoRA(loras, num_ids, like, is_embedding=isinstance(layer, Embedding), persistent=merged)


def _with_rows_replaced(weight: Weight, replacement: Replacement) -> Tensor | None:
    """Return a copy of the weight with these rows in it, or `None` if it has them already."""
    dtype = compute_dtype(weight.device, weight.dtype)
    if isinstance(weight, Packed):
        whole = weight.dequantise().to(dtype)
    elif all(torch.equal(weight[start : start + len(rows)].cpu().float(), rows) for start, rows in replacement):
        return None
    else:
        whole = weight.detach().to(dtype, copy=True)
    for start, rows in replacement:
        whole[start : start + len(rows)].copy_(rows)
    return whole


def _masking_bias(head: LoRALayer, bias: Weight | None, vocab_size: int) -> Tensor:
    """Build a bias for the head that also rules out the tokens from `vocab_size` on."""
    weight = get_weight(head, "weight")
    masking = torch.zeros(len(weight), dtype=compute_dtype(weight.device, weight.dtype), device=weight.device)
    if isinstance(bias, Tensor):
        masking.copy_(bias)
    masking[vocab_size:] = _MASKED_LOGIT
    return masking


def _own_copy(layer: LoRALayer, path: str, adapter: Adapter) -> nn.Module | None:
    """Copy the layer with the weights that the adapter replaces, if there are any. It shares the rest."""
    changed: dict[str, Tensor] = {}
    for kind in ("weight", "bias"):
        replacement = adapter.replacements.get(f"{path}.{kind}")
        if replacement and (weight := _with_rows_replaced(get_weight(layer, kind), replacement)) is not None:
            changed[kind] = weight
    if path == "lm_head" and adapter.vocab_size is not None:
        changed["bias"] = _masking_bias(layer, changed.get("bias", get_weight(layer, "bias")), adapter.vocab_size)
    if not changed:
        return None
    own = copy.copy(layer)
    own._parameters = dict(layer._parameters)
    own._modules = dict(layer._modules)
    own.adapters = None
    own.modules_to_save = None
    for kind, weight in changed.items():
        set_weight(own, kind, weight)
    return own


def prepare_lora(model: GPT, num_ids: int, added: Mapping[int, Adapter], removed: Set[int]) -> Callable[[], None]:
    """Build all that a change of adapters needs, touching nothing, and return the function that commits it."""
    changes = []
    for path, layer in lora_layers(model):
        loras = layer.adapters.updates() if layer.adapters else {}
        copies = dict(layer.modules_to_save or {})
        for lora_id, adapter in added.items():
            if path in adapter.updates:
                loras[lora_id] = adapter.updates[path]
            if (own := _own_copy(layer, path, adapter)) is not None:
                copies[str(lora_id)] = own
        for lora_id in removed:
            loras.pop(lora_id, None)
            copies.pop(str(lora_id), None)
        stacked = _stack(layer, loras, num_ids) if loras else None
        changes.append((layer, stacked, nn.ModuleDict(copies) if copies else None))

    def commit() -> None:
        for layer, stacked, modules_to_save in changes:
            layer.adapters = stacked
            layer.modules_to_save = modules_to_save

    return commit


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
    for name, replacement in adapter.replacements.items():
        if name == HEAD and stays_tied:
            continue
        old = get_weight(model, name)
        if (weight := _with_rows_replaced(old, replacement)) is not None:
            set_weight(model, name, weight.to(old.dtype))
    if stays_tied:
        model.tie_head()
    layers = dict(lora_layers(model))
    for path, lora in adapter.updates.items():
        _merge_layer(layers[path], path, lora)


def _merge_layer(layer: LoRALayer, path: str, lora: LoRAWeights) -> None:
    weight = get_weight(layer, "weight")
    if isinstance(weight, Packed):
        layer.merged = _stack(layer, {1: lora}, 2, merged=True)
        return
    down, up = (factor.to(weight.device) for factor in lora)
    left, right = (down.T, up) if isinstance(layer, Embedding) else (up.T, down)  # the update is `left @ right`
    for rows, factors in zip(weight.split(_ROWS_AT_ONCE), left.split(_ROWS_AT_ONCE), strict=True):
        rows.copy_(torch.addmm(rows.float(), factors, right))
        if not rows.isfinite().all():
            raise LitgenError(f"Merged with the adapter, {path} is too large for {rows.dtype}. Use precision 32-true.")


def move_lora(model: nn.Module, *, keep: bool) -> None:
    """Let updates that stayed separate follow their weights to a new device, or without `keep` go with the old ones."""
    for _, layer in lora_layers(model):
        if layer.merged is not None:
            layer.merged = _stack(layer, layer.merged.updates(), 2, merged=True) if keep else None
