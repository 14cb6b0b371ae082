"""What the CUDA backend puts in a graph: fused kernels, and nothing but `ops` calls."""

import warnings
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import torch

from litgen import ops
from litgen.executor.io import ModelInput
from litgen.executor.stages import BlockStage
from litgen.ops import streams
from litgen.ops.batch import MaxBatchShape, build_metadata
from litgen.ops.cuda import launch
from litgen.ops.cuda.replay import CUDAGraphRunner
from tests.support import queued
from tests.support.gpu_checks import write_model
from tests.support.replaying import UNREPEATABLE
from tests.support.tiny import load

GPU = torch.device("sim:0")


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


def run_steps(runner, num_rows, num_steps=3):
    """Run a decode step of a doubling stage, enough times to warm up, capture and replay."""
    rows = range(num_rows)
    for _ in range(num_steps):
        with streams.Stream(GPU).after(None):
            out = runner(torch.ones(num_rows, 8).to(GPU), build_metadata(rows, rows, [[0]] * num_rows))
            assert out[:num_rows].cpu().eq(2).all()


def doubling_runner(while_capturing=lambda x: None, **options):
    def forward(x, batch):
        if streams.DEVICE_MODULES["sim"].current_stream(GPU).capture is not None:
            while_capturing(x)
        return ops.add(x, x)

    return CUDAGraphRunner(forward, torch.ones(1, 8).to(GPU), MaxBatchShape(4, 4), **options)


def test_a_capture_that_runs_out_of_memory_costs_only_its_own_graph(fake_cuda):
    def exhaust(x):
        if len(x) == 4:
            raise torch.OutOfMemoryError("CUDA out of memory.")

    with fake_cuda() as mode:
        runner = doubling_runner(exhaust)
        with pytest.warns(UserWarning, match="Steps of 4 tokens.*lack of memory") as said:
            run_steps(runner, 3)
        assert len(said) == 1
        assert mode.runtime.replays == 0
        run_steps(runner, 1)
        assert mode.runtime.replays == 2


def test_a_capture_gets_the_memory_that_is_only_cached(fake_cuda):
    def exhaust(x):
        if not mode.runtime.cache_flushes:
            raise torch.OutOfMemoryError("CUDA out of memory.")

    with fake_cuda() as mode:
        run_steps(doubling_runner(exhaust), 1)
    assert mode.runtime.replays == 2


def test_a_failed_capture_reports_its_first_error(fake_cuda, monkeypatch):
    def capture_end(graph):
        graph.runtime.current_stream().capture = None
        raise RuntimeError("operation failed due to a previous error during capture")

    monkeypatch.setattr(queued.Graph, "capture_end", capture_end)
    with fake_cuda(), pytest.warns(UserWarning, match="not permitted when stream is capturing"):
        run_steps(doubling_runner(lambda x: x.cpu()), 1)


def test_a_capture_is_made_outside_inference_mode(fake_cuda):
    modes = []
    with fake_cuda(), torch.inference_mode():
        run_steps(doubling_runner(lambda x: modes.append(torch.is_inference_mode_enabled() or x.requires_grad)), 1)
    assert modes == [False]


@pytest.mark.parametrize(("may_capture", "failures_elsewhere", "replays"), [(True, 0, 2), (True, 1, 0), (False, 0, 0)])
def test_ranks_capture_all_or_none(fake_cuda, may_capture, failures_elsewhere, replays):
    votes = []

    def allreduce(tensors):
        votes.append(tensors[0].item())
        tensors[0].add_(failures_elsewhere)
        return Mock()

    with fake_cuda() as mode:
        run_steps(doubling_runner(tp_group=Mock(allreduce=allreduce), may_capture=may_capture), 1)
    assert votes == [not may_capture]
    assert mode.runtime.replays == replays


def test_a_stage_that_reduces_over_gloo_is_not_captured(fake_cuda, tmp_path):
    def allreduce(tensors):
        tensors[0].cpu()  # gloo waits for the device
        return Mock()

    write_model(tmp_path)
    with fake_cuda() as mode, warnings.catch_warnings(action="error", category=UserWarning):
        model = load(tmp_path, 1, "sim:0")
        group = model.blocks[0].tp_group = Mock(allreduce=Mock(side_effect=allreduce))
        stage = BlockStage(model, GPU, range(1), MaxBatchShape(4, 4), embeds=True)
        for _ in range(3):
            with streams.Stream(GPU).after(None):
                stage.run(ModelInput(np.array([1], np.int32), build_metadata([0], [0], [[0]])), None)
    assert group.allreduce.call_count == 3 * 2
    assert mode.runtime.replays == 0


def test_what_recovering_from_a_failed_capture_calls_is_still_in_pytorch():
    stubs = (Path(torch.__file__).parent / "_C" / "__init__.pyi").read_text()
    for name in ("_cuda_endAllocateToPool", "_cuda_releasePool"):
        assert f"def {name}(device: _int, mempool_id: tuple[_int, _int])" in stubs
