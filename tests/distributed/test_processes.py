"""Real processes: how they start, listen, fail and end."""

import json
import os
import signal
import socket
import subprocess
import sys
import time

import psutil
import pytest

from litgen import LLM, LitgenError, SamplingParams
from litgen.executor.distributed.worker_group import WorkerGroup
from tests.support.tiny import their_greedy

GREEDY = SamplingParams(temperature=0, max_new_tokens=6, ignore_eos=True)
FLAGS = [
    "--prompt=Hi",
    "--prompt_style=raw",
    "--temperature=0",
    "--max_new_tokens=6",
    "--ignore_eos",
    "--json",
    "--devices=cpu",
]


def assert_right(printed, folder):
    (result,) = map(json.loads, printed.splitlines())
    assert result["token_ids"] == their_greedy(folder, result["prompt_token_ids"], 6)


def worker_pids(llm):
    return llm._engine.executor.workers.launcher.process_ids


def is_gone(pid):
    return not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE


def listening(pids):
    return {c.laddr.ip for pid in pids for c in psutil.Process(pid).net_connections() if c.status == "LISTEN"}


def test_a_script_with_no_guard_reopens_and_leaves_nothing_when_killed(checkpoint, tmp_path):
    (tmp_path / "script.py").write_text(
        f"from litgen import LLM\nLLM({str(checkpoint())!r}, devices='cpu', processes=2).close()\n"
        f"llm = LLM({str(checkpoint())!r}, devices='cpu', tensor_parallel=2)\nllm.generate([1] * 500)\n"
        "print('ready', flush=True)\ninput()"
    )
    with subprocess.Popen(
        [sys.executable, tmp_path / "script.py"], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as parent:
        assert parent.stdout.readline() == b"ready\n"
        (worker,) = psutil.Process(parent.pid).children()
        assert listening([parent.pid, worker.pid]) == {"127.0.0.1"}
        parent.kill()
    deadline = time.monotonic() + 10
    while not is_gone(worker.pid):
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.mark.parametrize("options", [dict(processes=3), dict(tensor_parallel=3)], ids=str)
def test_a_rank_that_dies_is_named(checkpoint, options):
    with LLM(checkpoint(), devices="cpu", **options) as llm:
        pids = worker_pids(llm)
        stream = llm.stream([1], SamplingParams(ignore_eos=True))
        next(stream)
        os.kill(pids[1], signal.SIGKILL)
        for use in (lambda: list(stream), lambda: llm.generate([1], GREEDY)):
            with pytest.raises(LitgenError, match=r"Rank 2 (was killed|has gone)"):
                use()
    assert all(map(is_gone, pids))


@pytest.mark.parametrize("options", [dict(processes=3), dict(tensor_parallel=2)], ids=str)
def test_silence_times_out_and_idleness_does_not(checkpoint, monkeypatch, options):
    monkeypatch.setenv("LITGEN_RANK_TIMEOUT", "4")
    with LLM(checkpoint(), devices="cpu", **options) as llm:
        time.sleep(5)
        assert llm.generate([1], GREEDY)[0].token_ids == their_greedy(checkpoint(), [1], 6)
        os.kill(worker_pids(llm)[0], signal.SIGSTOP)
        with pytest.raises(LitgenError, match="Rank 1 said nothing for 4 s"):
            llm.generate([1], GREEDY)


def test_a_rank_that_fails_to_load_is_named(checkpoint, monkeypatch):
    rpc = WorkerGroup.rpc

    def misdirected(self, rank, command, payload=b"", **arguments):
        if command == "load":
            arguments["source"] = arguments["source"] | {"location": "/no/such"}
        return rpc(self, rank, command, payload, **arguments)

    monkeypatch.setattr(WorkerGroup, "rpc", misdirected)
    earlier = set(psutil.Process().children())  # such as the resource tracker that a progress bar's lock starts
    with pytest.raises(LitgenError, match="Rank 1 failed: There is no checkpoint at /no/such"):
        LLM(checkpoint(), devices="cpu", processes=2)
    assert set(psutil.Process().children()) <= earlier


def test_slurm_on_one_host(checkpoint):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    job = dict(SLURM_NTASKS="2", SLURM_NNODES="1", SLURM_JOB_NAME="bash", SLURM_STEP_ID="0")
    job |= dict(SLURM_NODELIST="localhost", MASTER_PORT=str(port))
    command = [sys.executable, "-m", "litgen", "generate_sequentially", checkpoint(), "--processes=2"]
    for flags, status in ((FLAGS, 0), (["--adapter=absent"], 1)):  # the second ends before it needs the other rank
        ranks = [
            subprocess.Popen(
                [*command, *flags],
                env=os.environ | job | dict(SLURM_PROCID=rank, SLURM_LOCALID=rank),
                stdout=subprocess.PIPE,
            )
            for rank in "01"
        ]
        first, second = (rank.communicate(timeout=120)[0] for rank in ranks)
        assert ([rank.returncode for rank in ranks], second) == ([status, 0], b"")
        if not status:
            assert_right(first, checkpoint())


@pytest.fixture
def two_hosts():
    """Two network namespaces, joined by a cable and to nothing else."""
    names = [f"litgen-{os.getpid()}-{index}" for index in (0, 1)]

    def ip(command):
        subprocess.run(["ip", *command.split()], check=True, capture_output=True)

    try:
        try:
            for name in names:
                ip(f"netns add {name}")
            ip(f"link add cable netns {names[0]} type veth peer name cable netns {names[1]}")
        except (OSError, subprocess.CalledProcessError):
            pytest.skip("network namespaces cannot be made here")
        for index, name in enumerate(names):
            for command in (f"addr add 10.77.0.{index + 1}/24 dev cable", "link set cable up", "link set lo up"):
                ip(f"-n {name} {command}")
        yield names, lambda: ip(f"-n {names[1]} link set cable down")
    finally:
        for name in names:
            if os.path.exists(f"/run/netns/{name}"):
                ip(f"netns delete {name}")


def test_two_hosts_under_torchrun_and_a_cut_link(checkpoint, two_hosts, tmp_path):
    names, cut = two_hosts
    (tmp_path / "job.py").write_text(
        "import json, time\nfrom litgen import LLM, SamplingParams\n"
        f"llm = LLM({str(checkpoint())!r}, devices='cpu', processes=2)\ntime.sleep(6)\n"
        "params = SamplingParams(temperature=0, max_new_tokens=6, ignore_eos=True)\n"
        "print(json.dumps(vars(llm.generate('Hi', params)[0])), flush=True)\nwhile True: llm.generate('Hi', params)"
    )
    hosts = []
    for index, name in enumerate(names):
        launch = f"-m torch.distributed.run --nnodes 2 --node-rank {index} --master-addr 10.77.0.1 --master-port 29500"
        command = ["ip", "netns", "exec", name, sys.executable, *launch.split(), tmp_path / "job.py"]
        with (tmp_path / f"{index}.log").open("w") as log:
            hosts.append(
                subprocess.Popen(
                    command, env=os.environ | {"LITGEN_RANK_TIMEOUT": "5"}, stdout=subprocess.PIPE, stderr=log
                )
            )
    try:
        assert_right(hosts[0].stdout.readline(), checkpoint())
        cut()
        deadline, wanted = time.monotonic() + 60, ["Rank 1 said nothing for 5 s", "Rank 0 said nothing for 5 s"]
        while not all(text in (tmp_path / f"{index}.log").read_text() for index, text in enumerate(wanted)):
            assert time.monotonic() < deadline
            time.sleep(0.2)
    finally:
        for host in hosts:
            for process in [*psutil.Process(host.pid).children(), host]:
                process.kill()
    assert hosts[1].communicate()[0] == b""
