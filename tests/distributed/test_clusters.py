"""What a rank makes of SLURM's variables and of the GPUs that it is shown, and pauses."""

import os
import signal
import socket
import subprocess
import sys
import threading
import time
from types import SimpleNamespace

import pytest
import torch

from litgen import LLM, LitgenError, cluster
from litgen.executor.distributed.communicator import on_distinct_gpus
from litgen.executor.distributed.worker import Worker
from litgen.planner import budgets

STEP = dict(NTASKS="2", PROCID="1", LOCALID="1", NNODES="1", STEP_ID="0", JOB_ID="4242", JOB_NAME="job")
SECOND_OF_TWO = cluster.Cluster(1, 2, 1, "127.0.0.1", 19242, True, False)


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, SECOND_OF_TWO),
        (dict(JOB_NAME="bash"), SECOND_OF_TWO),
        (dict(JOB_NAME="interactive"), SECOND_OF_TWO),
        (dict(NTASKS="8", STEP_NUM_TASKS="2", NNODES="4", STEP_NUM_NODES="1"), SECOND_OF_TWO),
        (
            dict(NNODES="2", NODELIST="n[01-09]", STEP_NODELIST="n[03-04]"),
            SECOND_OF_TWO._replace(address="n03", is_one_host=False),
        ),
        (dict(STEP_ID=""), None),
        (dict(STEP_ID="4294967290"), None),  # the shell of salloc
    ],
)
def test_slurm_steps(monkeypatch, variables, expected):
    monkeypatch.setattr(os, "environ", {f"SLURM_{name}": value for name, value in (STEP | variables).items()})
    assert cluster.detect.__wrapped__() == expected


@pytest.mark.parametrize(("uuids", "num_cards"), [("ab", 2), ("aa", 1)])
def test_ranks_that_each_see_one_gpu(monkeypatch, uuids, num_cards):
    monkeypatch.setattr(budgets, "gpu_count", lambda: 1)
    monkeypatch.setattr(budgets, "resolve_device", lambda name, must_exist: torch.device(name))
    monkeypatch.setattr(budgets, "free_memory", lambda device: 1000)
    taken = []
    for rank, uuid in enumerate(uuids):
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device, uuid=uuid: SimpleNamespace(uuid=uuid))
        taken.append(budgets.query_rank(None, rank, in_cluster=True))
    assert [info.device for info in taken] == ["cuda:0", "cuda:0"]
    assert on_distinct_gpus(taken) == (num_cards == 2)
    assert len({budget.pool for budget in budgets.budgets_for(taken, None)}) == num_cards


def test_each_rank_has_its_own_address_space():
    info = budgets.DeviceInfo("host", "cpu", "cpu", free=10_000, address_space=1000)
    first, second = budgets.budgets_for([info, info], None)
    assert first.num_bytes == second.num_bytes == 900
    assert first.pool != second.pool


PAUSING = """
import os, signal, sys
from litgen import LLM, SamplingParams
from litgen.executor.distributed.communicator import Communicator

params = SamplingParams(temperature=0, max_new_tokens=4, ignore_eos=True)
allreduce = Communicator.allreduce

def pause_once(self, tensors):
    Communicator.allreduce = allreduce
    print("pausing", flush=True)
    os.kill(os.getpid(), signal.SIGSTOP)
    return allreduce(self, tensors)

with LLM(sys.argv[1], devices="cpu", tensor_parallel=2) as llm:
    expected = llm.generate([1], params)[0].token_ids
    Communicator.allreduce = pause_once
    print(llm.generate([1], params)[0].token_ids == expected)
"""


def test_a_pause_of_rank_0_within_a_step_does_no_harm(checkpoint):
    command = [sys.executable, "-c", PAUSING, checkpoint()]
    with subprocess.Popen(command, env=os.environ | {"LITGEN_RANK_TIMEOUT": "4"}, stdout=subprocess.PIPE) as first:
        assert first.stdout.readline() == b"pausing\n"
        time.sleep(6)
        first.send_signal(signal.SIGCONT)
        assert first.stdout.read() == b"True\n"
    assert first.returncode == 0


def test_under_a_launcher_rank_0_reports_its_own_pause(checkpoint):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        job = os.environ | {"MASTER_PORT": str(probe.getsockname()[1]), "LITGEN_RANK_TIMEOUT": "4"}
    job |= {f"SLURM_{name}": value for name, value in STEP.items()}
    command = [sys.executable, "-c", PAUSING, checkpoint()]
    first_task = job | dict(SLURM_PROCID="0", SLURM_LOCALID="0")
    with subprocess.Popen(command, env=first_task, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as first:
        try:
            second = subprocess.run(command, env=job, capture_output=True, timeout=120)
        finally:
            first.send_signal(signal.SIGCONT)
        assert b"Rank 0 said nothing for 4 s" in second.stderr
        assert b"Rank 0 was paused for" in first.communicate(timeout=60)[1]


def test_a_rank_that_hangs_but_sends_heartbeats_is_named(checkpoint, ranks_as_threads, monkeypatch):
    monkeypatch.setenv("LITGEN_RANK_TIMEOUT", "2")
    released = threading.Event()
    monkeypatch.setattr(Worker, "step", lambda *_, **__: released.wait())
    with LLM(checkpoint(), devices="cpu", tensor_parallel=2) as llm:
        with pytest.raises(LitgenError, match="Rank 1 is running, but"):
            llm.generate([1])
        released.set()
