"""A model spread over processes: the first rank's own share, and stages that stand for the others'."""

import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor

from litgen import cluster
from litgen.engine.scheduled import Step
from litgen.engine.scheduler import Limits
from litgen.errors import LitgenError
from litgen.executor.distributed.device_info import (
    DeviceInfo,
    check_parallel,
    device_names,
    on_distinct_gpus,
    parallel_planner,
    query_device,
)
from litgen.executor.distributed.watchdog import WatchedGroup
from litgen.executor.distributed.worker import serve_in_cluster
from litgen.executor.distributed.worker_group import WorkerGroup
from litgen.executor.sampler import Sampler
from litgen.executor.stages import BlockStage, HeadStage, Stage
from litgen.loader.load import accepted, adapter_to_merge, announce_spill, origin_of
from litgen.loader.loaders import Checkpoint
from litgen.loader.shard import ModelShard
from litgen.loader.threads import limit_threads
from litgen.lora.apply import prepare
from litgen.lora.reader import Adapter
from litgen.model import GPT
from litgen.model.decoder import Decoder
from litgen.model.tensor_parallel import TPGroup
from litgen.ops.batch import pack, shapes_of
from litgen.ops.streams import wait_for_queued
from litgen.options import ContextOptions, LoadOptions, ParallelOptions
from litgen.planner.memory_estimate import step_bounds
from litgen.planner.weight_spec import WeightSpecs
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
        if not WorkerGroup.has_met_cluster:
            workers = WorkerGroup(parallel.ranks, found)
            workers.connect()
            workers.close()


class RemoteStage:
    """Blocks that other ranks hold. Under tensor parallelism, the first stage also has a `local` part."""

    def __init__(
        self, workers: WorkerGroup, ranks: Sequence[int], blocks: range, device: torch.device, local: Stage | None
    ) -> None:
        self._crew, self._ranks, self._local, self.device = workers, ranks, local, device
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
        self.whole, self.workers = whole, WorkerGroup(parallel.ranks, self._cluster)
        try:
            forms, own = origin.forms(), query_device(names[0], 0)
            self.workers.connect()
            in_cluster = self._cluster is not None
            others = self.workers.answers(
                {
                    rank: self.workers.ask(rank, "sit", device=names[rank], in_cluster=in_cluster)
                    for rank in self.workers.lines
                }
            )
            self.seats = [own, *(DeviceInfo(*seat) for seat in others.values())]

            def planner(forms: WeightSpecs) -> Any:
                return parallel_planner(whole, forms, adapters, merged, self.seats, options, parallel, context)

            self.plan = accepted(first := planner(forms))
            announce_spill(first, source)
            if isinstance(origin, Checkpoint) and (fetched := origin.fetch()) != forms:
                self.plan = accepted(planner(fetched))
            self._bounds = step_bounds(whole.config, self.plan, context.max_batch_size)
            self.share = ModelShard(whole.config, self.plan.stages[0].blocks, True, self._join())
            self._load(source or whole.lm_head.weight.dtype, options, merged)
        except BaseException:
            self.close()
            raise

    @property
    def micro_batches(self) -> int:
        return max(sum(bool(stage.blocks) for stage in self.plan.stages), 1)

    def _members(self, rank: int) -> list[int]:
        return list(range(rank - rank % self._width, rank - rank % self._width + self._width))

    def _join(self) -> TPGroup:
        workers, seats, calls = self.workers, self.seats, {}
        # Ranks that it started share its cores. A launcher deals out the cores itself.
        threads = (
            None if self._cluster else max(1, self._threads // max(sum(seat.device == "cpu" for seat in seats), 1))
        )
        for rank in workers.lines:
            members = self._members(rank)
            on_gpus = {
                "members_on_gpus": [seats[member] for member in members],
                "line_on_gpus": [seats[0], seats[rank]],
            }
            settings = {name: on_distinct_gpus(group) for name, group in on_gpus.items()}
            calls[rank] = workers.ask(rank, "join", members=members, threads=threads, **settings)
        try:
            members, on_own_gpus = self._members(0), on_distinct_gpus(seats[: self._width])
            group = workers.rendezvous.group("stage 0", members, 0, on_gpus=on_own_gpus) if self._width > 1 else None
            for rank, line in workers.lines.items():
                if on_distinct_gpus([seats[0], seats[rank]]):
                    line.gpu = self.plan.root
                    line.gpu_group = workers.rendezvous.group(f"line {rank}", [0, rank], 0, on_gpus=True)
        except RuntimeError as error:
            raise workers.blame(calls, error) from None
        workers.answers(calls)
        torch.set_num_threads(threads or self._threads)
        if group is not None and not on_own_gpus:
            group = WatchedGroup(group)
            self._close_group = weakref.finalize(self, group.close)
        return TPGroup(0, self._width, group)

    def _load(self, weights: Source | torch.dtype, options: LoadOptions, merged: Adapter | None) -> None:
        plan, calls = self.plan, {}
        settings = {"precision": options.precision, "quantize": options.quantize}
        adapter = merged and merged.source and merged.source.address
        checkpoint = weights.address if isinstance(weights, Source) else str(weights).removeprefix("torch.")
        for rank in self.workers.lines:
            blocks = plan.stages[rank // self._width].blocks
            calls[rank] = self.workers.ask(
                rank, "load", config=asdict(self.share.model.config), checkpoint=checkpoint, options=settings,
                blocks=[blocks.start, blocks.stop], length=plan.length, pools=plan.pools, bounds=self._bounds,
                adapter=adapter,
            )  # fmt: skip
        self.share.load(weights, options, plan.root, merged, lambda: self.workers.check(calls))
        self.share.model.max_seq_length = plan.length
        self.workers.answers(calls)

    def stages(self, model: GPT, limits: Limits, sampler: Sampler) -> list[Stage]:
        root, own, bounds = self.plan.root, self.plan.stages[0].blocks, self._bounds
        stages: list[Stage] = [BlockStage(model, root, own if self._width == 1 else range(0), bounds, first=True)]
        for index, stage in enumerate(self.plan.stages):
            if stage.blocks and (index or self._width > 1):
                local = None if index else BlockStage(model, root, own, bounds, first=False)
                stages.append(RemoteStage(self.workers, self._members(index * self._width), stage.blocks, root, local))
        return [*stages, HeadStage(model, sampler, bounds._replace(num_page_entries=0))]

    def prepare(self, model: GPT, slots: int, added: Mapping[int, Adapter], removed: set[int]) -> Callable[[], None]:
        """As `placement.adapters.prepare`, on every rank."""
        make = prepare(model, slots, {slot: self.share.adapter(adapter) for slot, adapter in added.items()}, removed)
        names = {slot: adapter.source and adapter.source.address for slot, adapter in added.items()}
        self.workers.answers(
            self.workers.ask_all("prepare", slots=slots, added=names, removed=list(removed)), may_refuse=True
        )

        def commit() -> None:
            self.workers.answers(self.workers.ask_all("commit"))
            make()

        return commit

    def close(self) -> None:
        self.workers.close()
        self._close_group()
        torch.set_num_threads(self._threads)
        vars(self).pop("share", None)
