"""Attention whose keys and values come from an earlier block, as in Gemma 4's smaller models.

The lending block leaves its new keys and values in `batch.carried`, and every block that shares them writes them to its
cache as usual. Within a stage those caches are one, so the later writes change nothing. A block in another stage
thereby keeps a copy, and a model can be split anywhere.

Every tensor-parallel rank computes all the lent heads, since only a stage's first rank passes them on.
"""

from dataclasses import replace

import numpy as np
from torch import Tensor

from litgen import ops
from litgen.model import carried
from litgen.model.config import Config
from litgen.model.kv_cache import FullAttentionSpec
from litgen.model.mixers import Attention
from litgen.model.modules import Linear, ParameterHolder
from litgen.model.tensor_parallel import ShardSpecs, TPGroup, expand_indices
from litgen.ops.batch import ForwardBatch


class _SharedKVAttention(Attention):
    def __init__(self, config: Config, block_index: int) -> None:
        super().__init__(config, block_index)
        self.kv_name = f"keys and values for {config.block_kinds[block_index]} attention"
        self.num_shared_heads = self.heads.num_kv_heads
        self.first_kv_head = 0  # of this rank
        self.kv_width = 2 * self.num_shared_heads * self.head_size

    def _with_own_heads(self, queries: Tensor, kv: Tensor) -> Tensor:
        """Join queries with this rank's heads of the shared keys and values."""
        start = self.first_kv_head * self.head_size
        own = slice(start, start + self.heads.num_kv_heads * self.head_size)
        keys, values = kv.chunk(2, -1)
        return ops.concat([queries, keys[..., own], values[..., own]])

    @property
    def kv_cache_spec(self) -> FullAttentionSpec:
        return replace(super().kv_cache_spec, is_shared=True)

    def _shard_inputs(self, tp: TPGroup, query_rows: np.ndarray, kv_heads: range) -> ShardSpecs:
        self.first_kv_head = kv_heads.start
        num_query_rows = self.proj.in_features
        kv_rows = expand_indices(range(1), self.kv_width, start=num_query_rows)
        return tp.colwise("q", query_rows) | tp.colwise("qkv", np.concatenate([query_rows, kv_rows]))


class KVLendingAttention(_SharedKVAttention):
    """Makes the keys and values that later blocks of its kind attend to as well."""

    def __init__(self, config: Config, block_index: int) -> None:
        super().__init__(config, block_index)
        self.carried_out = (self.kv_name,)

    def _project(self, x: Tensor, batch: ForwardBatch) -> Tensor:
        qkv = self._norm_heads(self.qkv(x), self.num_shared_heads)
        batch.carried[self.kv_name] = qkv[..., -self.kv_width :]
        return self._with_own_heads(qkv[..., : -self.kv_width], batch.carried[self.kv_name])


class KVReusingAttention(_SharedKVAttention):
    """Makes only queries."""

    def __init__(self, config: Config, block_index: int) -> None:
        super().__init__(config, block_index)
        self.carried_in = {self.kv_name: self.kv_width}

    def _build_inputs(self, config: Config, block_index: int) -> None:
        self.q = Linear(config.n_embd, config.n_head * self.head_size, bias=config.bias or config.attn_bias)
        if config.norm_qk:
            self.norm_q = ParameterHolder(self.head_size, fill=1 - config.norm_offset)

    def _project(self, x: Tensor, batch: ForwardBatch) -> Tensor:
        queries = self.q(x)
        if self.norm_q is not None:
            weight = self.norm_q.weight
            queries = ops.qk_norm(queries, weight, weight, self.heads.num_heads, 0, self.eps, self.offset)
        return self._with_own_heads(queries, carried.take(batch, self.kv_name, like=queries))
