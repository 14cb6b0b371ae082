"""The one decoder that every family is."""

import operator
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from litgen import ops
from litgen.errors import LitgenError
from litgen.model.config import Config
from litgen.model.decoder import Decoder
from litgen.model.kv_cache import KVCacheSpec
from litgen.model.layers import Block, MoE
from litgen.model.mixers import Mixer
from litgen.model.modules import Embedding, Linear, Norm, through
from litgen.model.replay_cache import RecordedCalls
from litgen.model.rotary import rotary_tables
from litgen.model.static_cache import Rows
from litgen.model.weights import Role
from litgen.ops.batch import AttentionMetadata, ForwardBatch
from litgen.ops.memory import memory_errors
from litgen.ops.transfer import transfer

_TABLES = ("cos", "sin", "local_cos", "local_sin")


def _mixers_in(block: nn.Module) -> list[Mixer]:
    """A user may have wrapped a block, or its attention, in a module of their own."""
    if type(block) is Block and isinstance(mixer := block.attn, Mixer):
        return [mixer]
    return [module for module in block.modules() if isinstance(module, Mixer)]


class GPT(Decoder, nn.Module):
    weight_roles: ClassVar = {
        "transformer.wte": Role.EMBEDDING,
        "transformer.wpe": Role.POSITION_EMBEDDING,
        "lm_head": Role.HEAD,
    }

    cos: Tensor  # (max_seq_length, rotary pairs)
    sin: Tensor
    transformer: Any  # its parts are attributes, which a type checker cannot see

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        self.lm_head = Linear(config.embedding_size, config.padded_vocab_size, bias=config.lm_head_bias)
        self.transformer = nn.ModuleDict({"wte": Embedding(config.padded_vocab_size, config.embedding_size)})
        if config.embedding_size != config.n_embd:
            self.transformer.project_in = Linear(config.embedding_size, config.n_embd, bias=False)
            self.transformer.project_out = Linear(config.n_embd, config.embedding_size, bias=False)
        if config.learned_positions:
            self.transformer.wpe = Embedding(config.block_size, config.n_embd)
        if config.embedding_norm:
            self.transformer.ln_e = Norm(config)
        self.transformer.h = nn.ModuleList(Block(config, index) for index in range(config.n_layer))
        if config.final_norm:
            self.transformer.ln_f = Norm(config)
        if config.tie_embeddings:
            self.tie_head()
        self._rows: Rows | None = None
        self.max_seq_length = config.block_size

    @classmethod
    def from_name(cls, name: str, **overrides: Any) -> "GPT":
        return cls(Config.from_name(name, **overrides))

    @property
    def module(self) -> nn.Module:
        return self

    @property
    def blocks(self) -> list[Block]:
        return list(self.transformer.h)

    @property
    def root(self) -> torch.device:
        return self.transformer.wte.weight.device

    @property
    def rotary_tables(self) -> list[Tensor]:
        """Cosines and sines, then those of sliding blocks if they have their own."""
        return [getattr(self, name) for name in _TABLES if hasattr(self, name)]

    def forward(
        self,
        token_ids: Tensor,
        input_pos: Tensor | None = None,
        *,
        attention_mask: Tensor | None = None,
        batch: ForwardBatch | None = None,
    ) -> Tensor:
        """Logits `(B, T, vocab)` for token ids `(B, T)`.

        With `input_pos`, `(T,)` or `(B, T)`, it continues from the cache; without, the cache is untouched.
        `attention_mask` is 0 at padding, and covers the new tokens or all so far. `batch` is for the engine.
        """
        token_ids = self._checked(token_ids)
        with memory_errors("Pass fewer tokens at a time, or lower max_seq_length."):
            if batch is not None:
                if not self._has_its_pools():
                    raise LitgenError("A block was replaced, moved or cast in the middle of an answer.")
                return self._logits(token_ids, batch)
            layout, rows = self._lay_out(token_ids, input_pos, attention_mask)
            if input_pos is None:
                return self._step(token_ids, ForwardBatch.on(self.root, layout, use_cache=False))
            if (logits := self._recorded.run(self, self._step, token_ids, layout)) is None:
                logits = self._step(token_ids, ForwardBatch.on(self.root, layout))
            self._rows = rows
            return logits

    def _step(self, token_ids: Tensor, batch: ForwardBatch) -> Tensor:
        return self._logits(token_ids, ops.with_rotary(batch, self.rotary_tables))

    def _logits(self, token_ids: Tensor, batch: ForwardBatch) -> Tensor:
        x = self.embed(token_ids, batch)
        for block in self.transformer.h:
            x = block(x, batch)
        return self.head(x, batch)

    def embed(self, token_ids: Tensor, batch: ForwardBatch) -> Tensor:
        x = self._through("project_in", self._through("wte", token_ids, batch), batch)
        if self.config.scale_embeddings:
            x = ops.scale(x, self.config.n_embd**0.5)
        if self.config.learned_positions:
            x = ops.add(x, self._through("wpe", batch.device_metadata.positions.view(token_ids.shape), batch))
        return self._through("ln_e", x, batch)

    def forward_blocks(self, x: Tensor, batch: ForwardBatch, blocks: range) -> Tensor:
        """Run some blocks on flat tokens, past their hooks. The model's last returns only the rows that need logits."""
        for index in blocks:
            x = self.transformer.h[index].forward(x, batch, last=index == len(self.transformer.h) - 1)
        return x

    def kv_cache_specs(self) -> list[KVCacheSpec]:
        return [mixer.kv_cache_spec for mixer in self._mixers()]

    def require_native(self, feature: str) -> "GPT":
        return self

    def head(self, x: Tensor, batch: ForwardBatch) -> Tensor:
        x = self._through("project_out", self._through("ln_f", x, batch), batch)
        return through(self.lm_head, x, batch.lora_ids())

    def _through(self, name: str, x: Tensor, batch: ForwardBatch) -> Tensor:
        return through(getattr(self.transformer, name, None), x, batch.lora_ids())

    @property
    def is_tied(self) -> bool:
        return self.lm_head.weight is self.transformer.wte.weight

    def update_config(self) -> None:
        """Follow blocks that were added or removed, and a head that was untied."""
        kinds, dense = [], []
        for index, block in enumerate(self.blocks):
            if len(mixers := _mixers_in(block)) != 1:
                raise LitgenError(
                    f"transformer.h.{index} holds {len(mixers)} attention layers, and a block must hold one. "
                    "To leave a block out, delete it."
                )
            kinds.append(mixers[0].kind)
            if self.config.n_expert and not any(isinstance(module, MoE) for module in block.modules()):
                dense.append(index)
        self.config = replace(
            self.config, n_layer=len(kinds), block_kinds=kinds, dense_blocks=dense, tie_embeddings=self.is_tied
        )

    def tie_head(self) -> None:
        if type(self.lm_head.weight) is not type(self.transformer.wte.weight):  # a parameter and a packed matrix
            del self.lm_head.weight
        self.lm_head.weight = self.transformer.wte.weight

    def set_kv_cache(self, batch_size: int) -> None:
        """Build an empty cache beside each block. A call with `input_pos` does this by itself where it has to."""
        self.clear_kv_cache()
        rows = Rows(self.config, batch_size, self.max_seq_length)
        self._build_pools(rows.pools)
        self._rows = rows

    def clear_kv_cache(self) -> None:
        self.check_cache_is_free()
        self._rows, self._recorded = None, RecordedCalls()
        self._built: list[Tensor] = []
        for mixer in self._mixers():
            mixer.kv_cache = None

    def _mixers(self) -> list[Mixer]:
        return [mixer for block in self.transformer.h for mixer in _mixers_in(block)]

    def _pools(self) -> list[Tensor]:
        caches = [mixer.kv_cache for mixer in self._mixers()]
        return [] if None in caches else [pool for cache in caches if cache for pool in (cache.k, cache.v)]

    def _has_its_pools(self) -> bool:
        """Kernels trust a pool's size and type, which a block that was swapped in, moved or cast may not have."""
        pools = self._pools()
        return len(pools) == len(self._built) > 0 and all(map(operator.is_, pools, self._built))

    def _build_pools(self, pools: Mapping[str, int]) -> None:
        if len(set(mixers := self._mixers())) < len(mixers):
            raise LitgenError("A block occurs twice, and would share its cache. Use copy.deepcopy for the second.")
        for mixer in mixers:
            mixer.kv_cache = mixer.build_kv_cache(pools[mixer.kind])
        self._built = self._pools()

    def rebuild_kv_cache(self, pools: Mapping[str, int]) -> None:
        if not self._has_its_pools():
            self._build_pools(pools)

    def _build_rotary_tables(self) -> None:
        config, length = self.config, self.max_seq_length
        kinds = [(config.rope_base, config.rope_scaling)]
        kinds += [(config.rope_local_base_freq, None)] if config.rope_local_base_freq else []
        # A process that holds only some blocks has no root.
        device = next((weight.device for weight in self.transformer.parameters() if not weight.is_meta), self.root)
        with torch.inference_mode(False):
            if device.type == "meta":
                tables = [torch.empty(length, config.rotary_size // 2, device="meta")] * 2 * len(kinds)
            else:
                tables = [table for kind in kinds for table in rotary_tables(length, config.rotary_size, *kind)]
            for name, table in zip(_TABLES, tables, strict=False):
                self.register_buffer(name, table.to(device), persistent=False)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "GPT":
        # `half()` must not round the rotary tables or the CPU's caches, and `to_empty()` must not leave them unset.
        self.clear_kv_cache()
        tied = self.is_tied
        super()._apply(fn, recurse)
        if tied:
            self.tie_head()
        self._build_rotary_tables()
        return self

    def _checked(self, token_ids: Tensor) -> Tensor:
        if not isinstance(token_ids, Tensor) or token_ids.dim() != 2 or not token_ids.numel():
            found = tuple(token_ids.shape) if isinstance(token_ids, Tensor) else type(token_ids).__name__
            raise LitgenError(f"Token ids must be a tensor of shape (batch, tokens) that is not empty, not {found}.")
        if token_ids.is_floating_point() or token_ids.dtype == torch.bool:
            raise LitgenError(f"Token ids must be integers, not {token_ids.dtype}.")
        if self.root.type == "meta":
            raise LitgenError("The model is on the meta device. Give it weights with sequential(..., checkpoint=...).")
        last = self.transformer.h[-1]
        if next(last.parameters(), token_ids).is_meta or getattr(last, "ranks", None) is not None:
            raise LitgenError(
                "Part of this model is in other processes or on meta, so it cannot be called as a module."
            )
        if token_ids.shape[1] > self.max_seq_length:
            raise LitgenError(
                f"The input has {token_ids.shape[1]} tokens, but max_seq_length is {self.max_seq_length}."
            )
        token_ids, vocabulary = token_ids.long(), len(self.transformer.wte.weight)
        for extreme in map(int, token_ids.aminmax()):
            if not 0 <= extreme < vocabulary:
                raise LitgenError(f"Token id {extreme} is outside the model's vocabulary of {vocabulary}.")
        return transfer(token_ids, self.root)

    def _lay_out(
        self, token_ids: Tensor, input_pos: Tensor | None, mask: Tensor | None
    ) -> tuple[AttentionMetadata, Rows]:
        count, length = token_ids.shape
        if self.cos.device != self.root:  # the weights were assigned, as `load_state_dict(assign=True)` does
            self._build_rotary_tables()
        rows = Rows(self.config, count, length) if input_pos is None else self._cache_for(count)
        return rows.place((count, length), input_pos, mask)

    def _cache_for(self, count: int) -> Rows:
        self.check_cache_is_free()
        rows, old = self._rows, self._built
        if rows is None or not self._has_its_pools():
            self.set_kv_cache(count)
        elif len(rows.slots) < count:
            self.set_kv_cache(count)
            self._rows = rows.grown(count)
            if rows.slots.any():
                for new, held in zip(self._built, old, strict=True):
                    new[: len(held)] = held
        assert self._rows is not None
        return self._rows
