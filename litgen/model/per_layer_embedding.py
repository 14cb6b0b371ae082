"""Gemma 4's per-layer embeddings: a small further input for each block, made from the token itself."""

import math
from typing import ClassVar

from torch import Tensor, nn

from litgen import ops
from litgen.model import carried
from litgen.model.config import Config
from litgen.model.modules import Embedding, Linear, Norm, ParameterHolder
from litgen.model.weights import Role
from litgen.ops.batch import ForwardBatch


def _name(block_index: int) -> str:
    return f"per-layer embedding {block_index}"


class PerLayerEmbedding(nn.Module):
    """Makes every block's input from a table of its own and a projection of the token's embedding."""

    weight_roles: ClassVar = {"wte": Role.LOOKUP_TABLE}

    def __init__(self, config: Config, size: int) -> None:
        super().__init__()
        self.size = size
        self.eps = config.norm_eps
        self.offset = config.norm_offset
        self.wte = Embedding(config.per_layer_vocab_size or config.padded_vocab_size, config.n_layer * size)
        self.proj = Linear(config.n_embd, config.n_layer * size, bias=False)
        self.norm = ParameterHolder(size, fill=1 - config.norm_offset)

    def forward(self, token_ids: Tensor, x: Tensor, batch: ForwardBatch) -> None:
        """Leave the blocks' inputs in the batch."""
        looked_up = ops.scale(self.wte(token_ids), math.sqrt(self.size))
        projected = ops.scale(self.proj(x), x.shape[-1] ** -0.5)
        num_blocks = projected.shape[-1] // self.size  # to `qk_norm`, each block's part is a query head
        projected = ops.qk_norm(projected, self.norm.weight, self.norm.weight, num_blocks, 0, self.eps, self.offset)
        inputs = ops.scale(ops.add(projected, looked_up), math.sqrt(0.5))
        for index, own in enumerate(inputs.split(self.size, -1)):
            batch.carried[_name(index)] = own


class PerLayerInput(nn.Module):
    """Computes `norm(proj(activation(gate(x)) * embedding))` for one block."""

    def __init__(self, config: Config, size: int, block_index: int) -> None:
        super().__init__()
        self.activation = config.activation
        self.carried_in = {_name(block_index): size}
        self.gate = Linear(config.n_embd, size, bias=False)
        self.proj = Linear(size, config.n_embd, bias=False)
        self.norm = Norm(config)

    def embedding(self, batch: ForwardBatch, like: Tensor) -> Tensor:
        """Return this block's part of the per-layer embedding."""
        [name] = self.carried_in
        return ops.concat([carried.take(batch, name, like)])

    def forward(self, x: Tensor, embedding: Tensor) -> Tensor:
        return self.norm(self.proj(ops.activate(self.gate(x), self.activation, embedding)))
