import os
import shutil
from functools import cache

import hypothesis
import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # before anything imports Triton

import transformers

from tests.support import tiny
from tests.support.simulated import Simulation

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
