"""Estimate what a model takes on one device: weights, cache and working memory."""

import math
from collections.abc import Mapping, Sequence

import torch

from litgen.model import Config
from litgen.model.kv_cache import KVCacheSpec, cache_owners
from litgen.model.weights import Role
from litgen.ops.memory import compute_dtype
from litgen.ops.packed import DEQUANT_CHUNK
from litgen.planner.weight_spec import WeightSpecs

# Scoring a prompt takes a row of logits for each token of a step.
MIN_PROMPT_LOGITS = 4
MAX_PROMPT_LOGITS = 256
LOGPROB_ROWS_ON_CPU = 4  # that are normalised at a time
_GPU_SAMPLING_BYTES = 32  # for each logit that is sampled from


def max_batch_tokens(on_cpu: bool, max_batch_size: int) -> int:
    """Return the most tokens in a step, which bounds its working memory."""
    return max(256 if on_cpu else 2048, 2 * max_batch_size)


def process_bytes(config: Config) -> int:
    """Estimate what the process holds besides its imports and its stages: tokenizer, kernels and slices being read."""
    return (40 << 20) + 500 * config.vocab_size


def _activations_per_token(config: Config, tp_size: int) -> int:
    mixer = (7 * config.n_head + 2 * config.n_query_groups) * max(config.head_size, config.full_head_size or 0)
    if config.kv_lora_rank:  # each head attends in the latent's width
        mixer = config.n_head * (5 * (config.kv_lora_rank + config.qk_rope_head_dim) + 3 * config.head_size)
    if "recurrent" in config.block_kinds:
        mixer += 4 * config.recurrence.channels
    if config.n_expert:
        mlp = config.n_expert_per_token * (2 * config.n_embd + 3 * config.moe_intermediate_size)
    else:
        mlp = 3 * max(config.intermediate_size, config.shared_kv_intermediate_size or 0)
    per_layer_embeddings = 5 * config.n_layer * (config.per_layer_embedding_size or 0)
    return 5 * config.n_embd + math.ceil(mixer / tp_size) + mlp + per_layer_embeddings


class MemoryEstimate:
    """The bytes of each part of the model, were it on `device`."""

    def __init__(
        self,
        config: Config,
        weights: WeightSpecs,
        caches: Sequence[KVCacheSpec],
        *,
        device: torch.device,
        max_batch_size: int,
        tp_size: int,
    ) -> None:
        self._config = config
        self._caches = caches
        self._device = device
        self._on_cpu = device.type == "cpu"
        self._max_batch_size = max_batch_size
        self.root_bytes = 0  # of the weights outside the blocks
        self.block_bytes = [0] * config.n_layer
        self.block_read_bytes = [0] * config.n_layer  # for one token; time goes in reading weights
        for spec in weights.values():
            if spec.layer is None:
                self.root_bytes += spec.nbytes
                continue
            self.block_bytes[spec.layer] += spec.nbytes
            read_fraction = config.n_expert_per_token / config.n_expert if spec.role & Role.EXPERT else 1
            self.block_read_bytes[spec.layer] += int(spec.nbytes * read_fraction)

        by_role = {spec.role: spec for spec in weights.values()}
        head = by_role.get(Role.HEAD) or by_role[Role.EMBEDDING]
        assert head.dtype is not None
        self.head_read_bytes = head.nbytes
        # A cache's format follows its layer's weights, which on the CPU need not all have one dtype.
        attention = {spec.layer: spec.dtype for spec in weights.values() if spec.role & Role.ATTENTION_OUTPUT}
        self._mixer_dtypes = [attention.get(block) or head.dtype for block in range(config.n_layer)]
        self._dtype = compute_dtype(device, head.dtype)

        num_values = max_batch_tokens(self._on_cpu, max_batch_size) * _activations_per_token(config, tp_size)
        if self._on_cpu:  # the kernels keep rounded copies of their inputs
            num_values += num_values // 5
        if not self._on_cpu and any(spec.quant_config for spec in weights.values()):
            num_values += min(DEQUANT_CHUNK, max(math.prod(spec.local_shape) for spec in weights.values()))
        self._step_bytes = num_values * self._dtype.itemsize

    def cache_bytes(self, blocks: range, num_pages: Mapping[str, int]) -> int:
        """Count the caches of one stage's blocks."""
        specs = self._caches[blocks.start : blocks.stop]
        return sum(self._pool_bytes(blocks[owner], num_pages) for owner in set(cache_owners(specs)))

    def own_cache_bytes(self, block: int, num_pages: Mapping[str, int]) -> int:
        """Count a block's cache, unless it shares one."""
        return 0 if self._caches[block].is_shared else self._pool_bytes(block, num_pages)

    def shared_cache_bytes(self, num_pages: Mapping[str, int]) -> int:
        """Count one copy of each shared cache, which is the most that a stage holds."""
        by_group = {spec.group: block for block, spec in enumerate(self._caches) if spec.is_shared}
        return sum(self._pool_bytes(block, num_pages) for block in by_group.values())

    def _pool_bytes(self, block: int, num_pages: Mapping[str, int]) -> int:
        spec = self._caches[block]
        return num_pages[spec.group] * spec.page_bytes(self._device, self._mixer_dtypes[block])

    def working_bytes(self, max_seq_length: int) -> int:
        """Count a step's activations and the rotary tables, for a stage that has blocks."""
        config = self._config
        rotary_width = config.rotary_size
        if config.rope_local_base_freq:
            rotary_width += config.rotary_size_for(config.head_size)
        return self._step_bytes + max_seq_length * rotary_width * 4

    @property
    def min_prompt_logits(self) -> int:
        """The prompt tokens that every plan can score in a step. The CPU scores more only if there is room."""
        return MIN_PROMPT_LOGITS if self._on_cpu else MAX_PROMPT_LOGITS

    def logits_bytes(self, num_prompt_logits: int) -> int:
        """Count the logits of a step and the sampler's copies of them, on the root."""
        if self._on_cpu:
            per_token_id = 4 * (self._max_batch_size + num_prompt_logits + 2 * LOGPROB_ROWS_ON_CPU)
        else:
            per_token_id = self._max_batch_size * _GPU_SAMPLING_BYTES
            per_token_id += num_prompt_logits * (2 * self._dtype.itemsize + 8)
        return per_token_id * self._config.padded_vocab_size
