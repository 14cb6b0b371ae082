"""A rank other than the first: it holds one stage, or one part of it, and answers the first rank's messages."""

import os
import sys
import threading
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from litgen.cluster import Cluster
from litgen.errors import LitgenError
from litgen.executor.distributed.channel import ChannelError, Message, RpcChannel
from litgen.executor.distributed.device_info import query_device
from litgen.executor.distributed.rendezvous import Rendezvous
from litgen.executor.distributed.watchdog import WatchedGroup
from litgen.executor.stages import BlockStage
from litgen.loader.load import adapter_to_merge, resize_for_adapter
from litgen.loader.shard import ModelShard
from litgen.loader.threads import limit_threads
from litgen.lora.apply import prepare
from litgen.lora.reader import read_adapter
from litgen.model import Config
from litgen.model.tensor_parallel import TPGroup
from litgen.ops.batch import AttentionMetadata, MaxBatchShape, unpack
from litgen.ops.memory import OOM_HINT, memory_errors, peak_memory
from litgen.ops.streams import Stream
from litgen.options import LoadOptions
from litgen.source import Source


@dataclass
class _Step:
    layout: AttentionMetadata[Any]


class Worker:
    """Each public method is a command. Its arguments come as JSON, and it may return some."""

    def __init__(self, rendezvous: Rendezvous, line: RpcChannel, rank: int, local_rank: int) -> None:
        self._meeting, self._line, self._rank, self._local_rank = rendezvous, line, rank, local_rank
        self._stage: BlockStage | None = None
        self.watched_group: WatchedGroup | None = None
        self._make: Callable[[], None] = lambda: None

    def sit(self, device: str | None, in_cluster: bool) -> Any:
        limit_threads()
        seat = query_device(device, self._local_rank, in_cluster=in_cluster)
        self._device = self._line.gpu = torch.device(seat.device)
        if self._device.type == "cuda":
            torch.cuda.set_device(self._device)
        return seat

    def join(self, members: list[int], members_on_gpus: bool, line_on_gpus: bool, threads: int | None) -> None:
        torch.set_num_threads(threads or torch.get_num_threads())
        group = (
            self._meeting.group(f"stage {members[0]}", members, self._rank, on_gpus=members_on_gpus)
            if members[1:]
            else None
        )
        if group is not None and not members_on_gpus:
            # While rank 0 is paused, it neither does its own part of a step nor tells the other members to do theirs.
            group = self.watched_group = WatchedGroup(group, is_excused=lambda: self._line.is_peer_stalled)
        self._shard = TPGroup(members.index(self._rank), len(members), group)
        if line_on_gpus:
            self._line.gpu_group = self._meeting.group(f"line {self._rank}", [0, self._rank], self._rank, on_gpus=True)

    def load(
        self, config: dict[str, Any], checkpoint: list[Any] | str, options: dict[str, Any], blocks: list[int],
        length: int, pools: dict[str, int], bounds: list[int], adapter: list[Any] | None,
    ) -> None:  # fmt: skip
        """`checkpoint` is a source's address, or the dtype for random weights."""
        weights = Source(*checkpoint) if isinstance(checkpoint, list) else getattr(torch, checkpoint)
        if adapter is not None:
            weights = weights.with_adapter(Source(*adapter))
        self._source, self._bounds = weights if isinstance(weights, Source) else None, MaxBatchShape(*bounds)
        self._share = share = ModelShard(Config(**config), range(*blocks), False, self._shard)
        loading = LoadOptions(**options)
        resize_for_adapter(share.whole, self._source)
        merged = adapter_to_merge(share.whole, self._source, loading)
        share.load(weights, loading, self._device, merged)
        share.model.max_seq_length = length
        share.model.acquire_kv_cache(self, pools)
        self._lane = Stream(self._device)

    def prepare(self, slots: int, added: dict[str, list[Any]], removed: list[int]) -> None:
        share = self._share
        adapters = {
            int(slot): share.adapter(read_adapter(share.whole, self._source, Source(*address)))
            for slot, address in added.items()
        }
        self._make = prepare(share.model, slots, adapters, set(removed))

    def commit(self) -> None:
        self._make()
        self._stage = None  # its recordings are out of date

    def memory(self) -> dict[str, int]:
        return peak_memory([self._device])

    def step(self, x: Tensor, packed: Tensor, shapes: list[list[int]]) -> Tensor | None:
        if self._stage is None:
            self._stage = BlockStage(self._share.model, self._device, self._share.blocks, self._bounds, first=False)
        step: Any = _Step(AttentionMetadata(*(view.numpy() for view in unpack(packed, shapes))))
        x = x.to(self._device)
        with self._lane.after(Stream(self._device, own_stream=False).record_event()):
            out = self._stage.run(step, x)
        self._lane.record_event().synchronize()
        return None if self._shard.rank else out


def _answer(worker: Worker, message: Message, tensors: list[Tensor]) -> tuple[Message, list[Tensor]]:
    try:
        with torch.no_grad(), memory_errors(OOM_HINT):
            result = getattr(worker, message.pop("command"))(*tensors, **message)
    except Exception as error:
        if not isinstance(error, LitgenError | RuntimeError | OSError):
            traceback.print_exc()
        return {"error": " ".join(str(error).split()), "is_refusal": isinstance(error, LitgenError)}, []
    return ({}, [result]) if isinstance(result, Tensor) else ({"result": result}, [])


def serve(rendezvous: Rendezvous, rank: int, local_rank: int, *, patient: bool) -> None:
    """Until the first rank says to stop."""
    rendezvous.store.set(f"started {rank}", "")
    rendezvous.store.wait(["all started"])
    line = RpcChannel(rendezvous.group(f"line {rank}", [0, rank], rank), patient=patient)
    worker = Worker(rendezvous, line, rank, local_rank)
    try:
        while (received := line.receive())[0]["command"] != "stop":
            line.send(*_answer(worker, *received))
    except ChannelError as error:
        raise LitgenError(f"Rank 0 {error}, so rank {rank} stops.") from None
    finally:
        line.close()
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
