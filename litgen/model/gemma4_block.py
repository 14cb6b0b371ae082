"""Gemma 4's block, which adds experts beside the MLP, a per-layer input and a scale to the usual one."""

from torch import Tensor

from litgen import ops
from litgen.model.block import Block
from litgen.model.config import Config
from litgen.model.forward_context import keep_logit_rows
from litgen.model.mlp import MoE
from litgen.model.modules import Norm, ParameterHolder, add_norm
from litgen.model.per_layer_embedding import PerLayerInput
from litgen.model.tensor_parallel import ShardSpecs, TPGroup, with_prefix
from litgen.ops.batch import ForwardBatch


class Gemma4Block(Block):
    """Leaving out the norms and whatever a model lacks, it computes:

    x = x + attn(x)
    x = x + mlp(x) + moe(x)
    x = (x + per_layer(x, embedding)) * output_scale
    """

    def __init__(self, config: Config, block_index: int) -> None:
        super().__init__(config, block_index)
        self.moe: MoE | None = None
        if config.parallel_experts and block_index not in config.dense_blocks:
            self.post_dense_norm = Norm(config)
            self.router_norm = Norm(config)
            self.moe_norm = Norm(config)
            self.moe = MoE(config)
            self.post_moe_norm = Norm(config)
        self.per_layer: PerLayerInput | None = None
        if config.per_layer_embedding_size:
            self.per_layer = PerLayerInput(config, config.per_layer_embedding_size, block_index)
        self.output_scale = ParameterHolder(1, fill=1)

    def forward(
        self,
        x: Tensor,
        batch: ForwardBatch,
        *,
        residual: Tensor | None = None,
        defer_add: bool = False,
        last: bool = False,
    ) -> Tensor | tuple[Tensor, Tensor | None]:
        """Run the block, with the arguments of `Block.forward`. The scale comes last, so no sum is left over."""
        x, residual = add_norm(self.norm_1, x, residual)
        x = self._attention(x, batch)
        embedding = [] if self.per_layer is None else [self.per_layer.embedding(batch, like=x)]
        if last:
            x, residual, *embedding = keep_logit_rows(batch, x, residual, *embedding)
        x, residual = add_norm(self.norm_2, x, residual)
        if self.moe is None:
            x = ops.add(residual, self._feed_forward(x))
        else:
            x = ops.add(residual, self._mlp_and_experts(self.moe, x, residual))
        if self.per_layer is not None:
            x = ops.add(x, self.per_layer(x, *embedding))
        x = ops.scale(x, self.output_scale.weight)
        if defer_add:
            return x, None
        return x

    def _mlp_and_experts(self, moe: MoE, normed: Tensor, x: Tensor) -> Tensor:
        dense = self._reduce_and_norm(self.mlp(normed), self.post_dense_norm)
        router_input = ops.scale(self.router_norm(x), x.shape[-1] ** -0.5)
        routed = self._reduce_and_norm(moe(self.moe_norm(x), router_input), self.post_moe_norm)
        total, _ = add_norm(self.post_mlp_norm, dense, routed)
        return total

    def shard(self, tp: TPGroup) -> ShardSpecs:
        specs = super().shard(tp)
        if self.moe is not None:
            specs |= with_prefix("moe", self.moe.shard(tp))
        return specs
