"""DeepSeek's multi-head latent attention, whose cache holds one small vector for each token."""

import math
from typing import ClassVar

from torch import Tensor

from litgen import ops
from litgen.model.config import Config
from litgen.model.kv_cache import KVCacheSpec, LatentAttentionSpec
from litgen.model.mixers import Mixer
from litgen.model.modules import Linear, Norm, absorbed
from litgen.model.tensor_parallel import ShardSpecs, TPGroup, expand_indices
from litgen.model.weights import Role
from litgen.ops.batch import ForwardBatch, LatentSpec

_NORM_EPS = 1e-6  # of the two inner norms. As in transformers, it is not the config's.


class LatentAttention(Mixer):
    """Each head's key and value are `kv_up` of the token's latent. One rotary key completes the keys of all heads."""

    weight_roles: ClassVar = {"kv_up": Role.LATENT_UP, "proj": Role.ATTENTION_OUTPUT}

    def __init__(self, config: Config, latent_size: int) -> None:
        super().__init__()
        scale = 1 / math.sqrt(config.attention_scores_scalar or config.head_size)
        self.heads = LatentSpec(config.n_head, scale, config.rope_interleave)
        self.latent_size = latent_size
        self.rotary_size = config.qk_rope_head_dim
        self.head_size = config.head_size
        self.value_size = config.v_head_dim or config.head_size
        self.up_size = self.head_size - self.rotary_size + self.value_size  # a head's rows of `kv_up`
        bias = config.bias or config.attn_bias
        self.q: Linear | None = None
        if config.q_lora_rank:
            self.q_down = Linear(config.n_embd, config.q_lora_rank, bias=bias)
            self.norm_q = Norm(config, config.q_lora_rank, _NORM_EPS)
            self.q_up = Linear(config.q_lora_rank, config.n_head * self.head_size, bias=False)
        else:
            self.q = Linear(config.n_embd, config.n_head * self.head_size, bias=False)
        self.k_rope = Linear(config.n_embd, self.rotary_size, bias=bias)
        self.kv_down = Linear(config.n_embd, latent_size, bias=bias)
        self.norm_kv = Norm(config, latent_size, _NORM_EPS)
        self.kv_up = Linear(latent_size, config.n_head * self.up_size, bias=False)
        self.proj = Linear(config.n_head * self.value_size, config.n_embd, bias=config.proj_bias)

    def forward(self, x: Tensor, batch: ForwardBatch) -> Tensor:
        queries = self.q_up(self.norm_q(self.q_down(x))) if self.q is None else self.q(x)
        latent = self.norm_kv(self.kv_down(x))
        inputs = (queries, self.k_rope(x), latent)
        out = ops.latent_attention(inputs, absorbed(self.kv_up, latent), batch, self._cache_buffers(batch), self.heads)
        return self.proj(out)

    @property
    def kv_cache_spec(self) -> KVCacheSpec:
        return LatentAttentionSpec(1, self.latent_size, self.rotary_size)

    def shard(self, tp: TPGroup) -> ShardSpecs:
        """Keep one rank's heads. Every rank computes and caches the whole latent."""
        heads, _ = tp.heads(self.heads.num_heads, self.heads.num_heads)
        self.heads = self.heads._replace(num_heads=len(heads))
        specs = tp.colwise("q_up" if self.q is None else "q", expand_indices(heads, self.head_size))
        specs |= tp.colwise("kv_up", expand_indices(heads, self.up_size))
        return specs | tp.rowwise("proj", expand_indices(heads, self.value_size))
