"""A model spread over processes: the first rank's own share, and stages that stand for the others'."""

import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor

from litgen import cluster
from litgen.distributed.crew import Crew
from litgen.distributed.seats import Seat, check_parallel, device_names, on_distinct_gpus, parallel_planner, take_seat
from litgen.distributed.watchdog import WatchedGroup
from litgen.distributed.worker import serve_in_cluster
from litgen.engine.sampler import Sampler
from litgen.engine.scheduler import Limits
from litgen.engine.stages import BlockStage, HeadStage, Stage
from litgen.engine.step import Step
from litgen.errors import LitgenError
from litgen.model import GPT
from litgen.model.cuts import Shard
from litgen.model.decoder import Decoder
from litgen.ops.batch import pack, shapes_of
from litgen.ops.streams import wait_for_queued
from litgen.options import ContextOptions, LoadOptions, ParallelOptions
from litgen.placement.adapter_matching import Adapter
from litgen.placement.adapters import prepare
from litgen.placement.build import accepted, adapter_to_merge, announce_spill, origin_of
from litgen.placement.forms import Forms
from litgen.placement.needs import step_bounds
from litgen.placement.shares import Share
from litgen.placement.threads import limit_threads
from litgen.placement.weights import Checkpoint
from litgen.source import Source


def cluster_for(parallel: ParallelOptions) -> cluster.Cluster | None:
    """The launcher's ranks, if it started them. Any but the first serves here until told to stop, and exits."""
    found = cluster.detect() if parallel.ranks > 1 else None
    if found is not None and found.size != parallel.ranks:
        raise LitgenError(
            f"The launcher started {found.size} ranks, but processes times tensor_parallel is {parallel.ranks}."
        )
    if found is not None and found.rank:
        serve_in_cluster(found)
        raise SystemExit(0)
    return found


@contextmanager
def launched_ranks(parallel: ParallelOptions) -> Iterator[None]:
    """Around a command, which may end with no need for the ranks that are waiting."""
    found = cluster_for(parallel)
    try:
        yield
    finally:
        if not Crew.has_met_cluster:
            crew = Crew(parallel.ranks, found)
            crew.connect()
            crew.close()


class RemoteStage:
    """Blocks that other ranks hold. Under tensor parallelism, the first stage also has a `local` part."""

    def __init__(
        self, crew: Crew, ranks: Sequence[int], blocks: range, device: torch.device, local: Stage | None
    ) -> None:
        self._crew, self._ranks, self._local, self.device = crew, ranks, local, device
        self.name = f"blocks {blocks[0]}-{blocks[-1]} in rank {', '.join(map(str, ranks))}"

    def run(self, step: Step, x: Tensor) -> Tensor:
        wait_for_queued(self.device)
        layout, shapes = torch.from_numpy(pack(step.layout)), shapes_of(step.layout)
        calls = {rank: self._crew.ask(rank, "step", x, layout, shapes=shapes) for rank in self._ranks if rank}
        try:
            own: Any = None if self._local is None else self._local.run(step, x)
        except Exception as error:
            raise self._crew.blame(calls, error) from None
        return self._crew.answers(calls).get(self._ranks[0], own).to(self.device)


class Parallel:
    """Starts the ranks, plans for them and has each load its share."""

    def __init__(
        self, model: Decoder, source: Source | None, adapters: Sequence[Adapter],
        options: LoadOptions, parallel: ParallelOptions, context: ContextOptions,
    ) -> None:  # fmt: skip
        whole = check_parallel(model, options, parallel, context.max_seq_length)
        names = device_names(options, parallel.ranks)
        self._cluster = cluster_for(parallel)
        self._width = parallel.tensor_parallel
        limit_threads()
        self._threads = torch.get_num_threads()
        self._close_group: Callable[[], object] = lambda: None
        origin, merged = origin_of(whole, source, options), adapter_to_merge(whole, source, options)
        self.whole, self.crew = whole, Crew(parallel.ranks, self._cluster)
        try:
            forms, own = origin.forms(), take_seat(names[0], 0)
            self.crew.connect()
            in_cluster = self._cluster is not None
            others = self.crew.answers(
                {
                    rank: self.crew.ask(rank, "sit", device=names[rank], in_cluster=in_cluster)
                    for rank in self.crew.lines
                }
            )
            self.seats = [own, *(Seat(*seat) for seat in others.values())]

            def planner(forms: Forms) -> Any:
                return parallel_planner(whole, forms, adapters, merged, self.seats, options, parallel, context)

            self.plan = accepted(first := planner(forms))
            announce_spill(first, source)
            if isinstance(origin, Checkpoint) and (fetched := origin.fetch()) != forms:
                self.plan = accepted(planner(fetched))
            self._bounds = step_bounds(whole.config, self.plan, context.max_batch_size)
            self.share = Share(whole.config, self.plan.stages[0].blocks, True, self._join())
            self._load(source or whole.lm_head.weight.dtype, options, merged)
        except BaseException:
            self.close()
            raise

    @property
    def micro_batches(self) -> int:
        return max(sum(bool(stage.blocks) for stage in self.plan.stages), 1)

    def _members(self, rank: int) -> list[int]:
        return list(range(rank - rank % self._width, rank - rank % self._width + self._width))

    def _join(self) -> Shard:
        crew, seats, calls = self.crew, self.seats, {}
        # Ranks that it started share its cores. A launcher deals out the cores itself.
        threads = (
            None if self._cluster else max(1, self._threads // max(sum(seat.device == "cpu" for seat in seats), 1))
        )
        for rank in crew.lines:
            members = self._members(rank)
            on_gpus = {
                "members_on_gpus": [seats[member] for member in members],
                "line_on_gpus": [seats[0], seats[rank]],
            }
            settings = {name: on_distinct_gpus(group) for name, group in on_gpus.items()}
            calls[rank] = crew.ask(rank, "join", members=members, threads=threads, **settings)
        try:
            members, on_own_gpus = self._members(0), on_distinct_gpus(seats[: self._width])
            group = crew.meeting.group("stage 0", members, 0, on_gpus=on_own_gpus) if self._width > 1 else None
            for rank, line in crew.lines.items():
                if on_distinct_gpus([seats[0], seats[rank]]):
                    line.gpu = self.plan.root
                    line.gpu_group = crew.meeting.group(f"line {rank}", [0, rank], 0, on_gpus=True)
        except RuntimeError as error:
            raise crew.blame(calls, error) from None
        crew.answers(calls)
        torch.set_num_threads(threads or self._threads)
        if group is not None and not on_own_gpus:
            group = WatchedGroup(group)
            self._close_group = weakref.finalize(self, group.close)
        return Shard(0, self._width, group)

    def _load(self, weights: Source | torch.dtype, options: LoadOptions, merged: Adapter | None) -> None:
        plan, calls = self.plan, {}
        settings = {"precision": options.precision, "quantize": options.quantize}
        adapter = merged and merged.source and merged.source.address
        checkpoint = weights.address if isinstance(weights, Source) else str(weights).removeprefix("torch.")
        for rank in self.crew.lines:
            blocks = plan.stages[rank // self._width].blocks
            calls[rank] = self.crew.ask(
                rank, "load", config=asdict(self.share.model.config), checkpoint=checkpoint, options=settings,
                blocks=[blocks.start, blocks.stop], length=plan.length, pools=plan.pools, bounds=self._bounds,
                adapter=adapter,
            )  # fmt: skip
        self.share.load(weights, options, plan.root, merged, lambda: self.crew.check(calls))
        self.share.model.max_seq_length = plan.length
        self.crew.answers(calls)

    def stages(self, model: GPT, limits: Limits, sampler: Sampler) -> list[Stage]:
        root, own, bounds = self.plan.root, self.plan.stages[0].blocks, self._bounds
        stages: list[Stage] = [BlockStage(model, root, own if self._width == 1 else range(0), bounds, first=True)]
        for index, stage in enumerate(self.plan.stages):
            if stage.blocks and (index or self._width > 1):
                local = None if index else BlockStage(model, root, own, bounds, first=False)
                stages.append(RemoteStage(self.crew, self._members(index * self._width), stage.blocks, root, local))
        return [*stages, HeadStage(model, sampler, bounds._replace(entries=0))]

    def prepare(self, model: GPT, slots: int, added: Mapping[int, Adapter], removed: set[int]) -> Callable[[], None]:
        """As `placement.adapters.prepare`, on every rank."""
        make = prepare(model, slots, {slot: self.share.adapter(adapter) for slot, adapter in added.items()}, removed)
        names = {slot: adapter.source and adapter.source.address for slot, adapter in added.items()}
        self.crew.answers(
            self.crew.ask_all("prepare", slots=slots, added=names, removed=list(removed)), may_refuse=True
        )

        def commit() -> None:
            self.crew.answers(self.crew.ask_all("commit"))
            make()

        return commit

    def close(self) -> None:
        self.crew.close()
        self._close_group()
        torch.set_num_threads(self._threads)
        vars(self).pop("share", None)
