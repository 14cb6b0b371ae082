"""The modules that hold weights and caches."""

from typing import Any

import torch
from torch import Tensor, nn

from litgen import ops
from litgen.model.config import Config
from litgen.ops.lora import StackedLoRA


class LoRALayer(nn.Module):
    """A layer that adapters may change. `slots` gives each row's adapter."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.merged: StackedLoRA | None = None  # for every row
        self.adapters: StackedLoRA | None = None
        self.modules_to_save: nn.ModuleDict | None = None  # by slot, copies of the layer with an adapter's own weights

    def forward(self, x: Tensor, slots: Tensor | None = None) -> Tensor:
        out = self._apply_weights(x)
        if self.merged is not None:
            out = ops.add_lora(out, x, self.merged, None)
        if slots is not None:
            for slot, twin in (self.modules_to_save or {}).items():
                out = ops.where_lora(out, twin.forward(x), slots, int(slot))
            if self.adapters is not None:
                out = ops.add_lora(out, x, self.adapters, slots)
        return out

    def _apply_weights(self, x: Tensor) -> Tensor:
        raise NotImplementedError


def through(module: nn.Module | None, x: Tensor, slots: Tensor | None) -> Tensor:
    """Call a layer, if there is one. Without adapters it gets `x` alone, so a user's module can take its place."""
    return x if module is None else module(x) if slots is None else module(x, slots)


class Linear(LoRALayer, nn.Linear):
    def reset_parameters(self) -> None:
        if not self.weight.is_meta:  # drawing on the meta device imports a second's worth of PyTorch
            super().reset_parameters()

    def _apply_weights(self, x: Tensor) -> Tensor:
        return ops.linear(x, self.weight, self.bias)


class Embedding(LoRALayer, nn.Embedding):
    def reset_parameters(self) -> None:
        if not self.weight.is_meta:
            nn.init.normal_(self.weight, std=0.02)

    def _apply_weights(self, x: Tensor) -> Tensor:
        return ops.embedding(self.weight, x)


class Weights(nn.Module):
    """A weight that its owner hands to an operation."""

    def __init__(self, *shape: int, fill: float | None = None) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(shape))
        if not self.weight.is_meta:
            nn.init.normal_(self.weight, std=0.02) if fill is None else nn.init.constant_(self.weight, fill)


class Norm(LoRALayer, Weights):
    """Layer norm or RMS norm, as the config says."""

    def __init__(self, config: Config) -> None:
        super().__init__(config.n_embd, fill=1 - config.norm_offset)
        self.eps, self.centre, self.offset = config.norm_eps, config.norm_class_name == "LayerNorm", config.norm_offset
        self.bias = nn.Parameter(torch.zeros(config.n_embd)) if self.centre else None

    def _apply_weights(self, x: Tensor) -> Tensor:
        return ops.norm(x, self.weight, self.bias, self.eps, self.centre, self.offset)
