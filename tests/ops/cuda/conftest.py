import pytest
import torch

pytest.importorskip("triton")

from litgen import ops
from litgen.ops import streams, transfer
from litgen.ops.cuda import launch, matmul, paged, replay, self_check
from tests.support.queued import Queued, Runtime
from tests.support.simulated import Remote


@pytest.fixture
def fake_cuda(monkeypatch):
    """Turn the simulated devices into GPUs, whose kernels run in Triton's interpreter."""
    if torch.cuda.is_available():
        pytest.skip("the kernels are compiled for the real GPU")

    def start(seed=0, broken=()):
        runtime = Runtime(seed, broken)
        monkeypatch.setitem(streams.DEVICE_MODULES, "sim", runtime)
        monkeypatch.setattr(launch, "run", runtime.launch)
        return Queued(runtime)

    monkeypatch.setitem(ops._TUNED_BACKENDS, "sim", ops._import_cuda)
    monkeypatch.setattr(ops, "_PLAIN_TENSORS", {*ops._PLAIN_TENSORS, Remote})
    monkeypatch.setattr(torch.Tensor, "pin_memory", torch.Tensor.clone)
    monkeypatch.setattr(matmul, "time_over_cublas", lambda x, weight, height: 0.5 if len(weight) == 24 else 2)
    monkeypatch.setattr(paged, "_PROGRAMS", 2)
    monkeypatch.setattr(self_check, "_failures", {})
    monkeypatch.setattr(replay, "_uncapturable", set())
    transfer.copies_directly.cache_clear()
    yield start
    transfer.copies_directly.cache_clear()
    transfer.constant.cache_clear()
