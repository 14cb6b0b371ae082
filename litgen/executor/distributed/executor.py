"""Run a model that is spread over processes. Rank 0 keeps the embedding and the head, and calls the other ranks."""

import weakref
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import asdict

import torch
from torch import Tensor

from litgen.errors import LitgenError
from litgen.executor.base import Capabilities
from litgen.executor.distributed.watchdog import WatchedGroup
from litgen.executor.distributed.worker_group import Launcher, WorkerGroup
from litgen.executor.io import ModelInput
from litgen.executor.local import LORA_OOM_HINT, LocalExecutor
from litgen.executor.pipeline import Pipeline
from litgen.executor.sampler import Sampler
from litgen.executor.stages import BlockStage, HeadStage, Stage
from litgen.loader.load import LoadedShard, load_stages, plan_and_download
from litgen.loader.resolve import ResolvedModel
from litgen.lora.apply import prepare_lora
from litgen.lora.reader import Adapter
from litgen.model.tensor_parallel import TPGroup
from litgen.ops.batch import pack, shapes_of
from litgen.ops.memory import writing_weights
from litgen.ops.streams import wait_for_queued
from litgen.planner.budgets import DeviceInfo, query_rank
from litgen.planner.plan import Plan
from litgen.planner.topology import distributed_topology, rank_device_names


def on_distinct_gpus(ranks: Sequence[DeviceInfo]) -> bool:
    """Tell whether NCCL can join these ranks. It refuses two on one card."""
    are_gpus = all(info.device.startswith("cuda") for info in ranks)
    return are_gpus and len({info.pool for info in ranks}) == len(ranks)


class RemoteStage:
    """Blocks that other ranks hold. Under tensor parallelism, the first stage also has a `local` part."""

    def __init__(
        self, workers: WorkerGroup, ranks: range, blocks: range, device: torch.device, local: BlockStage | None
    ) -> None:
        self.name = f"blocks {blocks[0]}-{blocks[-1]} in rank {', '.join(map(str, ranks))}"
        self.device = device
        self._workers = workers
        self._ranks = ranks
        self._local = local

    def run(self, model_input: ModelInput, x: Tensor | None) -> Tensor:
        assert x is not None
        wait_for_queued(self.device)
        metadata = torch.from_numpy(pack(model_input.metadata))
        shapes = shapes_of(model_input.metadata)
        calls = {rank: self._workers.rpc(rank, "step", x, metadata, shapes=shapes) for rank in self._ranks if rank}
        if self._local is None:
            return self._workers.gather(calls)[self._ranks[0]].to(self.device)
        try:
            out = self._local.run(model_input, x)
        except Exception as error:
            raise self._workers.attribute_failure(calls, error) from None
        self._workers.gather(calls)
        return out


class DistributedExecutor(LocalExecutor):
    """Starts the ranks, plans for them and has each load its part. Rank r belongs to stage r // tensor_parallel."""

    def __init__(self, resolved: ResolvedModel, sampler: Sampler, launcher: Launcher) -> None:
        device_names = rank_device_names(resolved.model, resolved.options)
        self._tp_size = resolved.options.parallel.tensor_parallel
        self._own_num_threads = torch.get_num_threads()
        self._close_tp_group: Callable[[], object] = lambda: None
        self.workers = WorkerGroup(launcher)
        try:
            ranks = self._init_devices(device_names)
            plan = plan_and_download(resolved, distributed_topology(ranks, resolved.options))
            self._shard = self._load(resolved, plan, self._init_groups(ranks, plan))
            super().__init__(self._shard.model.require_native("processes").eval(), plan, sampler)
        except BaseException:
            self._stop_workers()
            raise

    def check_health(self) -> None:
        self.workers.check_health()

    def reset_after_fork(self) -> str | None:
        return "its worker processes answer only to the parent"

    def _stage_ranks(self, stage: int) -> range:
        return range(stage * self._tp_size, (stage + 1) * self._tp_size)

    def _init_devices(self, names: Sequence[str | None]) -> list[DeviceInfo]:
        workers = self.workers
        own = query_rank(names[0], 0)
        workers.connect()
        in_cluster = workers.launcher.is_external
        calls = {
            rank: workers.rpc(rank, "init_device", name=names[rank], in_cluster=in_cluster) for rank in workers.channels
        }
        return [own, *(DeviceInfo(*fields) for fields in workers.gather(calls).values())]

    def _init_groups(self, ranks: Sequence[DeviceInfo], plan: Plan) -> TPGroup:
        """Form each stage's process group, and NCCL links between rank 0 and the ranks on other cards."""
        workers = self.workers
        num_threads = None  # a cluster deals out the cores itself
        if not workers.launcher.is_external:
            num_on_cpu = sum(info.device == "cpu" for info in ranks)
            num_threads = max(1, self._own_num_threads // max(num_on_cpu, 1))
        calls = {}
        for rank in workers.channels:
            members = self._stage_ranks(rank // self._tp_size)
            calls[rank] = workers.rpc(
                rank,
                "init_groups",
                members=list(members),
                members_on_gpus=on_distinct_gpus([ranks[member] for member in members]),
                channel_on_gpus=on_distinct_gpus([ranks[0], ranks[rank]]),
                num_threads=num_threads,
            )
        on_gpus = on_distinct_gpus(ranks[: self._tp_size])
        group = None
        try:
            if self._tp_size > 1:
                group = workers.rendezvous.group("stage 0", self._stage_ranks(0), 0, on_gpus=on_gpus)
            for rank, channel in workers.channels.items():
                if on_distinct_gpus([ranks[0], ranks[rank]]):
                    channel.gpu = plan.root
                    channel.gpu_group = workers.rendezvous.group(f"line {rank}", [0, rank], 0, on_gpus=True)
        except RuntimeError as error:
            raise workers.attribute_failure(calls, error) from None
        workers.gather(calls)
        torch.set_num_threads(num_threads or self._own_num_threads)
        if group is not None and not on_gpus:
            group = WatchedGroup(group)
            self._close_tp_group = weakref.finalize(self, group.close)
        return TPGroup(0, self._tp_size, group)

    def _load(self, resolved: ResolvedModel, plan: Plan, tp_group: TPGroup) -> LoadedShard:
        resolved.merged_adapter  # noqa: B018  # its errors are the user's, and no rank's
        calls = self.workers.rpc_all(
            "load",
            config=asdict(resolved.model.config),
            dtype=str(next(resolved.model.module.parameters()).dtype).removeprefix("torch."),
            source=None if resolved.source is None else resolved.source.to_json(),
            options=resolved.options.to_json(),
            plan=plan.to_json(),
        )
        shard = load_stages(
            resolved, plan, [0], tp_group=tp_group, check_health=lambda: self.workers.check_health(calls)
        )
        self.workers.gather(calls)
        return shard

    def _recorded_capabilities(self) -> Capabilities:
        num_busy_stages = sum(bool(stage.blocks) for stage in self.plan.stages)
        return Capabilities(max_batch_tokens=self.plan.max_batch_shape.num_tokens, num_micro_batches=num_busy_stages)

    def _recorded_pipeline(self) -> Pipeline:
        root = self.plan.root
        max_shape = self.plan.max_batch_shape
        # With tensor parallelism, rank 0's blocks run in step with the other ranks', after the embedding is sent.
        with_embedding = self.plan.stages[0].blocks if self._tp_size == 1 else range(0)
        stages: list[Stage] = [BlockStage(self.model, root, with_embedding, max_shape, embeds=True)]
        for index, stage in enumerate(self.plan.stages):
            if stage.blocks and (index or self._tp_size > 1):
                local = None if index else BlockStage(self.model, root, stage.blocks, max_shape, embeds=False)
                stages.append(RemoteStage(self.workers, self._stage_ranks(index), stage.blocks, root, local))
        stages.append(HeadStage(self.model, self._sampler, max_shape))
        return Pipeline(stages, threads=True)

    def _eager_pipeline(self) -> Pipeline:
        raise LitgenError("Hooks and modules of your own cannot run on a model that is split over processes.")

    def _change_lora(self, num_lora_ids: int, added: Mapping[int, Adapter], removed: Set[int]) -> None:
        """Prepare on every rank before any commits, so that a refusal changes nothing."""
        with writing_weights(LORA_OOM_HINT):
            own = {lora_id: self._shard.adapter(adapter) for lora_id, adapter in added.items()}
            commit = prepare_lora(self.model, num_lora_ids, own, removed)
        sources = {lora_id: adapter.source and adapter.source.to_json() for lora_id, adapter in added.items()}
        calls = self.workers.rpc_all("prepare_lora", num_lora_ids=num_lora_ids, added=sources, removed=list(removed))
        self.workers.gather(calls, may_refuse=True)
        self.workers.gather(self.workers.rpc_all("commit_lora"))
        commit()

    def _release(self) -> None:
        self._stop_workers()
        del self._shard

    def _stop_workers(self) -> None:
        self.workers.close()
        self._close_tp_group()
        torch.set_num_threads(self._own_num_threads)
