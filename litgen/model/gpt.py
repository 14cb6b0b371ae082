"""`GPT`, the one decoder that every native family is."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from litgen import ops
from litgen.errors import LitgenError
from litgen.model.block import Block
from litgen.model.config import Config
from litgen.model.decoder import Decoder
from litgen.model.forward_context import set_forward_context
from litgen.model.gemma4_block import Gemma4Block
from litgen.model.inputs import check_token_range, check_token_tensor
from litgen.model.kv_cache import KVCacheSpec
from litgen.model.kv_pools import KVPools, find_mixers
from litgen.model.mlp import MoE
from litgen.model.modules import Embedding, Linear, Norm, add_residual
from litgen.model.per_layer_embedding import PerLayerEmbedding
from litgen.model.replay_cache import ReplayCache
from litgen.model.rotary import TABLE_NAMES, model_rotary_tables
from litgen.model.shared_kv import KVReusingAttention
from litgen.model.static_cache import StaticCacheState
from litgen.model.weights import Role
from litgen.ops.batch import ForwardBatch
from litgen.ops.memory import memory_errors
from litgen.ops.transfer import transfer


class GPT(Decoder, nn.Module):
    """A decoder-only language model, as an ordinary `nn.Module` with LitGPT's parameter names.

    `GPT(config)` has random weights. To get a checkpoint's, build it on the meta device and pass it to `sequential`,
    which also splits it over devices. To generate text, pass it to `LLM.from_model`.

    Example:
        >>> import torch
        >>> from litgen import GPT
        >>> model = GPT.from_name("pythia-14m", n_layer=2)
        >>> prompt = torch.tensor([[5, 6, 7]])
        >>> with torch.no_grad():
        ...     logits = model(prompt, torch.arange(3))  # fills the cache
        ...     logits = model(logits[:, -1:].argmax(-1), torch.tensor([3]))  # continues from it
        >>> logits.shape
        torch.Size([1, 1, 50304])

    Attributes:
        config: The model's shape.
        transformer: Holds the embedding `wte`, the blocks `h` and the final norm `ln_f`. Some families also have
            `wpe`, `ln_e`, `per_layer`, `project_in` or `project_out`.
        lm_head: Turns hidden states into logits.
    """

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
        if config.per_layer_embedding_size:
            self.transformer.per_layer = PerLayerEmbedding(config, config.per_layer_embedding_size)
        block_class = Gemma4Block if config.scale_block_output else Block
        self.transformer.h = nn.ModuleList(block_class(config, index) for index in range(config.n_layer))
        if config.final_norm:
            self.transformer.ln_f = Norm(config)
        if config.tie_embeddings:
            self.tie_head()
        self._pools = KVPools()
        self._static_cache: StaticCacheState | None = None
        self._replay_cache = ReplayCache()
        self._num_backward_passes = 0
        self.max_seq_length = config.block_size

    @classmethod
    def from_name(cls, name: str, **overrides: object) -> "GPT":
        """Build a preset with random weights and no download. The arguments are those of `Config.from_name`."""
        return cls(Config.from_name(name, **overrides))

    # The forward pass. The engine calls `embed`, `forward_blocks` and `head` itself, so all maths belongs in those.

    def forward(
        self,
        token_ids: Tensor,
        input_pos: Tensor | None = None,
        *,
        attention_mask: Tensor | None = None,
        batch: ForwardBatch | None = None,
    ) -> Tensor:
        """Compute the logits of each token's successor.

        Args:
            token_ids: `(B, T)` integers, on any device.
            input_pos: The tokens' positions, `(T,)` or `(B, T)`. With it, the call continues from the cache and adds
                to it. Without, the cache is untouched.
            attention_mask: 1 for a token and 0 for padding. It covers the new tokens, or all so far.
            batch: For the engine, which lays out the cache itself.

        Returns:
            `(B, T, padded_vocab_size)` logits on the root device.
        """
        token_ids = self._prepare_token_ids(token_ids)
        with memory_errors("Pass fewer tokens at a time, or lower max_seq_length."):
            if batch is not None:
                if not self._pools_are_intact():
                    raise LitgenError("A block was replaced, moved or cast in the middle of an answer.")
                return self._call_modules(token_ids, batch)
            if self.cos.device != self.root:  # the weights were assigned, as `load_state_dict(assign=True)` does
                self._build_rotary_tables()
            if input_pos is None:
                logits = self._forward_uncached(token_ids, attention_mask)
            else:
                logits = self._forward_cached(token_ids, input_pos, attention_mask)
        if logits.requires_grad and not torch.compiler.is_compiling():
            logits.register_hook(self._count_backward_pass)
        return logits

    def embed(self, token_ids: Tensor, batch: ForwardBatch) -> Tensor:
        """Turn token ids into the first block's input."""
        with set_forward_context(batch):
            x = self.transformer.wte(token_ids)
            x = self._optional_layer("project_in", x)
            if self.config.scale_embeddings:
                x = ops.scale(x, self.config.n_embd**0.5)
            if self.config.learned_positions:
                positions = batch.device_metadata.positions.view(token_ids.shape)
                x = ops.add(x, self.transformer.wpe(positions))
            if self.config.per_layer_embedding_size:
                self.transformer.per_layer(token_ids, x, batch)
            return self._optional_layer("ln_e", x)

    def forward_blocks(self, x: Tensor, batch: ForwardBatch, blocks: range) -> Tensor:
        """Run some blocks on flat tokens, for the engine: past their hooks, and with each add fused into the next norm.

        The model's last block returns only the rows that need logits.
        """
        last_index = len(self.transformer.h) - 1
        residual = None
        with set_forward_context(batch, fuse_layers=True):
            for index in blocks:
                block = self.transformer.h[index]
                x, residual = block.forward(x, batch, residual=residual, defer_add=True, last=index == last_index)
        return add_residual(x, residual)

    def head(self, x: Tensor, batch: ForwardBatch) -> Tensor:
        """Turn the last block's output into logits."""
        with set_forward_context(batch):
            x = self._optional_layer("ln_f", x)
            x = self._optional_layer("project_out", x)
            logits = self.lm_head(x)
            if self.config.final_logit_softcapping:
                logits = ops.softcap(logits, self.config.final_logit_softcapping)
            return logits

    def _optional_layer(self, name: str, x: Tensor) -> Tensor:
        layer = getattr(self.transformer, name, None)
        if layer is None:
            return x
        return layer(x)

    def _call_modules(self, token_ids: Tensor, batch: ForwardBatch) -> Tensor:
        """Run the whole model with each block called as a module, so that hooks fire."""
        with set_forward_context(batch):
            x = self.embed(token_ids, batch)
            for block in self.transformer.h:
                x = block(x, batch)
            return self.head(x, batch)

    def _step(self, token_ids: Tensor, batch: ForwardBatch) -> Tensor:
        return self._call_modules(token_ids, ops.with_rotary(batch, self.rotary_tables))

    def _forward_uncached(self, token_ids: Tensor, attention_mask: Tensor | None) -> Tensor:
        batch_size, num_tokens = token_ids.shape
        scratch = self._empty_cache_state(batch_size, num_tokens)
        metadata, _ = scratch.build_metadata((batch_size, num_tokens), None, attention_mask)
        return self._step(token_ids, ForwardBatch.on(self.root, metadata, use_cache=False))

    def _forward_cached(self, token_ids: Tensor, input_pos: Tensor, attention_mask: Tensor | None) -> Tensor:
        batch_size, num_tokens = token_ids.shape
        before = self._reserve_rows(batch_size)
        metadata, after = before.build_metadata((batch_size, num_tokens), input_pos, attention_mask)
        logits = self._replay_cache.run(self, self._step, token_ids, metadata)
        if logits is None:
            logits = self._step(token_ids, ForwardBatch.on(self.root, metadata))
        self._static_cache = after
        return logits

    def _prepare_token_ids(self, token_ids: Tensor) -> Tensor:
        """Check the ids, and that this process has the whole model. Return them on the root device."""
        check_token_tensor(token_ids)
        if self.root.type == "meta":
            raise LitgenError("The model is on the meta device. Give it weights with sequential(..., checkpoint=...).")
        last_block = self.transformer.h[-1]
        if next(last_block.parameters(), token_ids).is_meta or getattr(last_block, "tp_group", None) is not None:
            raise LitgenError(
                "Part of this model is in other processes or on meta, so it cannot be called as a module."
            )
        token_ids = token_ids.long()
        check_token_range(token_ids, vocab_size=len(self.transformer.wte.weight), max_seq_length=self.max_seq_length)
        return transfer(token_ids, self.root)

    def _count_backward_pass(self, gradient: Tensor) -> None:
        # This changes the model's fingerprint. A fused step and `zero_grad` may leave no other trace of training.
        self._num_backward_passes += 1

    # The model's parts.

    @property
    def module(self) -> nn.Module:
        """This model itself."""
        return self

    @property
    def blocks(self) -> list[Block]:
        """The blocks of `transformer.h`, in order."""
        return list(self.transformer.h)

    @property
    def root(self) -> torch.device:
        """The device of the embedding, the final norm and the head."""
        return self.transformer.wte.weight.device

    @property
    def is_tied(self) -> bool:
        """Whether the head and the embedding share one weight."""
        return self.lm_head.weight is self.transformer.wte.weight

    @property
    def rotary_tables(self) -> list[Tensor]:
        """Cosines and sines, then those of sliding blocks if they have their own."""
        return [getattr(self, name) for name in TABLE_NAMES if hasattr(self, name)]

    def require_native(self, feature: str) -> "GPT":
        """Return this model, which supports every feature."""
        return self

    def tie_head(self) -> None:
        """Make the head use the embedding's weight."""
        if type(self.lm_head.weight) is not type(self.transformer.wte.weight):  # a parameter and a packed matrix
            del self.lm_head.weight
        self.lm_head.weight = self.transformer.wte.weight

    def update_config(self) -> None:
        """Make `config` follow blocks that were added or removed, and a head that was untied."""
        block_kinds = []
        dense_blocks = []
        for index, block in enumerate(self.blocks):
            mixers = find_mixers([block])
            if len(mixers) != 1:
                raise LitgenError(
                    f"transformer.h.{index} holds {len(mixers)} attention layers, and a block must hold one. "
                    "To leave a block out, delete it."
                )
            block_kinds.append(mixers[0].kv_cache_spec.group)
            if self.config.n_expert and not any(isinstance(module, MoE) for module in block.modules()):
                dense_blocks.append(index)
        self.config = replace(
            self.config,
            n_layer=len(block_kinds),
            block_kinds=block_kinds,
            dense_blocks=dense_blocks,
            n_shared_kv_blocks=sum(isinstance(mixer, KVReusingAttention) for mixer in find_mixers(self.blocks)),
            tie_embeddings=self.is_tied,
        )

    def _build_rotary_tables(self) -> None:
        # A process that holds only some blocks has no root.
        device = next((weight.device for weight in self.transformer.parameters() if not weight.is_meta), self.root)
        with torch.inference_mode(False):
            for name, table in model_rotary_tables(self.config, self.max_seq_length, device).items():
                self.register_buffer(name, table, persistent=False)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "GPT":
        # `half()` must not round the rotary tables or the CPU's caches, and `to_empty()` must not leave them unset.
        self.clear_kv_cache()
        was_tied = self.is_tied
        super()._apply(fn, recurse)
        if was_tied:
            self.tie_head()
        self._build_rotary_tables()
        return self

    # The KV cache. Its buffers serve either calls with `input_pos` or one engine.

    def kv_cache_specs(self) -> list[KVCacheSpec]:
        """Describe each block's cache."""
        return [mixer.kv_cache_spec for mixer in find_mixers(self.transformer.h)]

    def set_kv_cache(self, batch_size: int) -> None:
        """Build an empty cache beside each block. A call with `input_pos` does this by itself where it has to."""
        self.clear_kv_cache()
        state = self._empty_cache_state(batch_size, self.max_seq_length)
        self._allocate_kv_cache(state.num_pages)
        self._static_cache = state

    def clear_kv_cache(self) -> None:
        """Free the cache. The next call with `input_pos` must start from position 0."""
        self.check_cache_is_free()
        self._pools = KVPools()
        self._static_cache = None
        self._replay_cache = ReplayCache()
        for mixer in find_mixers(self.transformer.h):
            mixer.kv_cache = None

    def rebuild_kv_cache(self, num_pages: Mapping[str, int], stage_starts: Collection[int]) -> None:
        """Allocate the engine's cache again, if a change to the blocks has disturbed it."""
        if not self._pools_are_intact():
            self._allocate_kv_cache(num_pages, stage_starts)

    def _allocate_kv_cache(self, num_pages: Mapping[str, int], stage_starts: Collection[int] = ()) -> None:
        self._pools.allocate(find_mixers(self.transformer.h), num_pages, stage_starts)

    def _pools_are_intact(self) -> bool:
        return self._pools.are_intact(find_mixers(self.transformer.h))

    def _empty_cache_state(self, batch_size: int, max_seq_length: int) -> StaticCacheState:
        return StaticCacheState(
            self.kv_cache_specs(),
            batch_size=batch_size,
            max_seq_length=max_seq_length,
            longrope_threshold=self.config.longrope_threshold,
        )

    def _reserve_rows(self, batch_size: int) -> StaticCacheState:
        """Make sure that the static cache has so many rows, keeping what it holds, and return its state."""
        self.check_cache_is_free()
        state = self._static_cache
        if state is None or not self._pools_are_intact():
            self.set_kv_cache(batch_size)
        elif state.batch_size < batch_size:
            old_buffers = self._pools.buffers
            self.set_kv_cache(batch_size)
            self._static_cache = state.with_batch_size(batch_size)
            if not state.is_empty:
                for new, old in zip(self._pools.buffers, old_buffers, strict=True):
                    new[: len(old)] = old
        assert self._static_cache is not None
        return self._static_cache
