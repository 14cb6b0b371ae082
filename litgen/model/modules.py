"""The modules that hold weights and caches."""

import torch
from torch import Tensor, nn

from litgen import ops
from litgen.model.config import Config


class Linear(nn.Linear):
    def reset_parameters(self) -> None:
        if not self.weight.is_meta:  # drawing on the meta device imports a second's worth of PyTorch
            super().reset_parameters()

    def forward(self, x: Tensor) -> Tensor:
        return ops.linear(x, self.weight, self.bias)


class Embedding(nn.Embedding):
    def reset_parameters(self) -> None:
        if not self.weight.is_meta:
            nn.init.normal_(self.weight, std=0.02)

    def forward(self, ids: Tensor) -> Tensor:
        return ops.lookup(self.weight, ids)


class Weights(nn.Module):
    """A weight that its owner hands to an operation."""

    def __init__(self, *shape: int, fill: float | None = None) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(shape))
        if not self.weight.is_meta:
            nn.init.normal_(self.weight, std=0.02) if fill is None else nn.init.constant_(self.weight, fill)


class Norm(Weights):
    """Layer norm or RMS norm, as the config says."""

    def __init__(self, config: Config) -> None:
        super().__init__(config.n_embd, fill=1 - config.norm_offset)
        self.eps, self.centre, self.offset = config.norm_eps, config.norm_class_name == "LayerNorm", config.norm_offset
        self.bias = nn.Parameter(torch.zeros(config.n_embd)) if self.centre else None

    def forward(self, x: Tensor) -> Tensor:
        return ops.norm(x, self.weight, self.bias, self.eps, self.centre, self.offset)


class KVCache(nn.Module):
    """One block's pool: pages of keys and values, or slots of a convolution's inputs and a recurrent state."""

    k: Tensor
    v: Tensor

    def __init__(self, keys: Tensor, values: Tensor) -> None:
        super().__init__()
        self.register_buffer("k", keys, persistent=False)
        self.register_buffer("v", values, persistent=False)
