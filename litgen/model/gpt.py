"""The one decoder that every family is."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from litgen import ops
from litgen.errors import LitgenError
from litgen.model.config import Config
from litgen.model.layers import Block, Embedding, Linear, Norm
from litgen.model.rotary import rotary_tables
from litgen.model.rows import Rows
from litgen.ops.batch import Batch
from litgen.ops.memory import memory_errors
from litgen.ops.transfer import transfer

# By model, the engine that is using its page pools. Kept outside the models, so that a copy of one is free.
_BORROWERS: "weakref.WeakKeyDictionary[GPT, weakref.ref[Any]]" = weakref.WeakKeyDictionary()


class GPT(nn.Module):
    cos: Tensor  # (max_seq_length, rotary pairs)
    sin: Tensor
    transformer: Any  # its parts are attributes, which a type checker cannot see

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        self.lm_head = Linear(config.n_embd, config.padded_vocab_size, bias=config.lm_head_bias)
        self.transformer = nn.ModuleDict({"wte": Embedding(config.padded_vocab_size, config.n_embd)})
        if config.learned_positions:
            self.transformer.wpe = Embedding(config.block_size, config.n_embd)
        self.transformer.h = nn.ModuleList(Block(config, index) for index in range(config.n_layer))
        self.transformer.ln_f = Norm(config)
        if config.tie_embeddings:
            self.tie_head()
        self._rows: Rows | None = None
        self.max_seq_length = config.block_size

    @classmethod
    def from_name(cls, name: str, **overrides: Any) -> "GPT":
        return cls(Config.from_name(name, **overrides))

    @property
    def blocks(self) -> list[Block]:
        return list(self.transformer.h)

    @property
    def root(self) -> torch.device:
        """The device of everything outside the blocks."""
        return self.transformer.wte.weight.device

    @property
    def max_seq_length(self) -> int:
        """The longest sequence the model takes. Setting it empties the cache."""
        return len(self.cos)

    @max_seq_length.setter
    def max_seq_length(self, length: int) -> None:
        check_length(length, self.config)
        self.clear_kv_cache()
        self._build_rotary_tables(length)

    def forward(
        self,
        token_ids: Tensor,
        input_pos: Tensor | None = None,
        *,
        attention_mask: Tensor | None = None,
        batch: Batch | None = None,
    ) -> Tensor:
        """Logits `(B, T, vocab)` for token ids `(B, T)`.

        With `input_pos`, `(T,)` or `(B, T)`, it continues from the cache; without, the cache is untouched.
        `attention_mask` is 0 at padding, and covers the new tokens or all so far. `batch` is for the engine.
        """
        token_ids = self._checked(token_ids)
        rows = None
        with memory_errors("Pass fewer tokens at a time, or lower max_seq_length."):
            if batch is None:
                batch, rows = self._lay_out(token_ids, input_pos, attention_mask)
            x = self.embed(token_ids, batch.indices.positions.view(token_ids.shape))
            for block in self.transformer.h:
                x = block(x, batch)
            if input_pos is not None:
                self._rows = rows
            return self.head(x)

    def embed(self, token_ids: Tensor, positions: Tensor) -> Tensor:
        x = self.transformer.wte(token_ids)
        return ops.add(x, self.transformer.wpe(positions)) if self.config.learned_positions else x

    def head(self, x: Tensor) -> Tensor:
        return self.lm_head(self.transformer.ln_f(x))

    @property
    def is_tied(self) -> bool:
        return self.lm_head.weight is self.transformer.wte.weight

    def tie_head(self) -> None:
        if type(self.lm_head.weight) is not type(self.transformer.wte.weight):  # a parameter and a packed matrix
            del self.lm_head.weight
        self.lm_head.weight = self.transformer.wte.weight

    def set_kv_cache(self, batch_size: int) -> None:
        """Build an empty cache beside each block. A call with `input_pos` does this by itself where it has to."""
        self.clear_kv_cache()
        rows = Rows(batch_size, self.max_seq_length)
        self._build_pools(rows.pages)
        self._rows = rows

    def clear_kv_cache(self) -> None:
        self.check_not_lent()
        self._rows = None
        for block in self.blocks:
            block.attn.kv_cache = None

    def lend_kv_cache(self, borrower: object, pages: int) -> None:
        """Hand fresh pools to an engine, until `take_back_kv_cache` or until the engine is garbage."""
        self.clear_kv_cache()
        self._build_pools(pages)
        _BORROWERS[self] = weakref.ref(borrower)

    def take_back_kv_cache(self) -> None:
        _BORROWERS.pop(self, None)
        self.clear_kv_cache()

    def check_not_lent(self) -> None:
        if self in _BORROWERS and _BORROWERS[self]() is not None:
            raise LitgenError("An open LLM is using this model's cache. Call its close() first.")

    def _build_pools(self, pages: int) -> None:
        for block in self.blocks:
            block.attn.kv_cache = block.attn.build_kv_cache(pages)

    def _build_rotary_tables(self, length: int) -> None:
        config = self.config
        with torch.inference_mode(False):
            if self.root.type == "meta":
                tables = [torch.empty(length, config.rotary_size // 2, device="meta")] * 2
            else:
                tables = list(rotary_tables(length, config.rotary_size, config.rope_base, config.rope_scaling))
            for name, table in zip(("cos", "sin"), tables, strict=True):
                self.register_buffer(name, table.to(self.root), persistent=False)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "GPT":
        # `half()` must not round the rotary tables or the CPU's caches, and `to_empty()` must not leave them unset.
        self.clear_kv_cache()
        tied = self.is_tied
        super()._apply(fn, recurse)
        if tied:
            self.tie_head()
        self._build_rotary_tables(self.max_seq_length)
        return self

    def _checked(self, token_ids: Tensor) -> Tensor:
        if not isinstance(token_ids, Tensor) or token_ids.dim() != 2 or not token_ids.numel():
            found = tuple(token_ids.shape) if isinstance(token_ids, Tensor) else type(token_ids).__name__
            raise LitgenError(f"Token ids must be a tensor of shape (batch, tokens) that is not empty, not {found}.")
        if token_ids.is_floating_point() or token_ids.dtype == torch.bool:
            raise LitgenError(f"Token ids must be integers, not {token_ids.dtype}.")
        if self.root.type == "meta":
            raise LitgenError("The model is on the meta device. Give it weights with sequential(..., checkpoint=...).")
        if token_ids.shape[1] > self.max_seq_length:
            raise LitgenError(
                f"The input has {token_ids.shape[1]} tokens, but max_seq_length is {self.max_seq_length}."
            )
        token_ids, vocabulary = token_ids.long(), len(self.transformer.wte.weight)
        for extreme in map(int, token_ids.aminmax()):
            if not 0 <= extreme < vocabulary:
                raise LitgenError(f"Token id {extreme} is outside the model's vocabulary of {vocabulary}.")
        return transfer(token_ids, self.root)

    def _lay_out(self, token_ids: Tensor, input_pos: Tensor | None, mask: Tensor | None) -> tuple[Batch, Rows]:
        count, length = token_ids.shape
        if self.cos.device != self.root:  # the weights were assigned, as `load_state_dict(assign=True)` does
            self._build_rotary_tables(self.max_seq_length)
        rows = Rows(count, length) if input_pos is None else self._cache_for(count)
        layout, after = rows.place((count, length), input_pos, mask)
        return ops.with_rotary(Batch.on(self.root, layout, cached=input_pos is not None), self.cos, self.sin), after

    def _cache_for(self, count: int) -> Rows:
        self.check_not_lent()
        rows, old = self._rows, [block.attn.kv_cache for block in self.blocks]
        if rows is None or any(cache is None or len(cache.k) != rows.pages for cache in old):
            self.set_kv_cache(count)
        elif len(rows.slots) < count:
            self.set_kv_cache(count)
            self._rows = rows.grown(count)
            if rows.slots.any():
                for block, cache in zip(self.blocks, old, strict=True):
                    assert cache is not None and block.attn.kv_cache is not None
                    block.attn.kv_cache.k[: rows.pages], block.attn.kv_cache.v[: rows.pages] = cache.k, cache.v
        assert self._rows is not None
        return self._rows


def check_length(length: int, config: Config) -> None:
    if not isinstance(length, int) or not 1 <= length <= config.block_size:
        raise LitgenError(f"max_seq_length is {length!r}, but this model takes from 1 to {config.block_size} tokens.")
