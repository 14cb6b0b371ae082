"""A rank other than the first: it holds one stage, or one part of it, and answers the first rank's messages."""

import os
import sys
import threading
import traceback
from collections.abc import Callable
from functools import partial

import numpy as np
import torch

from litgen.cluster import Cluster
from litgen.errors import LitgenError
from litgen.executor.distributed.channel import ChannelError, Json, RpcChannel
from litgen.executor.distributed.communicator import Communicator, GroupSpec, SilenceError
from litgen.executor.distributed.groups import GroupError
from litgen.executor.distributed.rendezvous import Rendezvous, first_line
from litgen.executor.io import ModelInput
from litgen.executor.stages import BlockStage
from litgen.loader.load import load_stages
from litgen.loader.resolve import ResolvedModel
from litgen.loader.threads import limit_threads
from litgen.lora.apply import prepare_lora
from litgen.lora.reader import read_adapter
from litgen.model import GPT, Config, carried
from litgen.ops.batch import AttentionMetadata, unpack
from litgen.ops.memory import OOM_HINT, compute_dtype, memory_errors, peak_memory
from litgen.ops.streams import Stream, wait_for_queued
from litgen.options import LLMOptions
from litgen.planner.budgets import DeviceInfo, query_rank
from litgen.planner.plan import Plan
from litgen.source import Source


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def activation_dtype(model: GPT, blocks: range) -> torch.dtype | None:
    """Return the dtype that these loaded blocks compute in, or `None` if there are none."""
    if not blocks:
        return None
    weight = next(model.blocks[blocks[0]].parameters())
    return compute_dtype(weight.device, weight.dtype)


class Worker:
    """Each public method is a command, listed in the order of their first calls. Arguments and results are JSON."""

    def __init__(self, rendezvous: Rendezvous, communicator: Communicator, local_rank: int) -> None:
        self._rendezvous = rendezvous
        self._communicator = communicator
        self._local_rank = local_rank
        self._stage: BlockStage | None = None
        self._commit_lora: Callable[[], None] = lambda: None

    def init_device(self, name: str | None, in_cluster: bool) -> DeviceInfo:
        limit_threads()
        info = query_rank(name, self._local_rank, in_cluster=in_cluster)
        self._device = torch.device(info.device)
        return info

    def init_groups(self, specs: list[tuple[list[int], bool, bool]], num_threads: int | None) -> None:
        if num_threads is not None:
            torch.set_num_threads(num_threads)
        self._communicator.connect(self._rendezvous, [GroupSpec(*spec) for spec in specs], self._device)

    def query_memory(self) -> DeviceInfo:
        return query_rank(str(self._device), self._local_rank)

    def load(self, *, config: Json, dtype: str, source: Json | None, options: Json, plan: Json) -> str | None:
        """Load this rank's part of its stage, and name the dtype of its activations if it has blocks.

        With no `source`, the weights are random, in `dtype`.
        """
        with torch.device("meta"):
            model = GPT(Config(**config)).to(getattr(torch, dtype)).eval()
        checkpoint = None if source is None else Source.from_json(source)
        self._resolved = ResolvedModel(model, checkpoint, LLMOptions.from_dict(options))
        self._resolved.loader.download()
        self._plan = Plan.from_json(plan)
        tp = self._communicator.tp
        index = self._communicator.rank // tp.ranks
        self._blocks = self._plan.stages[index].blocks
        self._shard = load_stages(self._resolved, self._plan, [index], tp_group=tp, device=self._device)
        self._model = self._shard.model.require_native("processes")
        self._model.acquire_kv_cache(self, self._plan.num_pages)
        carried_widths = carried.needed_by(self._model.blocks[self._blocks.start :])
        self._input_width = self._model.config.n_embd + sum(carried_widths.values())
        self._resolved.release_adapters()
        self._stream = Stream(self._device)
        self._dtype = activation_dtype(self._model, self._blocks)
        return None if self._dtype is None else dtype_name(self._dtype)

    def prepare_lora(self, num_lora_ids: int, added: dict[str, Json], removed: list[int]) -> str | None:
        """Get ready to change adapters. If that cannot be done, say why, and stay as before."""
        try:
            with memory_errors(OOM_HINT):
                adapters = {}
                for lora_id, source in added.items():
                    whole = read_adapter(self._resolved.model, self._resolved.source, Source.from_json(source))
                    adapters[int(lora_id)] = self._shard.adapter(whole)
                self._commit_lora = prepare_lora(self._model, num_lora_ids, adapters, set(removed))
        except LitgenError as error:
            return _one_line(error)
        return None

    def commit_lora(self) -> None:
        self._commit_lora()
        self._stage = None  # its recordings are out of date

    def step(self, packed: bytearray, shapes: list[list[int]], dtype: str) -> float:
        """Receive a step's activations, run this rank's blocks, and send the result on. Return the seconds of work."""
        views = unpack(torch.frombuffer(packed, dtype=torch.int32), shapes)
        metadata = AttentionMetadata(*(view.numpy() for view in views))
        communicator = self._communicator
        if self._stage is None and self._blocks:
            self._stage = BlockStage(self._model, self._device, self._blocks, self._plan.max_batch_shape, embeds=False)
            wait_for_queued(self._device)  # its tables and adapters were written on the default stream

        with self._stream.after(None):
            x = self._receive(metadata, getattr(torch, dtype))
            arrived = self._stream.record_event()
            out = x
            if self._stage is not None:  # on a GPU, the blocks are queued while the activations are on their way
                model_input = ModelInput(token_ids=np.empty(0, np.int32), metadata=metadata)
                out = self._stage.run(model_input, x).to(self._dtype)
            computed = self._stream.record_event()
            with communicator.blocked():
                arrived.synchronize()
            communicator.wait_for_blocks()
            if communicator.is_leader:
                with communicator.blocked():
                    communicator.start_send(out).wait()
                    wait_for_queued(self._device)
        return computed.seconds_since(arrived)

    def peak_memory(self) -> dict[str, int]:
        return peak_memory([self._device])

    def _receive(self, metadata: AttentionMetadata[np.ndarray], dtype: torch.dtype) -> torch.Tensor:
        """Take this stage's input from the stage before, or from this stage's leader."""
        communicator = self._communicator
        num_rows = len(metadata.positions)
        if self._blocks.start == len(self._model.blocks):  # the last block passed on only the rows that need logits
            num_rows = len(metadata.logits_indices)
        shape = (num_rows, self._input_width)
        if not communicator.is_leader:
            x = torch.empty(shape, dtype=dtype, device=self._device)
            with communicator.blocked():
                communicator.broadcast(x)
            return x
        with communicator.blocked():
            x = communicator.start_receive(shape, dtype).wait().to(self._device)
        if self._blocks:
            with communicator.timed():
                communicator.broadcast(x)
        return x


def _one_line(error: Exception) -> str:
    return " ".join(str(error).split())


def _answer(worker: Worker, message: Json, payload: bytearray) -> Json:
    """Run a command, and return the reply. A payload is the command's first argument."""
    command = getattr(worker, message.pop("command"))
    if payload:
        command = partial(command, payload)
    try:
        with torch.no_grad(), memory_errors(OOM_HINT):
            return {"result": command(**message)}
    except Exception as error:
        if not isinstance(error, LitgenError | RuntimeError | OSError):
            traceback.print_exc()
        return {
            "error": _one_line(error),
            "is_group_error": isinstance(error, GroupError),
            "is_silence": isinstance(error, SilenceError),
        }


def serve(rendezvous: Rendezvous, rank: int, local_rank: int, *, times_out: bool) -> None:
    """Answer rank 0 until it says to stop. With `times_out`, give up on a rank 0 that is silent."""
    rendezvous.store.set(f"started {rank}", "")
    rendezvous.store.wait(["all started"])
    group = rendezvous.channel_group(rank, rank)
    channel: RpcChannel | None = None
    # While rank 0 is paused, it neither does its own part of a step nor tells the other ranks to do theirs.
    communicator = Communicator(rank, is_excused=lambda: channel is not None and channel.is_peer_stalled)
    channel = RpcChannel(
        group, times_out=times_out, is_blocked=lambda: communicator.is_blocked, on_lost=communicator.abort
    )
    worker = Worker(rendezvous, communicator, local_rank)
    try:
        while True:
            message, payload = channel.receive()
            if message["command"] == "stop":
                return
            reply = _answer(worker, message, payload)
            channel.send(reply)
            if "error" in reply:  # else the next stage would take the next step's activations for this one's
                communicator.abort()
    except ChannelError as error:
        raise LitgenError(f"Rank 0 {error}, so rank {rank} stops.") from None
    finally:
        channel.close()
        communicator.close()


def serve_in_cluster(cluster: Cluster) -> None:
    try:
        serve(Rendezvous.of_cluster(cluster), cluster.rank, cluster.local_rank, times_out=True)
    except RuntimeError as error:
        raise LitgenError(f"Rank {cluster.rank} did not hear from rank 0: {first_line(error)}") from None


def _exit_with_parent() -> None:
    os.read(0, 1)  # the parent holds stdin open, and never writes to it
    os._exit(0)


def main() -> None:
    """Serve as a worker that rank 0 started on its own host. It ends when rank 0 does, however that dies."""
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    store_path = sys.argv[1]
    rank = int(sys.argv[2])
    try:
        serve(Rendezvous.on_this_host(store_path), rank, local_rank=rank, times_out=False)
    except LitgenError:
        os._exit(1)
    os._exit(0)
