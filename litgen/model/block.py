"""A transformer block. It and its layers do their maths only through `ops`, so that a step can be recorded."""

from torch import Tensor, nn

from litgen import ops
from litgen.model.config import Config
from litgen.model.forward_context import keep_logit_rows
from litgen.model.latent_attention import LatentAttention
from litgen.model.mixers import Attention, DeltaNet, Mixer, WideNormAttention
from litgen.model.mlp import build_mlp
from litgen.model.modules import Norm, add_norm, add_residual
from litgen.model.shared_kv import KVLendingAttention, KVReusingAttention
from litgen.model.tensor_parallel import ShardSpecs, TPGroup, with_prefix
from litgen.ops.backend import ProcessGroup
from litgen.ops.batch import ForwardBatch


def build_mixer(config: Config, block_index: int) -> Mixer:
    """Build the kind of mixer that the config gives this block."""
    if config.is_recurrent(block_index):
        return DeltaNet(config)
    if config.kv_lora_rank:
        return LatentAttention(config, config.kv_lora_rank)
    if config.reuses_kv(block_index):
        return KVReusingAttention(config, block_index)
    if config.lends_kv(block_index):
        return KVLendingAttention(config, block_index)
    if config.norm_qk_across_heads:
        return WideNormAttention(config, block_index)
    return Attention(config, block_index)


class Block(nn.Module):
    """One decoder layer. In most families it computes:

        x = x + attn(norm_1(x))
        x = x + mlp(norm_2(x))

    As in vLLM, each sum waits for the norm that follows it, so that one kernel can do both.
    """

    def __init__(self, config: Config, block_index: int) -> None:
        super().__init__()
        self.parallel_residual = config.parallel_residual
        self.norm_after = config.norm_after
        self.norm_1 = Norm(config)
        self.attn = build_mixer(config, block_index)
        self.post_attention_norm = Norm(config) if config.post_attention_norm else None
        self.norm_2 = None if config.shared_attention_norm else Norm(config)
        self.mlp = build_mlp(config, block_index)
        self.post_mlp_norm = Norm(config) if config.post_mlp_norm else None
        self.tp_group: ProcessGroup | None = None

    def forward(
        self,
        x: Tensor,
        batch: ForwardBatch,
        *,
        residual: Tensor | None = None,
        defer_add: bool = False,
        last: bool = False,
    ) -> Tensor | tuple[Tensor, Tensor | None]:
        """Run the block. `block(x, batch)` takes and returns `(B, T, n_embd)`, with the residual added.

        The keywords are for `GPT.forward_blocks`.

        Args:
            x: The hidden states.
            batch: Where the tokens stand in their sequences and in the cache.
            residual: What the block before has left to be added to `x`.
            defer_add: Return `(x, residual)`, and leave their sum to the next block.
            last: After attention, go on with only the rows that need logits.
        """
        if self.norm_after:
            x = self._post_norm(add_residual(x, residual), batch, last=last)
            residual = None
        elif self.parallel_residual or self.norm_2 is None:
            x, residual = self._parallel(x, residual, batch, last=last)
        else:
            x, residual = add_norm(self.norm_1, x, residual)
            x = self._attention(x, batch)
            if last:
                x, residual = keep_logit_rows(batch, x, residual)
            x, residual = add_norm(self.norm_2, x, residual)
            x = self._feed_forward(x)
        if defer_add:
            return x, residual
        return add_residual(x, residual)

    def _parallel(
        self, x: Tensor, residual: Tensor | None, batch: ForwardBatch, *, last: bool
    ) -> tuple[Tensor, Tensor]:
        """Return the two terms of `mlp(norm_2(x)) + (x + attn(norm_1(x)))`, as in GPT-NeoX. GPT-J has one norm."""
        normed, x = add_norm(self.norm_1, x, residual)
        attended = ops.add(x, self._attention(normed, batch))
        mlp_input = normed if self.norm_2 is None else x
        if last:
            mlp_input, attended = keep_logit_rows(batch, mlp_input, attended)
        if self.norm_2 is not None:
            mlp_input = self.norm_2(mlp_input)
        return self._feed_forward(mlp_input), attended

    def _post_norm(self, x: Tensor, batch: ForwardBatch, *, last: bool) -> Tensor:
        """Compute `x = norm_1(x + attn(x))` and then `norm_2(x + mlp(x))`, as in OPT-350m."""
        x, _ = add_norm(self.norm_1, self._attention(x, batch), x)
        if last:
            [x] = keep_logit_rows(batch, x)
        x, _ = add_norm(self.norm_2, self._feed_forward(x), x)
        return x

    def _attention(self, x: Tensor, batch: ForwardBatch) -> Tensor:
        return self._reduce_and_norm(self.attn(x, batch), self.post_attention_norm)

    def _feed_forward(self, x: Tensor) -> Tensor:
        return self._reduce_and_norm(self.mlp(x), self.post_mlp_norm)

    def _reduce_and_norm(self, x: Tensor, norm: nn.Module | None) -> Tensor:
        """Add up a sublayer's output over the tensor-parallel ranks, and norm it if the family does, as Gemma does."""
        if self.tp_group is not None:
            x = ops.all_reduce(x, self.tp_group)
        if norm is not None:
            x = norm(x)
        return x

    def shard(self, tp: TPGroup) -> ShardSpecs:
        """Turn this into one tensor-parallel rank's block, and return the part of each weight that it holds."""
        self.tp_group = tp.group
        return with_prefix("attn", self.attn.shard(tp)) | with_prefix("mlp", self.mlp.shard(tp))
