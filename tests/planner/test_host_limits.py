"""Limits that a container or a shell puts on the process. The kernel's files are faked."""

import os
import subprocess
import sys

import psutil
import pytest
import torch

from litgen import LLM, LitgenError, cgroups
from litgen.loader.threads import limit_threads
from litgen.ops.memory import memory_errors, zeros


@pytest.fixture
def fake_cgroups(tmp_path, monkeypatch):
    """Put the process in the group /job/task, of a hierarchy that is mounted from `root` down."""

    def fake(version, files, root="/"):
        mount = tmp_path / "cgroup-mount"
        membership, kind = {1: ("4:cpu,memory", "cgroup cgroup rw,cpu,memory"), 2: ("0:", "cgroup2 none rw")}[version]
        (tmp_path / "cgroup").write_text(f"9:name=systemd:/other\n{membership}:/job/task\n")
        (tmp_path / "mountinfo").write_text(f"40 36 0:36 {root} {mount} rw,relatime shared:9 - {kind}\n")
        for name, text in files.items():
            (mount / name).parent.mkdir(parents=True, exist_ok=True)
            (mount / name).write_text(f"{text}\n")
        monkeypatch.setattr(cgroups, "PROC_SELF", tmp_path)

    return fake


V1 = {"memory.limit_in_bytes": 1000, "memory.usage_in_bytes": 900}
V2 = {"job/task/memory.max": 1000, "job/task/memory.current": 900}


@pytest.mark.parametrize(
    ("version", "root", "files", "expected"),
    [
        (2, "/", {"job/task/memory.max": "max"}, None),
        (2, "/", V2 | {"job/task/memory.stat": "file 700\nshmem 200\nactive_file 100\ninactive_file 400"}, 600),
        (2, "/", V2 | {"job/memory.max": 5000, "job/memory.current": 4950}, 50),
        (2, "/", V2 | {"job/task/memory.current": 1100}, 0),
        (1, "/job/task", V1 | {"memory.stat": "inactive_file 1\ntotal_inactive_file 300"}, 400),
        (1, "/job/task", V1 | {"memory.stat": "hierarchical_memory_limit 950"}, 50),
    ],
)
def test_memory_left_in_cgroups(fake_cgroups, version, root, files, expected):
    fake_cgroups(version, files, root)
    assert cgroups.available_memory() == expected


def test_a_model_larger_than_its_container_is_refused(fake_cgroups, checkpoint):
    fake_cgroups(2, V2)
    with pytest.raises(LitgenError, match="does not fit on cpu"):
        LLM(checkpoint(), devices="cpu")


@pytest.mark.parametrize(
    ("version", "files", "variable", "before", "after"),
    [
        (2, {"job/cpu.max": "250000 100000", "job/task/cpu.max": "max 100000"}, "", 64, 2),
        (1, {"job/cpu.cfs_quota_us": 50000, "job/cpu.cfs_period_us": 100000}, "", 64, 1),
        (1, {"job/cpu.cfs_quota_us": -1, "job/cpu.cfs_period_us": 100000}, "", 64, 16),
        (2, {"job/cpu.max": "200000 100000"}, "64", 64, 64),
        (2, {"job/cpu.max": "200000 100000"}, "", 5, 5),
    ],
)
def test_threads_follow_the_quota_unless_chosen(fake_cgroups, monkeypatch, version, files, variable, before, after):
    fake_cgroups(version, files)
    counts = [before]
    monkeypatch.setenv("OMP_NUM_THREADS", variable)
    monkeypatch.delenv("MKL_NUM_THREADS", raising=False)
    monkeypatch.setattr(psutil, "cpu_count", lambda logical=True: 128 if logical else 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(16)), raising=False)
    monkeypatch.setattr(torch, "get_num_threads", lambda: counts[-1])
    monkeypatch.setattr(torch, "set_num_threads", counts.append)
    limit_threads.__wrapped__()
    assert counts[-1] == after


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the limit")
def test_the_default_cache_fits_the_address_space(checkpoint):
    script = """
import resource, sys, psutil
from litgen import LLM, SamplingParams
limit = psutil.Process().memory_info().vms + (1536 << 20)
resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
llm = LLM(sys.argv[1], devices="cpu")
print(len(llm.generate("a", SamplingParams(max_new_tokens=2, ignore_eos=True))[0].token_ids))
"""
    command = [sys.executable, "-c", script, checkpoint(max_position_embeddings=131072)]
    assert subprocess.check_output(command, timeout=300) == b"2\n"


@pytest.mark.parametrize("allocate", [torch.empty, zeros])
def test_running_out_of_host_memory_is_a_clear_error(allocate):
    with pytest.raises(LitgenError, match=r"host ran out of memory.*Do less"), memory_errors("Do less."):
        allocate((1 << 60,), dtype=torch.uint8, device=torch.device("cpu"))
