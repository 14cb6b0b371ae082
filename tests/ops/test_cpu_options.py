"""The CPU kernels that only some families use, against the reference."""

from functools import partial

import pytest
import torch

from litgen.ops import cpu, reference
from litgen.ops.backend import WideNormSpec
from litgen.ops.batch import ForwardBatch, build_metadata
from tests.support.latent import ROUTERS, latent_case, routed_case
from tests.support.paging import attention_case
from tests.support.tiny import assert_close

SPANS = [(1100, 1), (31, 2), (120, 45), (0, 3)]


@pytest.mark.parametrize("name", ROUTERS)
@pytest.mark.parametrize("rows", [1, 23])
def test_routing_biases_and_the_clamp(name, rows):
    arguments = routed_case(name, rows)
    assert_close(cpu.fused_moe(*arguments), reference.fused_moe(*arguments), 2e-5)


@pytest.mark.parametrize("backend", [cpu, reference], ids=["cpu", "reference"])
@pytest.mark.parametrize("name", ["sigmoid", "grouped"])
def test_a_nan_logit_of_any_expert_spoils_its_token(backend, name):
    x, logits, *rest = routed_case(name, 36)
    logits[range(35), range(35)] = torch.nan
    out = backend.fused_moe(x, logits, *rest)
    assert out[:35].isnan().all()
    assert out[35].isfinite().all()


@pytest.mark.parametrize("window", [0, 8])
def test_sinks(window):
    case = attention_case(6, 2, 34, 17, SPANS, window)
    sinks = torch.tensor([-200, -1, 0, 2, 5, 200.0])
    found, _ = case.run(partial(cpu.attention, sinks=sinks))
    expected, _ = case.run(partial(reference.attention, sinks=sinks))
    assert_close(found, expected, 1e-5)


@pytest.mark.parametrize("shape", [(1, 8, 2, 2, 3), (20, 150, 19, 6, 35), (3, 544, 32, 64, 32)])
@pytest.mark.parametrize(("interleaved", "adapted"), [(False, False), (True, True)])
def test_latent_attention_ignores_unused_slots(shape, interleaved, adapted):
    case = latent_case(*shape, SPANS, interleaved, adapted)
    found, our_pool = case.run(cpu.latent_attention)
    expected, pool = case.run(reference.latent_attention)
    assert_close(found, expected, 2e-5)
    torch.testing.assert_close(our_pool, pool, equal_nan=True)


def test_a_latent_row_has_the_bits_that_it_has_in_a_prompt():
    case = latent_case(20, 150, 19, 6, 35, [(250, 30)])
    whole, case.pool = case.run(cpu.latent_attention)
    case.inputs = [tensor[17:18] for tensor in case.inputs]
    case.angles = case.angles[17:18]
    case.layout = build_metadata([267], [0], case.layout.page_tables)
    assert torch.equal(case.run(cpu.latent_attention)[0], whole[17:18])


@pytest.mark.parametrize("backend", [cpu, reference], ids=["cpu", "reference"])
@pytest.mark.parametrize("spoilt", [1, 2], ids=["key", "latent"])
def test_a_nan_latent_reaches_only_later_tokens(backend, spoilt):
    case = latent_case(2, 8, 2, 2, 3, [(0, 36)])
    clean, _ = case.run(backend.latent_attention)
    case.inputs[spoilt][5, 0] = torch.nan
    out, _ = case.run(backend.latent_attention)
    assert torch.equal(out[:5], clean[:5])
    assert out[5:36].isnan().all()


def test_rowwise_ops():
    x = torch.randn(2, 3, 280) * 3
    weight = torch.randn(200)
    batch = ForwardBatch.on(x.device, build_metadata([-1, 0, 6, 7, 14, 9000], [0] * 6, [[0]]))
    calls = {
        "concat": ([x[..., 3:40], x, x[..., 100:101], x[..., ::2]],),
        "scale": (x, weight[:1]),
        "softcap": (x * 20, 5.0),
        "scale_queries": (x, batch, 200, 0.3, 7),
        "qk_norm": (x, weight[:40], weight[40:80], 5, 1, 1e-2, 0.0, True),
        "wide_qk_norm": (x, weight, weight[:40], WideNormSpec(1e-2, 200, 80)),
    }
    for name, arguments in calls.items():
        assert_close(getattr(cpu, name)(*arguments), getattr(reference, name)(*arguments), 1e-5)
