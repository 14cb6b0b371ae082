"""Run each row in a process of its own, so that no fallback, CUDA error or hang carries over to the next."""

import os
import re
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple
from unittest import mock

import torch

from litgen.ops.cuda import self_check

_FALLBACK_WARNING = re.compile(r"Warning: (.*(slower PyTorch|without (a )?CUDA graph|runs eagerly|arrive wrong).*)")


@dataclass(frozen=True)
class Row:
    title: str
    work: Callable[[], str]  # returns what to show, or raises
    needs_graphs: bool = True


class Result(NamedTuple):
    passed: bool
    detail: str


def run_here(row: Row, devices: Sequence[torch.device]) -> Result:
    """Run a row, and fail it if a kernel has fallen back or no CUDA graph was replayed."""
    replay = torch.cuda.CUDAGraph.replay
    has_replayed = False

    def noting_replay(graph: torch.cuda.CUDAGraph) -> None:
        nonlocal has_replayed
        has_replayed = True
        replay(graph)

    problems = []
    try:
        with mock.patch.object(torch.cuda.CUDAGraph, "replay", noting_replay):
            detail = row.work()
    except Exception as error:
        traceback.print_exc()
        problems.append(f"{type(error).__name__}: {' '.join(str(error).split())[:300]}")
    for device in devices:
        if fallbacks := self_check.fallbacks(device):
            problems.append(f"kernels fell back on {device}: {fallbacks}")
    if row.needs_graphs and not has_replayed:
        problems.append("no CUDA graph was replayed")
    if problems:
        return Result(False, "; ".join(problems))
    return Result(True, detail)


def run_in_process(command: Sequence[str], timeout: float) -> Result:
    """Run a command that prints a row's detail last. Its stderr also has the warnings of the ranks that it starts."""
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryFile("w+", errors="replace") as log:
        env = dict(os.environ, PYTHONWARNINGS="default::UserWarning", TMPDIR=scratch)  # a killed row leaves no files
        try:
            process = subprocess.run(command, stdout=subprocess.PIPE, stderr=log, text=True, env=env, timeout=timeout)
        except subprocess.TimeoutExpired:
            result = Result(False, f"stopped after {timeout:.0f} s")
        else:
            lines = process.stdout.splitlines() or [f"exited with status {process.returncode}"]
            result = Result(process.returncode == 0, lines[-1])
        log.seek(0)
        errors = log.read()
    if warning := _FALLBACK_WARNING.search(errors):
        result = Result(False, warning[1])
    if not result.passed:
        print(errors, file=sys.stderr, flush=True)
    return result
