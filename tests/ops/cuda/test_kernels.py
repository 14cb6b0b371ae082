"""The Triton kernels against the reference: on a GPU if there is one, else in the interpreter."""

import os
import subprocess
import sys

import pytest
import torch

from litgen.ops.cuda import launch
from tests.support import gpu_checks

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# The interpreter multiplies bfloat16 wrongly.
DTYPES = [torch.float32, torch.float16] + [torch.bfloat16] * (DEVICE == "cuda" and torch.cuda.is_bf16_supported(False))


@pytest.fixture(autouse=True)
def _interpreted(monkeypatch):
    if DEVICE == "cpu":
        monkeypatch.setattr(launch, "run", lambda kernel, grid, values, constants: kernel[grid](*values, **constants))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, about the NaN in unused slots
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("check", [value for name, value in vars(gpu_checks).items() if name.startswith("check_")])
def test_against_the_reference(check, dtype):
    check(DEVICE, dtype)


def test_every_kernel_compiles_for_each_card_within_its_shared_memory():
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    command = [sys.executable, "-m", "tests.support.compile_kernels"]
    runs = [subprocess.Popen([*command, *cards], env=environment) for cards in (("75", "86"), ("80", "90"))]
    assert [run.wait() for run in runs] == [0, 0]
