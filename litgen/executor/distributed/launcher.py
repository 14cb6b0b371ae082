"""Who starts the other ranks: litgen itself, or `torchrun` or SLURM."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import ClassVar

from litgen import cluster
from litgen.errors import LitgenError
from litgen.executor.distributed.rendezvous import Rendezvous
from litgen.executor.distributed.worker import serve_in_cluster
from litgen.executor.distributed.worker_group import Launcher, WorkerGroup
from litgen.options import ParallelOptions

# The parent's path, so that the worker imports the same packages; and not its `__main__`, which may have no guard.
_WORKER_SCRIPT = (
    "import json, sys; sys.path[:] = json.loads(sys.argv.pop()); "
    "from litgen.executor.distributed.worker import main; main()"
)


class SubprocessLauncher:
    """Starts the workers on this host. They end when this process does, however it ends."""

    is_external = False

    def __init__(self, num_ranks: int) -> None:
        self.num_ranks = num_ranks
        self._processes: dict[int, subprocess.Popen[bytes]] = {}
        self._folder: str | None = None

    @property
    def process_ids(self) -> list[int]:
        return [process.pid for process in self._processes.values()]

    def start(self) -> Rendezvous:
        self._folder = tempfile.mkdtemp(prefix="litgen-")
        store_path = f"{self._folder}/store"
        rendezvous = Rendezvous.on_this_host(store_path)
        import_path = json.dumps([os.path.abspath(path) for path in sys.path])
        for rank in range(1, self.num_ranks):
            self._processes[rank] = subprocess.Popen(
                [sys.executable, "-c", _WORKER_SCRIPT, store_path, str(rank), import_path],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                start_new_session=True,  # so that Ctrl-C reaches only the parent
            )
        return rendezvous

    def find_dead_rank(self) -> str | None:
        for rank, process in self._processes.items():
            status = process.poll()
            if status is not None and status < 0:
                return f"Rank {rank} was killed by signal {-status}."
            if status is not None:
                return f"Rank {rank} exited with status {status}."
        return None

    def stop(self) -> None:
        for process in self._processes.values():
            process.kill()
            process.communicate()
        if self._folder is not None:
            shutil.rmtree(self._folder, ignore_errors=True)


class ClusterLauncher:
    """Meets the ranks that `torchrun` or `srun` started with the same command."""

    is_external = True
    was_started: ClassVar[bool] = False  # those ranks serve one `LLM`, and then exit

    def __init__(self, found: cluster.Cluster) -> None:
        self.num_ranks = found.size
        self._cluster = found

    def start(self) -> Rendezvous:
        if ClusterLauncher.was_started:
            raise LitgenError("Under torchrun or SLURM a job opens one LLM, since the other ranks exit when it closes.")
        ClusterLauncher.was_started = True
        return Rendezvous.of_cluster(self._cluster)

    def find_dead_rank(self) -> str | None:
        return None  # only their silence shows

    def stop(self) -> None:
        """Do nothing, since they are not ours to kill."""


def run_worker_if_not_rank0(parallel: ParallelOptions) -> cluster.Cluster | None:
    """Return the cluster that started this process, if one did. Any rank but the first serves here, and then exits."""
    found = cluster.detect() if parallel.ranks > 1 else None
    if found is None:
        return None
    if found.size != parallel.ranks:
        raise LitgenError(
            f"The launcher started {found.size} ranks, but processes times tensor_parallel is {parallel.ranks}."
        )
    if found.rank:
        serve_in_cluster(found)
        raise SystemExit(0)
    return found


def choose_launcher(parallel: ParallelOptions) -> Launcher:
    found = run_worker_if_not_rank0(parallel)
    return SubprocessLauncher(parallel.ranks) if found is None else ClusterLauncher(found)


@contextmanager
def launched_ranks(parallel: ParallelOptions) -> Iterator[None]:
    """Enclose a command, and dismiss the cluster's waiting ranks if it ends with no need for them."""
    found = run_worker_if_not_rank0(parallel)
    try:
        yield
    finally:
        if found is not None and not ClusterLauncher.was_started:
            workers = WorkerGroup(ClusterLauncher(found))
            workers.connect()
            workers.close()
