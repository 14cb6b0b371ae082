"""What the CUDA backend puts in a graph: fused kernels, and nothing but `ops` calls."""

from unittest.mock import Mock

import pytest
import torch

from litgen import ops
from litgen.ops import streams
from litgen.ops.batch import MaxBatchShape, build_metadata
from litgen.ops.cuda import launch
from litgen.ops.cuda.replay import CUDAGraphRunner
from tests.support.replaying import UNREPEATABLE


@pytest.mark.parametrize("named", ["aten.mul ", "aten.rand", "Tensor.item"])
@pytest.mark.parametrize("num_tokens", [1, 300], ids=["decode", "prefill"])
def test_a_step_with_other_operations_is_refused_every_time(fake_cuda, named, num_tokens):
    with fake_cuda() as mode, torch.no_grad():
        weight = torch.ones(8, 8).to("sim:0")
        x = torch.ones(num_tokens, 8).to("sim:0")

        def forward(x, batch):
            return UNREPEATABLE[named](ops.linear(x, weight), weight)

        runner = ops.make_runner(forward, [weight], x[:1], MaxBatchShape(num_tokens, 10))
        metadata = build_metadata(range(num_tokens), [0] * num_tokens, [[0]])
        for _ in range(2):
            with pytest.raises(ops.NotRecordableError, match=named):
                runner(x, metadata)
        assert ops.linear(x, weight).cpu().eq(8).all()
    assert not mode.runtime.replays


def test_add_norm_is_one_launch_with_the_bits_of_add_then_norm(fake_cuda, monkeypatch):
    with fake_cuda(), torch.no_grad():
        x, residual = (torch.randn(3, 40).half().to("sim:0") for _ in range(2))
        arguments = (torch.randn(40).half().to("sim:0"), None, 1e-5, False, 0.0)
        expected_total = ops.add(x, residual)
        expected = ops.norm(expected_total, *arguments)
        ops.add_norm(x, residual, *arguments)  # the first call also runs the self-check

        spy = Mock(wraps=launch.run)
        monkeypatch.setattr(launch, "run", spy)
        out, total = ops.add_norm(x, residual, *arguments)
        assert spy.call_count == 1
        assert torch.equal(total.cpu(), expected_total.cpu())
        assert torch.equal(out.cpu(), expected.cpu())


def test_a_runner_made_in_inference_mode_has_buffers_that_can_be_written_outside_it(monkeypatch):
    monkeypatch.setitem(streams.DEVICE_MODULES, "cpu", Mock())
    with torch.inference_mode():
        runner = CUDAGraphRunner(lambda x, batch: x, torch.ones(1, 8), MaxBatchShape(1, 1))
    buffers = [value for value in vars(runner).values() if isinstance(value, torch.Tensor)]
    assert buffers
    assert not any(buffer.is_inference() for buffer in buffers)
