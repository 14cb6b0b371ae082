"""Search for the changes of options with which a model fits, and word them as advice.

A fix is offered only after the options that it gives have been planned as a load would plan them. To search over one
more option, add a function to `_CANDIDATES`.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import product

from litgen.errors import DoesNotFitError, LitgenError
from litgen.options import QUANTISATIONS
from litgen.planner.plan import Plan
from litgen.planner.planner import Planner
from litgen.validation import format_bytes, format_exact_size

Changes = Mapping[str, object]  # new values by the option's name. `None` leaves a value to the planner.
Replan = Callable[[Changes], Planner]  # raises `LitgenError` for options that a load would refuse

_UNLIMITED = 1 << 60


@dataclass(frozen=True)
class Fix:
    changes: Changes
    plan: Plan

    @property
    def flags(self) -> list[str]:
        """The words to add to the command line."""
        words = []
        for name, value in self.changes.items():
            items = value if isinstance(value, list) else [value]
            words += [f"--{name}", ",".join(map(str, items))]
        return words


def _another_split(planner: Planner) -> Iterator[Changes]:
    if planner.topology.split is not None and planner.topology.rebuild is not None:
        yield {"devices": planner.topology.device_names, "split": None}


def _with_cpu(planner: Planner) -> Iterator[Changes]:
    topology = planner.topology
    names = topology.device_names
    if not topology.can_add_devices or "cpu" in names:
        return
    changes: dict[str, object] = {"devices": [*names, "cpu"]}
    limits = planner.options.memory_limits
    if isinstance(limits, int):  # stages on one device share its limit
        limits = [limits // names.count(name) for name in names]
    if limits is not None:
        changes["max_memory"] = [*map(format_exact_size, limits), _UNLIMITED]
    if planner.options.split is not None:
        changes["split"] = None
    yield changes


def _quantised(planner: Planner) -> Iterator[Changes]:
    if planner.topology.rebuild is None or any(spec.is_prequantised for spec in planner.weights.values()):
        return
    current = planner.options.quantize
    first_narrower = QUANTISATIONS.index(current) + 1 if current else 0
    for kind in QUANTISATIONS[first_narrower:]:
        yield {"quantize": kind}


def _shorter_context(planner: Planner) -> Iterator[Changes]:
    if planner.max_seq_length is not None:
        yield {"max_seq_length": None}


# Each yields the alternatives for one kind of change. Those that cost the user least come first.
_CANDIDATES = (_another_split, _shorter_context, _quantised, _with_cpu)


def _combinations(planner: Planner) -> list[list[Changes]]:
    """List the ways to take at most one alternative of each candidate, with the fewest changes first."""
    alternatives = [[*candidate(planner), None] for candidate in _CANDIDATES]
    combinations = [[changes for changes in chosen if changes] for chosen in product(*alternatives)]
    return sorted(filter(None, combinations), key=len)


def _round_up(num_bytes: int) -> int:
    """Add a twentieth to a size, and make it whole GiB, or whole MiB if it is small."""
    unit = 1 << 30 if num_bytes > 1 << 30 else 1 << 20
    return math.ceil(1.05 * num_bytes / unit) * unit


def _fill_in(changes: Changes, draft: Planner, original: Planner) -> Changes:
    """Replace what `changes` left open with what their plan, `draft`, chose. Drop what then changes nothing."""
    filled = dict(changes)
    if "split" in filled:
        filled["split"] = [len(stage.blocks) for stage in draft.plan.stages[draft.topology.first_block_stage :]]
    if "max_seq_length" in filled:
        filled["max_seq_length"] = min(draft.plan.max_seq_length, original.plan.max_seq_length)
    if filled.get("devices") == original.topology.device_names:
        del filled["devices"]
    if isinstance(sizes := filled.get("max_memory"), list):
        cpu_bytes = _round_up(draft.required_bytes()[-1])
        filled["max_memory"] = [*sizes[:-1], format_exact_size(cpu_bytes)]
        limits = original.options.memory_limits
        if isinstance(limits, int) and limits >= cpu_bytes:
            del filled["max_memory"]
    return filled


@dataclass(frozen=True)
class Advisor:
    """Says what is amiss with a plan, and what would help."""

    planner: Planner
    replan: Replan

    def require_fit(self) -> Plan:
        if self.planner.plan.shortfall:
            raise self.error(self.find_fixes())
        return self.planner.plan

    def error(self, fixes: list[Fix]) -> DoesNotFitError:
        """Say by how much the model does not fit, and what would help."""
        plan = self.planner.plan
        devices = ", ".join(dict.fromkeys(str(stage.device) for stage in plan.stages))
        shortfall = format_bytes(plan.shortfall)
        if self.planner.max_seq_length is None:
            problem = f"on {devices}: even with the shortest context, it is {shortfall} short"
        else:
            problem = f"on {devices} with a context of {plan.max_seq_length} tokens: it is {shortfall} short"
        return DoesNotFitError(f"The model does not fit {problem}.", {self._word(fix): fix.changes for fix in fixes})

    def offload_notice(self, download_bytes: int = 0) -> str | None:
        """Say that some blocks fit on no GPU, if that is so and was not the user's choice."""
        planner = self.planner
        num_offloaded = planner.plan.num_offloaded_blocks
        if not num_offloaded or planner.topology.split is not None:
            return None
        notice = f"{num_offloaded} of {planner.config.n_layer} blocks fit on no GPU, so they run on the CPU, slowly."
        if download_bytes:
            notice += f" The download is {format_bytes(download_bytes)}."
        if fixes := self.find_fixes(without_cpu=True):
            notice += f" All would stay on GPUs with {', or with '.join(map(self._word, fixes))}."
        return notice

    def find_fixes(self, *, without_cpu: bool = False) -> list[Fix]:
        """List the fixes that have no needless change. `without_cpu` also asks that no block spills from the GPUs."""
        fixes: dict[tuple[str, ...], Fix] = {}
        sufficient: list[list[Changes]] = []
        for combination in _combinations(self.planner):
            if any(all(changes in combination for changes in fewer) for fewer in sufficient):
                continue
            merged = {name: value for changes in combination for name, value in changes.items()}
            if fix := self._try(merged, without_cpu=without_cpu):
                sufficient.append(combination)
                fixes[tuple(fix.flags)] = fix
        return list(fixes.values())

    def _try(self, changes: Changes, *, without_cpu: bool) -> Fix | None:
        def succeeds(planner: Planner) -> bool:
            return not planner.plan.shortfall and not (without_cpu and planner.plan.num_offloaded_blocks)

        try:
            planner = self.replan(changes)
            if not succeeds(planner):
                return None
            filled = _fill_in(changes, planner, self.planner)
            if "devices" in filled and not planner.plan.num_offloaded_blocks:
                return None  # the CPU that it adds would stay idle
            if filled != changes:
                planner = self.replan(filled)
            return Fix(filled, planner.plan) if succeeds(planner) else None
        except LitgenError:
            return None

    def _word(self, fix: Fix) -> str:
        """Write a fix's flags, and the context that it gives if memory cuts that short."""
        text = " ".join(fix.flags)
        length = fix.plan.max_seq_length
        if self.planner.max_seq_length is None and length < self.planner.default_seq_length:
            text += f" (a context of {length} tokens)"
        return text
