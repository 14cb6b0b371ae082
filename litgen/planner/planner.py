"""Plan by bytes: a split that fits, the longest context that it allows, and what would help if there is none."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate

from litgen.model import Config
from litgen.ops.batch import PAGE_SIZE, pages_for
from litgen.options import QUANTISATIONS, LoadOptions
from litgen.planner.budgets import MemoryBudget
from litgen.planner.memory_estimate import MemoryEstimate, step_tokens, window_pages
from litgen.planner.partition import StageCapacity, partition
from litgen.planner.plan import Plan, StagePlan
from litgen.planner.weight_spec import WeightSpecs, forms_on
from litgen.validation import format_bytes

_USEFUL_CONTEXT = 1024  # blocks go to the CPU to make room for this much context, and no more unless it is asked for
_FEWEST_SEQUENCES = 4  # windows and states for so many come before a longer context


@dataclass(frozen=True)
class Planner:
    """It touches no device and no file."""

    config: Config
    forms: WeightSpecs
    options: LoadOptions
    rooms: Sequence[MemoryBudget]
    sequences: int
    length: int | None  # as asked for
    longest: int  # if not
    sizes: Sequence[int] | None = None  # blocks for each stage, if that is not the planner's to choose
    bare_root: bool = False  # the first stage takes no blocks
    keeps_all: bool = False  # sliding blocks keep every key, as they do outside an engine
    ranks: int = 1  # in each stage, of which the forms and the config describe one

    @cached_property
    def _needs(self) -> list[MemoryEstimate]:
        devices = {room.device for room in self.rooms}
        needs = {
            d: MemoryEstimate(self.config, forms_on(d, self.forms, self.options), d, self.sequences) for d in devices
        }
        return [needs[room.device] for room in self.rooms]

    @cached_property
    def plan(self) -> Plan:
        whole = self._at(self.length or self.longest)
        if self.length or not (whole.shortfall or whole.spilt):
            return whole
        least = self._at(min(self.longest, _USEFUL_CONTEXT))
        least = self._at(min(self.longest, PAGE_SIZE)) if least.shortfall else least
        if least.shortfall:
            return least
        lengths = range(least.length, self.longest + PAGE_SIZE, PAGE_SIZE)  # the last stands for the longest

        def is_worse(length: int) -> bool:
            plan = self._at(min(length, self.longest))
            return bool(plan.shortfall) or plan.spilt > least.spilt

        length = lengths[max(bisect_left(lengths, True, key=is_worse) - 1, 0)]
        return self._at(min(length, self.longest))

    def remedies(self, *, without_cpu: bool = False) -> list[str]:
        """Settings with which the model would fit."""

        def suits(plan: Plan) -> bool:
            return not plan.shortfall and not (without_cpu and plan.spilt)

        changes = [(None, self), *[("split", replace(self, sizes=None))] * (self.sizes is not None)]
        if not any(form.quant_config for form in self.forms.values()):
            narrower = (
                QUANTISATIONS[QUANTISATIONS.index(self.options.quantize) + 1 :]
                if self.options.quantize
                else QUANTISATIONS
            )
            changes += [(kind, replace(self, options=replace(self.options, quantize=kind))) for kind in narrower]
        found = []
        for change, planner in changes:
            plan = planner.plan if suits(planner.plan) else replace(planner, length=None).plan
            if suits(plan):
                sizes = ",".join(str(len(stage.blocks)) for stage in plan.stages[self.bare_root :])
                flags = [f"--split {sizes}" if change == "split" else f"--quantize {change}"] * bool(change)
                found.append(" ".join(flags + [f"--max_seq_length {plan.length}"] * (plan is not planner.plan)))
        return found

    def refusal(self) -> str:
        plan, remedies = self.plan, self.remedies()
        devices = ", ".join(dict.fromkeys(str(stage.device) for stage in plan.stages))
        cure = f"It would fit with {', or with '.join(remedies)}." if remedies else "It needs more devices or memory."
        return (
            f"The model does not fit on {devices} with a context of {plan.length} tokens: "
            f"it is {format_bytes(plan.shortfall)} short. {cure}"
        )

    def _pools(self, length: int, spare: int, fewest: int = _FEWEST_SEQUENCES) -> dict[str, int]:
        """For one whole context and `spare` more pages, which bring room for more sequences with them."""
        pages, window = pages_for(length) + spare, self.config.sliding_window_size or length
        if self.keeps_all:
            return {"full": pages, "sliding": pages, "recurrent": 1}

        def sequences(each: int) -> int:
            return min(self.sequences, fewest + spare // pages_for(min(length, each)))

        step = step_tokens(all(room.device.type == "cpu" for room in self.rooms), self.sequences)
        sliding = sequences(window) * window_pages(window, length) + pages_for(step)
        return {"full": pages, "sliding": sliding, "recurrent": 2 * sequences(_USEFUL_CONTEXT) + 3}

    def _slots(self, length: int) -> list[StageCapacity]:
        sharers, root = Counter(room.pool for room in self.rooms[self.bare_root :]), self._needs[0]
        has_gpu = any(room.device.type != "cpu" for room in self.rooms)
        slots: list[StageCapacity] = []
        least = self._pools(length, 0)
        for room, needs in list(zip(self.rooms, self._needs, strict=True))[self.bare_root :]:
            is_root = room.pool == self.rooms[0].pool
            size = (room.size - is_root * (root.root_bytes + root.logit_bytes)) // sharers[room.pool]
            blocks = [weights + needs.cache_bytes(block, least) for block, weights in enumerate(needs.block_bytes)]
            work = 0 if slots or self.bare_root else root.head_work
            slots.append(
                StageCapacity(size, blocks, needs.working_bytes(length), work, has_gpu and room.device.type == "cpu")
            )
        return slots

    def _at(self, length: int) -> Plan:
        sizes = [0] * self.bare_root + list(self.sizes or partition(self._needs[0].block_work, self._slots(length)))
        stages: list[StagePlan] = []
        for room, needs, size, end in zip(self.rooms, self._needs, sizes, accumulate(sizes), strict=True):
            weights, working = sum(needs.block_bytes[end - size : end]), needs.working_bytes(length) * bool(size)
            if not stages:
                weights, working = weights + needs.root_bytes, working + needs.logit_bytes
            stages.append(StagePlan(room.device, range(end - size, end), weights, 0, working, room.size))

        def cached(pools: dict[str, int], on_cpu: dict[str, int]) -> list[StagePlan]:
            sizes = (
                sum(needs.cache_bytes(block, on_cpu if stage.device.type == "cpu" else pools) for block in stage.blocks)
                for stage, needs in zip(stages, self._needs, strict=True)
            )
            return [replace(stage, cache_bytes=size) for stage, size in zip(stages, sizes, strict=True)]

        def left_by(stages: list[StagePlan]) -> dict[Hashable, int]:
            left = {room.pool: room.size for room in self.rooms}
            for room, stage in zip(self.rooms, stages, strict=True):
                left[room.pool] -= stage.total_bytes
            return left

        def shortfall(spare: int) -> int:
            pools = self._pools(length, spare)
            return sum(max(0, -size) for size in left_by(cached(pools, pools)).values())

        works = (
            needs.block_work[block] for stage, needs in zip(stages, self._needs, strict=True) for block in stage.blocks
        )
        read = self._needs[0].head_work + self.ranks * sum(works)
        spares = range((self.sequences - 1) * pages_for(length) + 1)
        pools = self._pools(length, max(bisect_left(spares, 1, key=shortfall) - 1, 0))
        stages = cached(pools, self._pools(length, 0, 1))
        left, sharers = left_by(stages), Counter(room.pool for room in self.rooms)
        rooms = (
            stage.total_bytes + left[r.pool] // sharers[r.pool] for stage, r in zip(stages, self.rooms, strict=True)
        )
        shown = tuple(replace(stage, room=room) for stage, room in zip(stages, rooms, strict=True))
        return Plan(shown, length, pools, shortfall(0), read)
