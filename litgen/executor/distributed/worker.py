"""A rank other than the first: it holds one stage, or one part of it, and answers the first rank's messages."""

import os
import sys
import threading
import traceback
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from litgen.cluster import Cluster
from litgen.errors import LitgenError
from litgen.executor.distributed.channel import ChannelError, Message, RpcChannel
from litgen.executor.distributed.rendezvous import Rendezvous
from litgen.executor.distributed.watchdog import WatchedGroup
from litgen.executor.io import ModelInput
from litgen.executor.stages import BlockStage
from litgen.loader.load import load_stages
from litgen.loader.resolve import ResolvedModel
from litgen.loader.threads import limit_threads
from litgen.lora.apply import prepare_lora
from litgen.lora.reader import read_adapter
from litgen.model import GPT, Config
from litgen.model.tensor_parallel import TPGroup
from litgen.ops.batch import AttentionMetadata, unpack
from litgen.ops.memory import OOM_HINT, memory_errors, peak_memory
from litgen.ops.streams import Stream
from litgen.options import LLMOptions
from litgen.planner.budgets import DeviceInfo, query_rank
from litgen.planner.plan import Plan
from litgen.source import Source

Json = dict[str, Any]


class Worker:
    """Each public method is a command, listed in the order of their first calls. Arguments and results are JSON."""

    def __init__(self, rendezvous: Rendezvous, channel: RpcChannel, rank: int, local_rank: int) -> None:
        self._rendezvous = rendezvous
        self._channel = channel
        self._rank = rank
        self._local_rank = local_rank
        self._stage: BlockStage | None = None
        self._commit_lora: Callable[[], None] = lambda: None
        self.watched_group: WatchedGroup | None = None

    def init_device(self, name: str | None, in_cluster: bool) -> DeviceInfo:
        limit_threads()
        info = query_rank(name, self._local_rank, in_cluster=in_cluster)
        self._device = torch.device(info.device)
        self._channel.gpu = self._device
        if self._device.type == "cuda":
            torch.cuda.set_device(self._device)
        return info

    def init_groups(
        self, members: list[int], members_on_gpus: bool, channel_on_gpus: bool, num_threads: int | None
    ) -> None:
        torch.set_num_threads(num_threads or torch.get_num_threads())
        group = None
        if len(members) > 1:
            group = self._rendezvous.group(f"stage {members[0]}", members, self._rank, on_gpus=members_on_gpus)
        if group is not None and not members_on_gpus:
            # While rank 0 is paused, it neither does its own part of a step nor tells the other members to do theirs.
            self.watched_group = WatchedGroup(group, is_excused=lambda: self._channel.is_peer_stalled)
            group = self.watched_group
        self._tp_group = TPGroup(members.index(self._rank), len(members), group)
        if channel_on_gpus:
            pair = [0, self._rank]
            self._channel.gpu_group = self._rendezvous.group(f"line {self._rank}", pair, self._rank, on_gpus=True)

    def load(self, config: Json, dtype: str, source: Json | None, options: Json, plan: Json) -> None:
        """Load this rank's part of its stage. With no `source`, the weights are random, in `dtype`."""
        with torch.device("meta"):
            model = GPT(Config(**config)).to(getattr(torch, dtype)).eval()
        checkpoint = None if source is None else Source.from_json(source)
        self._resolved = ResolvedModel(model, checkpoint, LLMOptions.from_dict(options))
        self._resolved.loader.download()
        self._plan = Plan.from_json(plan)
        index = self._rank // self._tp_group.ranks
        self._blocks = self._plan.stages[index].blocks
        self._shard = load_stages(self._resolved, self._plan, [index], tp_group=self._tp_group, device=self._device)
        self._model = self._shard.model.require_native("processes")
        self._model.acquire_kv_cache(self, self._plan.num_pages)
        self._resolved.release_adapters()
        self._stream = Stream(self._device)

    def prepare_lora(self, num_lora_ids: int, added: dict[str, Json], removed: list[int]) -> None:
        adapters = {}
        for lora_id, source in added.items():
            whole = read_adapter(self._resolved.model, self._resolved.source, Source.from_json(source))
            adapters[int(lora_id)] = self._shard.adapter(whole)
        self._commit_lora = prepare_lora(self._model, num_lora_ids, adapters, set(removed))

    def commit_lora(self) -> None:
        self._commit_lora()
        self._stage = None  # its recordings are out of date

    def step(self, x: Tensor, metadata: Tensor, shapes: list[list[int]]) -> Tensor | None:
        """Run this rank's blocks. Of a stage's ranks, which all have the same result, only the first returns it."""
        if self._stage is None:
            self._stage = BlockStage(self._model, self._device, self._blocks, self._plan.max_batch_shape, embeds=False)
        arrays = AttentionMetadata(*(view.numpy() for view in unpack(metadata, shapes)))
        model_input = ModelInput(token_ids=np.empty(0, np.int32), metadata=arrays)
        x = x.to(self._device)
        with self._stream.after(Stream(self._device, own_stream=False).record_event()):
            out = self._stage.run(model_input, x)
        self._stream.record_event().synchronize()
        return out if self._tp_group.rank == 0 else None

    def peak_memory(self) -> dict[str, int]:
        return peak_memory([self._device])


def _answer(worker: Worker, message: Message, tensors: list[Tensor]) -> tuple[Message, list[Tensor]]:
    try:
        with torch.no_grad(), memory_errors(OOM_HINT):
            result = getattr(worker, message.pop("command"))(*tensors, **message)
    except Exception as error:
        if not isinstance(error, LitgenError | RuntimeError | OSError):
            traceback.print_exc()
        return {"error": " ".join(str(error).split()), "is_user_error": isinstance(error, LitgenError)}, []
    return ({}, [result]) if isinstance(result, Tensor) else ({"result": result}, [])


def serve(rendezvous: Rendezvous, rank: int, local_rank: int, *, patient: bool) -> None:
    """Until the first rank says to stop."""
    rendezvous.store.set(f"started {rank}", "")
    rendezvous.store.wait(["all started"])
    channel = RpcChannel(rendezvous.group(f"line {rank}", [0, rank], rank), patient=patient)
    worker = Worker(rendezvous, channel, rank, local_rank)
    try:
        while (received := channel.receive())[0]["command"] != "stop":
            channel.send(*_answer(worker, *received))
    except ChannelError as error:
        raise LitgenError(f"Rank 0 {error}, so rank {rank} stops.") from None
    finally:
        channel.close()
        if worker.watched_group is not None:
            worker.watched_group.close()


def serve_in_cluster(cluster: Cluster) -> None:
    try:
        serve(Rendezvous.of_cluster(cluster), cluster.rank, cluster.local_rank, patient=False)
    except RuntimeError as error:
        raise LitgenError(f"Rank {cluster.rank} did not hear from rank 0: {str(error).partition(chr(10))[0]}") from None


def main() -> None:
    """A worker that the first rank started on its own host. It ends when its stdin does, however its parent dies."""
    threading.Thread(target=lambda: (os.read(0, 1), os._exit(0)), daemon=True).start()
    try:
        serve(Rendezvous.on_this_host(sys.argv[1]), int(sys.argv[2]), int(sys.argv[2]), patient=True)
    except LitgenError:
        os._exit(1)
    os._exit(0)
