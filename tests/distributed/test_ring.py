"""Activations go from stage to stage, and a fault anywhere on the way is named. The ranks are threads, on real gloo."""

import threading
from collections import defaultdict
from dataclasses import replace

import pytest
import torch

from litgen import LLM, LitgenError, SamplingParams
from litgen.executor.distributed import communicator, rendezvous
from litgen.executor.distributed.channel import RpcChannel
from litgen.executor.distributed.communicator import Communicator, Transfer
from litgen.executor.distributed.groups import gloo_backend
from litgen.executor.distributed.worker import Worker
from litgen.executor.distributed.worker_group import WorkerGroup
from litgen.planner.budgets import DeviceInfo
from tests.support.tiny import random_ids, their_greedy

GREEDY = SamplingParams(temperature=0, max_new_tokens=6, ignore_eos=True)
PROMPTS = [random_ids(length, seed=length).tolist() for length in (300, 1, 33)]

pytestmark = pytest.mark.usefixtures("ranks_as_threads")


def assert_right(llm, folder):
    for prompt, result in zip(PROMPTS, llm.generate(PROMPTS, GREEDY), strict=True):
        assert result.token_ids == their_greedy(folder, prompt, 6)


def before_step_of(monkeypatch, rank, action):
    step = Worker.step

    def patched(self, *arguments, **keywords):
        if self._communicator.rank == rank:
            action()
        return step(self, *arguments, **keywords)

    monkeypatch.setattr(Worker, "step", patched)


def test_activations_pass_rank_0_only_at_the_ends(checkpoint, monkeypatch):
    sent = defaultdict(list)
    received = defaultdict(list)
    payload_sizes = []
    start_send = Communicator.start_send
    start_receive = Communicator.start_receive
    send = RpcChannel.send

    def noting_send(self, x):
        sent[self.rank].append(x.clone())
        return start_send(self, x)

    def noting_receive(self, shape, dtype):
        transfer = start_receive(self, shape, dtype)
        received[self.rank].append(transfer.tensor)
        return transfer

    def noting_payload(self, message, payload=b""):
        payload_sizes.append(len(payload))
        send(self, message, payload)

    monkeypatch.setattr(Communicator, "start_send", noting_send)
    monkeypatch.setattr(Communicator, "start_receive", noting_receive)
    monkeypatch.setattr(RpcChannel, "send", noting_payload)
    with LLM(checkpoint(), devices="cpu", processes=3) as llm:
        llm.generate(PROMPTS[2], replace(GREEDY, max_new_tokens=1))
        stages = llm.stats().stages
    for rank, num_rows in enumerate([33, 33, 1]):
        assert [x.shape for x in sent[rank]] == [(num_rows, 64)]
        (arrived,) = received[(rank + 1) % 3]
        assert torch.equal(arrived, sent[rank][0])
    assert max(payload_sizes) < sent[0][0].nbytes / 4  # only the step's metadata
    assert [stage.name for stage in stages] == ["blocks 0-0", "blocks 1-1 in rank 1", "blocks 2-2 in rank 2", "head"]
    assert all(stage.busy_seconds > 0 for stage in stages)


def test_a_stage_goes_on_while_a_step_is_in_the_next(checkpoint, monkeypatch):
    steps_of_rank_1 = threading.Semaphore(0)
    overlapped = []
    wait_for_blocks = Communicator.wait_for_blocks

    def hold_first_step(self):
        if self.rank == 2 and not overlapped:
            overlapped.append(all(steps_of_rank_1.acquire(timeout=30) for _ in range(2)))
        wait_for_blocks(self)

    before_step_of(monkeypatch, 1, steps_of_rank_1.release)
    monkeypatch.setattr(Communicator, "wait_for_blocks", hold_first_step)
    with LLM(checkpoint(), devices="cpu", processes=3) as llm:
        assert_right(llm, checkpoint())
    assert overlapped == [True]


@pytest.mark.parametrize("tensor_parallel", [1, 2])
@pytest.mark.parametrize("split", [[0, 2, 1], [2, 0, 1], [1, 2, 0], [3, 0, 0]], ids=str)
def test_stages_with_no_blocks(checkpoint, split, tensor_parallel):
    with LLM(checkpoint(), devices="cpu", processes=3, tensor_parallel=tensor_parallel, split=split) as llm:
        assert_right(llm, checkpoint())


@pytest.mark.parametrize(("tensor_parallel", "rank"), [(1, 1), (1, 2), (2, 1), (2, 2), (2, 5)])
def test_a_rank_whose_step_fails_is_named_and_not_its_neighbours(checkpoint, monkeypatch, tensor_parallel, rank):
    def fail():
        raise RuntimeError("a kernel broke")

    before_step_of(monkeypatch, rank, fail)
    with LLM(checkpoint(), devices="cpu", processes=3, tensor_parallel=tensor_parallel) as llm:
        for _ in range(2):
            with pytest.raises(LitgenError, match=f"Rank {rank} failed: a kernel broke"):
                llm.generate(PROMPTS, GREEDY)


def test_a_slow_stage_does_not_time_out_those_that_wait_for_it(checkpoint, monkeypatch):
    monkeypatch.setenv("LITGEN_RANK_TIMEOUT", "3")
    before_step_of(monkeypatch, 1, lambda: threading.Event().wait(7))
    with LLM(checkpoint(), devices="cpu", processes=3) as llm:
        (result,) = llm.generate([1], replace(GREEDY, max_new_tokens=1))
    assert result.token_ids == their_greedy(checkpoint(), [1], 1)


def test_activations_that_are_lost_between_two_workers(checkpoint, monkeypatch):
    start_send = Communicator.start_send

    def losing(self, x):
        return Transfer(x, None, None) if self.rank == 1 else start_send(self, x)

    monkeypatch.setenv("LITGEN_RANK_TIMEOUT", "3")
    monkeypatch.setattr(Communicator, "start_send", losing)
    message = "Rank 2 is running, but no activations passed"
    with LLM(checkpoint(), devices="cpu", processes=3) as llm, pytest.raises(LitgenError, match=message):
        llm.generate([1], GREEDY)


def test_a_rank_that_hangs_in_a_later_tensor_parallel_stage(checkpoint, monkeypatch):
    monkeypatch.setenv("LITGEN_RANK_TIMEOUT", "3")
    released = threading.Event()
    before_step_of(monkeypatch, 3, released.wait)
    with LLM(checkpoint(), devices="cpu", processes=3, tensor_parallel=2) as llm:
        with pytest.raises(LitgenError, match="Rank 3 is running, but did not do its part"):
            llm.generate([1], GREEDY)
        released.set()


def test_a_rank_that_cannot_form_its_groups(checkpoint, monkeypatch):
    connect = Communicator.connect

    def failing(self, *arguments):
        if self.rank == 2:
            raise RuntimeError("no such interface")
        connect(self, *arguments)

    monkeypatch.setattr(Communicator, "connect", failing)
    with pytest.raises(LitgenError, match="Rank 2 failed: no such interface"):
        LLM(checkpoint(), devices="cpu", processes=3)


def test_only_ranks_on_distinct_cards_use_nccl():
    cards = [DeviceInfo("host", "cuda:0", uuid) for uuid in "aabc"]
    cpus = [DeviceInfo("host", "cpu", "cpu")] * 2
    assert communicator.plan_groups([*cards, *cpus], tp_size=2) == [
        ([0, 1], False, False),
        ([2, 3], False, True),
        ([4, 5], False, False),
        ([0, 2], True, True),
        ([2, 4], True, False),
        ([4, 0], True, False),
    ]


def test_the_rules_that_nccl_needs(checkpoint, monkeypatch):
    """Take NCCL's path with gloo in its place, and look at the calls that it would get."""
    events = []
    step_threads = defaultdict(set)
    current = threading.local()

    class StandIn:
        def __init__(self, store, rank, size):
            self._gloo = gloo_backend(store, rank, size, address="127.0.0.1", join_seconds=60)
            self._owner = current.rank

        def __getattr__(self, name):
            if name in ("broadcast", "allreduce"):
                events.append((self, name))
                if "query_memory" in events:
                    step_threads[self._owner].add(threading.current_thread())
            return getattr(self._gloo, name)

    connect = Communicator.connect
    rpc_all = WorkerGroup.rpc_all

    def noting_rank(self, *arguments):
        current.rank = self.rank
        connect(self, *arguments)

    def noting_command(self, command, **arguments):
        events.append(command)
        return rpc_all(self, command, **arguments)

    monkeypatch.setattr(communicator, "on_distinct_gpus", lambda ranks: True)
    monkeypatch.setattr(rendezvous, "nccl_backend", StandIn)
    monkeypatch.setattr(Communicator, "connect", noting_rank)
    monkeypatch.setattr(WorkerGroup, "rpc_all", noting_command)
    with LLM(checkpoint(), devices="cpu", processes=3, tensor_parallel=2) as llm:
        assert_right(llm, checkpoint())

    in_steps = set(events[events.index("load") + 1 :])
    assert len(in_steps) == 6 * 2 + 3 * 2
    assert in_steps <= set(events[: events.index("query_memory")])  # each was warmed up before memory was read
    assert [len(threads) for threads in step_threads.values()] == [1] * 6
