"""A CUDA graph is captured only from a step that holds nothing but `ops` calls."""

import pytest
import torch

from litgen import ops
from litgen.ops.batch import MaxBatchShape, build_metadata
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
