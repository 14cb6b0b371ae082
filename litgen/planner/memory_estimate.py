"""What a model takes on one device: weights, cache and working memory."""

from collections.abc import Mapping

import torch

from litgen.model import Config
from litgen.model.weights import EMBEDDING, HEAD
from litgen.ops.batch import PAGE_SIZE, MaxBatchShape, pages_for
from litgen.ops.memory import compute_dtype
from litgen.ops.packed import DEQUANT_CHUNK
from litgen.planner.plan import Plan
from litgen.planner.weight_spec import WeightSpecs, block_of

SCORED_PROMPT_TOKENS = 256  # the most in a step, since each takes a row of logits
LOGPROB_ROWS_ON_CPU = 4  # that are normalised at a time
_SAMPLING_BYTES = 32  # for each logit on a GPU, which sorts them


def step_tokens(on_cpu: bool, sequences: int) -> int:
    """The most tokens in a step, which bounds its working memory."""
    return max(256 if on_cpu else 2048, 2 * sequences)


def step_bounds(config: Config, plan: Plan, sequences: int) -> MaxBatchShape:
    on_cpu = any(device.type == "cpu" for device in plan.block_devices)
    return MaxBatchShape(step_tokens(on_cpu, sequences), sequences * pages_for(plan.length), config.page_groups)


def window_pages(window: int, length: int) -> int:
    """The most that a sequence holds in a sliding block, besides the tokens of a step."""
    return min(pages_for(window) + 3, pages_for(length))


def read_share(config: Config, name: str) -> float:
    """How much of a weight one token reads."""
    return config.n_expert_per_token / config.n_expert if config.n_expert and ".experts." in name else 1.0


def process_bytes(config: Config) -> int:
    """What the process holds besides its imports and its stages: the tokenizer, kernels and slices being read."""
    return (40 << 20) + 500 * config.vocab_size


class MemoryEstimate:
    def __init__(self, config: Config, forms: WeightSpecs, device: torch.device, sequences: int) -> None:
        self._config, self.root_bytes = config, 0
        self.block_bytes, self.block_work = [0] * config.n_layer, [0] * config.n_layer
        for name, form in forms.items():
            if (block := block_of(name)) is None:
                self.root_bytes += form.nbytes
            else:
                self.block_bytes[block] += form.nbytes
                self.block_work[block] += int(form.nbytes * read_share(config, name))  # time goes in reading weights
        head = forms.get(HEAD, forms[EMBEDDING])
        self.head_work = head.nbytes
        assert head.dtype is not None
        width, on_cpu = compute_dtype(device, head.dtype).itemsize, device.type == "cpu"
        page, state = 2 * config.n_query_groups * config.head_size * PAGE_SIZE * width, config.recurrence
        slot = 4 * (state.taps * state.channels + state.value_heads * state.key_size * state.value_size)
        self._page_bytes = {"full": page, "sliding": page, "recurrent": slot}

        mixer = (7 * config.n_head + 2 * config.n_query_groups) * config.head_size
        mixer += 4 * state.channels * ("recurrent" in config.block_kinds)
        mlp = (
            config.n_expert_per_token * (2 * config.n_embd + 3 * config.moe_intermediate_size) if config.n_expert else 0
        )
        row = (5 * config.n_embd + mixer + (mlp or 3 * config.intermediate_size)) * width
        is_packed = any(form.quant_config for form in forms.values())
        largest = max(torch.Size(form.shape).numel() for form in forms.values())
        slab = min(DEQUANT_CHUNK, largest) * width if is_packed and not on_cpu else 0
        self._step_bytes = step_tokens(on_cpu, sequences) * row + slab
        scoring = sequences * 4 if on_cpu else sequences * _SAMPLING_BYTES + SCORED_PROMPT_TOKENS * (2 * width + 8)
        self.logit_bytes = scoring * config.padded_vocab_size

    def cache_bytes(self, block: int, pools: Mapping[str, int]) -> int:
        kind = self._config.block_kinds[block]
        return pools[kind] * self._page_bytes[kind]

    def working_bytes(self, length: int) -> int:
        """For a stage that has blocks: a step's activations, and the rotary tables."""
        return self._step_bytes + length * self._config.rotary_size * 4
