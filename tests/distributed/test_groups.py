"""Waits end when a group is aborted, whatever state gloo or NCCL is in."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from litgen.executor.distributed import communicator
from litgen.executor.distributed.channel import RpcChannel
from litgen.executor.distributed.communicator import Communicator, GroupSpec, SilenceError
from litgen.executor.distributed.groups import GlooGroup, GroupError, NcclGroup, nccl_backend
from litgen.executor.distributed.rendezvous import Rendezvous
from tests.support.simulated import Simulation


@pytest.fixture
def pair(tmp_path):
    def join(rank):
        return Rendezvous.on_this_host(str(tmp_path / "store")).group("pair", [0, 1], rank)

    with ThreadPoolExecutor(2) as pool:
        groups = list(pool.map(join, [0, 1]))
    yield groups
    for group in groups:
        group.abort()


WAITS = {
    "receive": lambda group: group.wait(group.irecv(torch.zeros(1))),
    "send": lambda group: group.wait(group.isend(torch.zeros(1))),
    "allreduce": lambda group: group.allreduce([torch.zeros(1)]),
}


@pytest.mark.parametrize("aborting_rank", [0, 1])
@pytest.mark.parametrize("wait", WAITS)
def test_either_end_can_abort_a_wait(pair, wait, aborting_rank):
    threading.Timer(0.1, pair[aborting_rank].abort).start()
    with pytest.raises(GroupError):
        WAITS[wait](pair[0])


@pytest.mark.parametrize("wait", WAITS)
def test_a_wait_that_gloo_never_ends(wait):
    """This is what gloo does when a peer dies in the middle of a transfer."""
    released = threading.Event()

    def wait_in_gloo(timeout):
        released.wait(min(timeout.total_seconds(), 600))
        raise RuntimeError("timed out")

    work = SimpleNamespace(wait=wait_in_gloo, is_completed=lambda: False)
    starts = dict.fromkeys(["send", "recv", "allreduce"], lambda *_: work)
    group = GlooGroup(SimpleNamespace(rank=lambda: 0, size=lambda: 2, **starts))
    threading.Timer(0.1, group.abort).start()
    with pytest.raises(GroupError, match="aborted"):
        WAITS[wait](group)
    released.set()


def test_collectives_on_another_device_go_through_the_host(pair):
    def run(rank):
        with Simulation():
            summed = torch.full((2,), rank + 1.0, device="sim:0")
            copied = summed.clone()
            pair[rank].allreduce([summed])
            pair[rank].broadcast(copied)
            return summed.tolist(), copied.tolist()

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(run, [0, 1])) == [([3, 3], [1, 1])] * 2


@pytest.mark.parametrize("size", [0, 8192 - 17 - 8, 8192 - 17 - 7, 100_000])  # round the end of the first packet
def test_messages_of_any_size(pair, size):
    first = RpcChannel(pair[0], speaks_first=True)
    second = RpcChannel(pair[1])
    payload = torch.randint(256, (size,), dtype=torch.uint8).numpy().tobytes()
    with ThreadPoolExecutor(1) as pool:
        received = pool.submit(second.receive)
        first.send({"a": 1}, payload)
    assert received.result() == ({"a": 1}, payload)
    first.close()
    second.close()


def test_an_all_reduce_that_hangs_on_the_device_is_aborted(monkeypatch):
    aborted = threading.Event()
    work = SimpleNamespace(wait=lambda: None)  # with no timeout, or else NCCL polls
    backend = SimpleNamespace(broadcast=lambda *_: work, allreduce=lambda _: work, abort=aborted.set)
    monkeypatch.setenv("LITGEN_RANK_TIMEOUT", "1")
    rank = Communicator(0)
    rendezvous = SimpleNamespace(group=lambda *_, on_gpus: NcclGroup(backend))
    rank.connect(rendezvous, [GroupSpec([0, 1], is_link=False, on_gpus=True)], torch.device("cpu"))
    monkeypatch.setattr(communicator, "wait_for_queued", lambda device: aborted.wait(60))
    with pytest.raises(SilenceError):
        rank.wait_for_blocks()
    assert aborted.is_set()
    rank.close()


def test_pytorchs_watchdog_is_off_for_our_groups_alone(monkeypatch):
    class Nccl:
        Options = SimpleNamespace

        def __init__(self, *arguments):
            self.error_handling = os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"]

    monkeypatch.setattr(dist, "ProcessGroupNCCL", Nccl, raising=False)
    monkeypatch.setenv("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1")  # as torchrun sets it
    assert nccl_backend(dist.HashStore(), 0, 2).error_handling == "0"
    assert os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] == "1"
