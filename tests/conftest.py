import os
import shutil
import signal
from contextlib import suppress
from functools import cache
from threading import Thread
from types import SimpleNamespace

os.environ.setdefault("OMP_WAIT_POLICY", "passive")  # tests run side by side, so idle threads must not spin
os.environ["HF_HUB_ETAG_TIMEOUT"] = "600"  # transformers downloads too, and overflows on what some mirrors advise

import hypothesis
import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # before anything imports Triton

import transformers

from litgen import LitgenError
from litgen.executor.distributed import launcher, worker, worker_group
from litgen.executor.distributed.rendezvous import Rendezvous
from tests.support import tiny
from tests.support.simulated import Simulation

signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs start with it ignored
hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")
transformers.logging.disable_progress_bar()


@pytest.fixture(autouse=True)
def _without_gradients():
    """As in inference, so that the tuned kernels run."""
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """A tiny checkpoint by name, shared by all tests."""

    @cache
    def written(name="llama", **overrides):
        return tiny.write_checkpoint(tmp_path_factory.mktemp(name), name, **overrides)

    return written


@pytest.fixture
def folder(checkpoint, tmp_path):
    """A copy of the tiny Llama that a test may change."""
    return shutil.copytree(checkpoint(), tmp_path / "model")


@pytest.fixture
def simulated():
    with Simulation():
        yield


@pytest.fixture
def ranks_as_threads(monkeypatch):
    """The same workers and the same gloo, without the seconds that each process takes to import PyTorch."""

    class InThread(Thread):
        def __init__(self, command, **_):
            super().__init__(target=self.serve, args=(command[3], int(command[4])), daemon=True)
            self.start()

        def serve(self, path, rank):
            with suppress(LitgenError):  # rank 0 has gone, at which a process exits quietly too
                worker.serve(Rendezvous.on_this_host(path), rank, rank, times_out=False)

        poll = kill = communicate = lambda self: None

    monkeypatch.setattr(launcher, "subprocess", SimpleNamespace(Popen=InThread, PIPE=None, DEVNULL=None))
    close = worker_group.WorkerGroup.close
    monkeypatch.setattr(
        worker_group.WorkerGroup,
        "close",
        lambda self: (worker_group._shut_down(self.channels, os.getpid()), close(self)),
    )
