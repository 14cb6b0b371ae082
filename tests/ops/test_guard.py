"""A step either replays to the same answer as calling it, or is refused."""

import contextlib
import subprocess
import sys

import numpy as np
import pytest
import torch

from litgen import ops
from litgen.ops.batch import MaxBatchShape, build_metadata
from tests.support.replaying import UNREPEATABLE

WIDTH = 8
MAX_SHAPE = MaxBatchShape(num_tokens=4, num_page_entries=1)
pytestmark = pytest.mark.usefixtures("mode")


@pytest.fixture(params=[torch.no_grad, torch.inference_mode])
def mode(request):
    with request.param():
        yield


def make_runner(step, weight):
    def forward(x, batch):
        return step(ops.linear(x, weight), weight)

    return ops.make_runner(forward, [weight], torch.zeros(1, WIDTH), MAX_SHAPE)


def assert_replays(step):
    weight = torch.randn(WIDTH, WIDTH)
    runner = make_runner(step, weight)
    for num_tokens in (3, 1, 4):
        x = torch.randn(num_tokens, WIDTH)
        metadata = build_metadata(range(num_tokens), [0] * num_tokens, [[0]])
        assert torch.equal(runner(x, metadata)[:num_tokens], step(ops.linear(x, weight), weight))


CPU_ONLY = {
    "strided view": lambda x, weight: ops.activate(x[:, :4], "relu"),
    "other than the step's tokens": lambda x, weight: ops.activate(x[-1:], "relu"),
    "scale kernel": lambda x, weight: ops.linear(x, ops.scale(weight, 0.5)),
}


@pytest.mark.parametrize("named", [*UNREPEATABLE, *CPU_ONLY])
def test_what_a_replay_would_skip_is_refused_by_name_and_leaves_nothing_behind(named):
    weight = torch.ones(WIDTH, WIDTH)
    with pytest.raises(ops.NotRecordableError, match=named):
        make_runner((UNREPEATABLE | CPU_ONLY)[named], weight)
    assert weight.eq(1).all()
    assert ops.add(weight, weight).eq(2).all(), "kernels are still being recorded"
    assert_replays(lambda x, weight: x)


def test_the_model_cannot_swallow_the_refusal():
    def step(x, weight):
        with contextlib.suppress(Exception):
            return x * 2
        return x

    with pytest.raises(ops.NotRecordableError, match="mul"):
        make_runner(step, torch.ones(WIDTH, WIDTH))


def test_an_operation_that_falls_back_to_the_reference_is_refused():
    bias = torch.ones(WIDTH, dtype=torch.float64)
    with pytest.raises(ops.NotRecordableError):
        make_runner(lambda x, weight: ops.linear(x, weight, bias), torch.ones(WIDTH, WIDTH))


@pytest.mark.parametrize(
    "step",
    [
        lambda x, weight: ops.activate(x.reshape(len(x), 2, -1).flatten(1).float().contiguous().detach(), "silu"),
        lambda x, weight: ops.linear(x, weight.T),
        lambda x, weight: ops.add(x, weight[0]),
        lambda x, weight: ops.add(*ops.add_norm(x, x, weight[0], None, 1e-5, False, 0.0)),
    ],
)
def test_views_and_constants_replay(step):
    assert_replays(step)


@pytest.mark.parametrize("factor", [2, 2.0, np.float32(2)])
def test_scale_takes_any_kind_of_number(factor):
    assert ops.scale(torch.ones(1, 3), factor).tolist() == [[2, 2, 2]]


@pytest.mark.parametrize("mode", [torch.no_grad], indirect=True)
def test_the_guard_does_not_import_the_compiler(mode):
    """It would add seconds to every start. The guard avoids it through a private hook of PyTorch's."""
    script = (
        "import sys, torch; from litgen.ops import guard\n"
        "x = torch.ones(2)\n"
        "with guard.only_ops(): x.view(1, 2)\n"
        "assert 'torch._dynamo' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
