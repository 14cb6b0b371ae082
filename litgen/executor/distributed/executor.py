"""Run a model that is spread over processes. Rank 0 keeps the embedding and the head, and calls the other ranks."""

from collections.abc import Mapping, Sequence, Set
from dataclasses import asdict

import torch

from litgen.errors import LitgenError
from litgen.executor.base import Capabilities, StageStats
from litgen.executor.distributed.communicator import plan_groups
from litgen.executor.distributed.ring import ReceiveStage, Ring, SendStage
from litgen.executor.distributed.worker import activation_dtype, dtype_name
from litgen.executor.distributed.worker_group import Launcher, WorkerGroup
from litgen.executor.local import LORA_OOM_HINT, LocalExecutor
from litgen.executor.pipeline import Pipeline
from litgen.executor.sampler import Sampler
from litgen.executor.stages import BlockStage, HeadStage, Stage
from litgen.loader.load import load_stages, plan_and_download
from litgen.loader.resolve import ResolvedModel
from litgen.lora.apply import prepare_lora
from litgen.lora.reader import Adapter
from litgen.ops.memory import writing_weights
from litgen.planner.budgets import DeviceInfo, query_rank
from litgen.planner.plan import Plan
from litgen.planner.topology import distributed_topology, rank_device_names


class DistributedExecutor(LocalExecutor):
    """Starts the ranks, plans for them and has each load its part. Rank r belongs to stage r // tensor_parallel."""

    def __init__(self, resolved: ResolvedModel, sampler: Sampler, launcher: Launcher) -> None:
        device_names = rank_device_names(resolved.model, resolved.options)
        self._tp_size = resolved.options.parallel.tensor_parallel
        self._own_num_threads = torch.get_num_threads()
        self.workers = WorkerGroup(launcher)
        try:
            ranks = self._init_devices(device_names)
            self._init_groups(ranks)
            ranks = self._query_memory(ranks[0].device)  # now that NCCL has its buffers
            plan = plan_and_download(resolved, distributed_topology(ranks, resolved.options))
            self._ring = Ring(self.workers, plan, self._load(resolved, plan), resolved.model.config.n_embd)
            super().__init__(self._shard.model.require_native("processes").eval(), plan, sampler)
        except BaseException:
            self._stop_workers()
            raise

    def check_health(self) -> None:
        self.workers.check_health()

    def reset_after_fork(self) -> str | None:
        return "its worker processes answer only to the parent"

    def stats(self) -> list[StageStats]:
        own = super().stats()
        if not own:  # there has been no step
            return own
        return [own[0], *self._ring.stats(), own[-1]]

    def _init_devices(self, names: Sequence[str | None]) -> list[DeviceInfo]:
        workers = self.workers
        own = query_rank(names[0], 0)
        workers.connect()
        in_cluster = workers.launcher.is_external
        calls = {
            rank: workers.rpc(rank, "init_device", name=names[rank], in_cluster=in_cluster) for rank in workers.channels
        }
        return [own, *(DeviceInfo(*fields) for fields in workers.gather(calls).values())]

    def _init_groups(self, ranks: Sequence[DeviceInfo]) -> None:
        """Form the process groups, and share out this host's cores unless a cluster does."""
        num_threads = None
        if not self.workers.launcher.is_external:
            num_on_cpu = sum(info.device == "cpu" for info in ranks)
            num_threads = max(1, self._own_num_threads // max(num_on_cpu, 1))
            torch.set_num_threads(num_threads)
        self.workers.init_groups(plan_groups(ranks, self._tp_size), torch.device(ranks[0].device), num_threads)

    def _query_memory(self, own_device: str) -> list[DeviceInfo]:
        others = self.workers.gather(self.workers.rpc_all("query_memory"))
        return [query_rank(own_device, 0), *(DeviceInfo(*fields) for fields in others.values())]

    def _load(self, resolved: ResolvedModel, plan: Plan) -> dict[int, torch.dtype]:
        """Load every rank's part, and return the dtype of the activations of each that has blocks."""
        workers = self.workers
        resolved.merged_adapter  # noqa: B018  # its errors are the user's, and no rank's
        calls = workers.rpc_all(
            "load",
            config=asdict(resolved.model.config),
            dtype=dtype_name(next(resolved.model.module.parameters()).dtype),
            source=None if resolved.source is None else resolved.source.to_json(),
            options=resolved.options.to_json(),
            plan=plan.to_json(),
        )
        self._shard = load_stages(
            resolved, plan, [0], tp_group=workers.communicator.tp, check_health=workers.check_health
        )
        dtypes = {rank: getattr(torch, name) for rank, name in workers.gather(calls).items() if name is not None}
        own_dtype = activation_dtype(self._shard.model.require_native("processes"), plan.stages[0].blocks)
        if own_dtype is not None:
            dtypes[0] = own_dtype
        return dtypes

    def _recorded_capabilities(self) -> Capabilities:
        num_busy_stages = sum(bool(stage.blocks) for stage in self.plan.stages)
        return Capabilities(max_batch_tokens=self.plan.max_batch_shape.num_tokens, num_micro_batches=num_busy_stages)

    def _recorded_pipeline(self) -> Pipeline:
        self._ring.reset()
        root = self.plan.root
        max_shape = self.plan.max_batch_shape
        blocks = self.plan.stages[0].blocks
        own_blocks = None
        if self._tp_size > 1 and blocks:  # they run in step with the other ranks', once those have the embedding
            own_blocks = BlockStage(self.model, root, blocks, max_shape, embeds=False)
            blocks = range(0)
        stages: list[Stage] = [
            BlockStage(self.model, root, blocks, max_shape, embeds=True),
            SendStage(self._ring, root, own_blocks),
            ReceiveStage(self._ring, root),
            HeadStage(self.model, self._sampler, max_shape),
        ]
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
        for rank, refusal in self.workers.gather(calls).items():
            if refusal is not None:
                raise LitgenError(f"Rank {rank} failed: {refusal}")
        self.workers.gather(self.workers.rpc_all("commit_lora"))
        commit()

    def _release(self) -> None:
        self._stop_workers()
        del self._shard
        del self._ring

    def _stop_workers(self) -> None:
        self.workers.close()
        torch.set_num_threads(self._own_num_threads)
