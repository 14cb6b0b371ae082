"""The limits within which the scheduler works."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from litgen.executor.base import Capabilities
from litgen.model.decoder import Decoder
from litgen.model.kv_cache import FullAttentionSpec, KVCacheSpec
from litgen.options import EngineOptions
from litgen.planner.plan import Plan

# Below this many tokens a step waits on memory rather than arithmetic, so that drafts are cheap.
_CPU_DRAFT_TOKENS = 12
_GPU_DRAFT_TOKENS = 32


@dataclass(frozen=True, kw_only=True)
class SchedulerConfig:
    num_pages: int  # for full attention
    max_batch_size: int  # sequences
    max_batch_tokens: int
    max_prompt_logits: int = 256  # the most prompt tokens that get logits in a step
    draft_token_budget: int = 0  # steps with fewer tokens than this are filled up with drafts
    num_micro_batches: int = 1
    prefix_cache: bool = True
    async_scheduling: bool = False  # a step may be scheduled before the tokens that it continues from are read
    is_preallocated: bool = True  # if not, pages cost memory once they are used
    cache_groups: Mapping[KVCacheSpec, int] = field(default_factory=dict)  # a layer of each group, and its pages
    longrope_threshold: int = 0  # as in `Config`

    @classmethod
    def from_plan(cls, plan: Plan, model: Decoder, options: EngineOptions) -> "SchedulerConfig":
        on_cpu = any(device.type == "cpu" for device in plan.block_devices)
        draft_token_budget = _CPU_DRAFT_TOKENS if on_cpu else _GPU_DRAFT_TOKENS
        groups = {spec.group: spec for spec in model.kv_cache_specs()}
        return cls(
            num_pages=plan.num_pages[FullAttentionSpec.group],
            max_batch_size=plan.max_batch_size,
            max_batch_tokens=plan.max_batch_shape.num_tokens,
            max_prompt_logits=plan.max_prompt_logits,
            draft_token_budget=0 if options.speculate is False else draft_token_budget,
            prefix_cache=options.prefix_cache is not False,
            is_preallocated=not on_cpu,
            cache_groups={spec: plan.num_pages[group] for group, spec in groups.items()},
            longrope_threshold=model.config.longrope_threshold,
        )

    def within(self, capabilities: Capabilities) -> "SchedulerConfig":
        """Fit this config to what an executor can do."""
        config = replace(
            self,
            max_batch_tokens=capabilities.max_batch_tokens,
            num_micro_batches=capabilities.num_micro_batches,
            async_scheduling=capabilities.async_scheduling,
        )
        if capabilities.is_eager:
            return replace(config, max_batch_size=1, draft_token_budget=0, prefix_cache=False)
        return config
