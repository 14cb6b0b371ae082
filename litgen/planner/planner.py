"""Plan by bytes: a split that fits, and the longest context that it allows."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate

from litgen.model import Config
from litgen.model.kv_cache import CacheCapacity, FullAttentionSpec, KVCacheSpec
from litgen.ops.batch import PAGE_SIZE, MaxBatchShape, pages_for
from litgen.options import LoadOptions
from litgen.planner.memory_estimate import MAX_PROMPT_LOGITS, MemoryEstimate, max_batch_tokens
from litgen.planner.partition import StageCapacity, partition
from litgen.planner.plan import Plan, StagePlan
from litgen.planner.topology import Topology
from litgen.planner.weight_spec import WeightSpecs, specs_on

_USEFUL_CONTEXT = 1024  # blocks go to the CPU to make room for this much context, and no more unless it is asked for
_MIN_SEQUENCES = 4  # windows and states for so many come before a longer context


@dataclass(frozen=True, kw_only=True)
class Planner:
    """Plans one model on one topology. It touches no device and no file."""

    config: Config
    weights: WeightSpecs  # as stored; with tensor parallelism, the first rank's parts
    caches: Sequence[KVCacheSpec]  # for each block, likewise
    topology: Topology
    options: LoadOptions
    max_batch_size: int
    max_seq_length: int | None  # as asked for
    default_seq_length: int  # the longest to try otherwise

    @cached_property
    def plan(self) -> Plan:
        """The best plan, which has a `shortfall` if none fits."""
        longest = self.default_seq_length
        whole = self._plan_for(self.max_seq_length or longest)
        if self.max_seq_length or not (whole.shortfall or whole.num_offloaded_blocks):
            return whole
        shortest = self._plan_for(min(longest, _USEFUL_CONTEXT))
        if shortest.shortfall:
            shortest = self._plan_for(min(longest, PAGE_SIZE))
        if shortest.shortfall:
            return shortest

        def is_worse(length: int) -> bool:
            plan = self._plan_for(min(length, longest))
            return plan.shortfall > 0 or plan.num_offloaded_blocks > shortest.num_offloaded_blocks

        lengths = range(shortest.max_seq_length, longest + PAGE_SIZE, PAGE_SIZE)  # the last stands for the longest
        length = lengths[max(bisect_left(lengths, True, key=is_worse) - 1, 0)]
        return self._plan_for(min(length, longest))

    def required_bytes(self) -> list[int]:
        """Count the least that each stage needs for the plan's split and context."""
        length = self.plan.max_seq_length
        num_pages = self._num_pages(length, 0)
        split = [len(stage.blocks) for stage in self.plan.stages]
        return [stage.total_bytes for stage in self._stages(split, length, num_pages, num_pages)]

    def block_read_bytes(self, stages: Sequence[StagePlan]) -> list[int]:
        """Count the weights that one rank of each stage reads for a token."""
        by_stage = zip(stages, self._estimates, strict=True)
        return [sum(estimate.block_read_bytes[block] for block in stage.blocks) for stage, estimate in by_stage]

    @property
    def head_read_bytes(self) -> int:
        return self._estimates[0].head_read_bytes

    @cached_property
    def _estimates(self) -> list[MemoryEstimate]:
        """One for each stage."""
        by_device = {
            device: MemoryEstimate(
                self.config,
                specs_on(device, self.weights, self.options),
                self.caches,
                device=device,
                max_batch_size=self.max_batch_size,
                tp_size=self.topology.tp_size,
            )
            for device in {budget.device for budget in self.topology.budgets}
        }
        return [by_device[budget.device] for budget in self.topology.budgets]

    def _num_pages(self, length: int, num_spare: int, min_sequences: int = _MIN_SEQUENCES) -> dict[str, int]:
        """Count each group's pages for one whole context, and `num_spare` more."""
        on_cpu = all(budget.device.type == "cpu" for budget in self.topology.budgets)
        capacity = CacheCapacity(
            max_seq_length=length,
            num_spare_pages=num_spare,
            min_sequences=min_sequences,
            max_sequences=self.max_batch_size,
            max_batch_tokens=max_batch_tokens(on_cpu, self.max_batch_size),
        )
        num_pages = {FullAttentionSpec.group: capacity.num_pages}  # the scheduler counts by it, whatever the blocks
        for spec in set(self.caches):
            is_static = self.topology.has_static_cache
            num_pages[spec.group] = spec.num_static_pages(1, length) if is_static else spec.num_pages(capacity)
        return num_pages

    def _split(self, length: int) -> list[int]:
        """Count the blocks of each stage."""
        budgets = self.topology.budgets
        first = self.topology.first_block_stage
        if self.topology.split is not None:
            return [0] * first + list(self.topology.split)
        root = self._estimates[0]
        root_bytes = root.root_bytes + root.logits_bytes(root.min_prompt_logits)
        has_gpu = any(budget.device.type != "cpu" for budget in budgets)
        num_sharers = Counter(budget.pool for budget in budgets[first:])
        num_pages = self._num_pages(length, 0)
        capacities = []
        for index in range(first, len(budgets)):
            budget = budgets[index]
            estimate = self._estimates[index]
            free_bytes = budget.num_bytes - root_bytes if budget.pool == budgets[0].pool else budget.num_bytes
            blocks = [
                size + estimate.own_cache_bytes(block, num_pages) for block, size in enumerate(estimate.block_bytes)
            ]
            capacity = StageCapacity(
                free_bytes=free_bytes // num_sharers[budget.pool],
                block_bytes=blocks,
                overhead_bytes=estimate.working_bytes(length) + estimate.shared_cache_bytes(num_pages),
                extra_work=root.head_read_bytes if index == 0 else 0,
                is_last_resort=has_gpu and budget.device.type == "cpu",
            )
            capacities.append(capacity)
        return [0] * first + partition(root.block_read_bytes, capacities)

    def _stages(
        self, split: Sequence[int], length: int, num_pages: Mapping[str, int], cpu_pages: Mapping[str, int]
    ) -> list[StagePlan]:
        stages: list[StagePlan] = []
        ends = accumulate(split)
        for budget, estimate, size, end in zip(self.topology.budgets, self._estimates, split, ends, strict=True):
            blocks = range(end - size, end)
            weight_bytes = sum(estimate.block_bytes[block] for block in blocks)
            working_bytes = estimate.working_bytes(length) if blocks else 0
            if not stages:
                weight_bytes += estimate.root_bytes
                working_bytes += estimate.logits_bytes(estimate.min_prompt_logits)
            pages = cpu_pages if budget.device.type == "cpu" else num_pages
            stage = StagePlan(
                device=budget.device,
                blocks=blocks,
                weight_bytes=weight_bytes,
                cache_bytes=estimate.cache_bytes(blocks, pages),
                working_bytes=working_bytes,
                usable_bytes=budget.num_bytes,
            )
            stages.append(stage)
        return stages

    def _bytes_left(self, stages: Sequence[StagePlan]) -> dict[Hashable, int]:
        """Count what these stages leave of each pool of memory."""
        left = {budget.pool: budget.num_bytes for budget in self.topology.budgets}
        for budget, stage in zip(self.topology.budgets, stages, strict=True):
            left[budget.pool] -= stage.total_bytes
        return left

    def _plan_for(self, length: int) -> Plan:
        budgets = self.topology.budgets
        split = self._split(length)
        root = self._estimates[0]

        def bytes_left(num_spare: int) -> dict[Hashable, int]:
            num_pages = self._num_pages(length, num_spare)
            return self._bytes_left(self._stages(split, length, num_pages, num_pages))

        def scoring_bytes(num_logits: int) -> int:
            return root.logits_bytes(num_logits) - root.logits_bytes(root.min_prompt_logits)

        # Scoring longer chunks of a prompt may take half of what is left, and spare pages take the rest.
        left = bytes_left(0)
        num_logits = MAX_PROMPT_LOGITS
        while num_logits > root.min_prompt_logits and 2 * scoring_bytes(num_logits) > left[budgets[0].pool]:
            num_logits //= 2

        def overflows(num_spare: int) -> bool:
            left = bytes_left(num_spare)
            return min(left.values()) < 0 or left[budgets[0].pool] < scoring_bytes(num_logits)

        spares = range((self.max_batch_size - 1) * pages_for(length) + 1)
        num_pages = self._num_pages(length, max(bisect_left(spares, True, key=overflows) - 1, 0))
        stages = self._stages(split, length, num_pages, cpu_pages=self._num_pages(length, 0, min_sequences=1))
        on_cpu = any(stage.blocks and stage.device.type == "cpu" for stage in stages)
        return Plan(
            stages=self._with_usable_bytes(stages),
            max_seq_length=length,
            max_batch_size=self.max_batch_size,
            max_batch_shape=MaxBatchShape(
                num_tokens=max_batch_tokens(on_cpu, self.max_batch_size),
                num_page_entries=self.max_batch_size * pages_for(length),
                num_cache_groups=1 + max(spec.page_table_column for spec in self.caches),
            ),
            max_prompt_logits=num_logits,
            num_pages=num_pages,
            shortfall=sum(max(0, -size) for size in left.values()),
            token_bytes=self.head_read_bytes + self.topology.tp_size * sum(self.block_read_bytes(stages)),
        )

    def _with_usable_bytes(self, stages: Sequence[StagePlan]) -> tuple[StagePlan, ...]:
        left = self._bytes_left(stages)
        num_sharers = Counter(budget.pool for budget in self.topology.budgets)
        return tuple(
            replace(stage, usable_bytes=stage.total_bytes + left[budget.pool] // num_sharers[budget.pool])
            for stage, budget in zip(stages, self.topology.budgets, strict=True)
        )
