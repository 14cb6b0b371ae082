"""The CPU kernels against the reference."""

import os
import subprocess
import sys

import pytest
import torch

from litgen.ops import cpu, reference
from litgen.ops.backend import SamplingMetadata
from litgen.ops.reference import ACTIVATIONS
from tests.support.packing import ORDER_PER_EXPERT, PACKINGS, experts_case
from tests.support.paging import attention_case, recurrence_case
from tests.support.tiny import assert_close

DTYPES = [torch.float32, torch.bfloat16, torch.float16]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(1, 1, 1), (1, 7, 31), (3, 64, 32), (5, 50, 100), (23, 131, 2113), (70, 400, 4200)])
def test_linear_in_float32(dtype, shape):
    rows, outputs, inputs = shape
    x, weight, bias = torch.randn(rows, inputs), (torch.randn(outputs, inputs) / inputs**0.5), torch.randn(outputs)
    weight, bias = weight.to(dtype), bias.to(dtype)

    def linear(rows):
        if dtype != torch.float32 and inputs % 32 == 0:  # `cpu.linear` would multiply these as integers
            return cpu.float32_linear(rows, weight) + bias
        return cpu.linear(rows, weight, bias)

    result = linear(x)
    assert_close(result, (x.double() @ weight.double().T + bias).float(), 1e-5)
    assert torch.equal(linear(x[-1:]), result[-1:]), "a row's bits depend on its batch"


@pytest.mark.parametrize("dtype", DTYPES[1:])
def test_every_16_bit_value_widens_exactly(dtype):
    table = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype).view(-1, 64)
    widened = cpu.embedding(table, torch.arange(len(table)))
    torch.testing.assert_close(widened, table.float(), atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize("centre", [False, True])
@pytest.mark.parametrize("width", [2, 33, 576])
def test_norm(centre, width):
    x, weight, bias = torch.randn(2, 3, width) + 3, torch.randn(width), torch.randn(width) if centre else None
    assert_close(cpu.norm(x, weight, bias, 1e-2, centre, 1.0), reference.norm(x, weight, bias, 1e-2, centre, 1.0), 1e-5)


@pytest.mark.parametrize("centre", [False, True])
@pytest.mark.parametrize("width", [2, 33, 576])
def test_add_norm_has_the_bits_of_add_then_norm(centre, width):
    x, residual = torch.randn(2, 2, 3, width)
    arguments = (torch.randn(width), torch.randn(width) if centre else None, 1e-2, centre, 1.0)
    out, total = cpu.add_norm(x, residual, *arguments)
    assert torch.equal(total, x + residual)
    assert torch.equal(out, cpu.norm(total, *arguments))
    assert_close(out, reference.add_norm(x, residual, *arguments)[0], 1e-5)


@pytest.mark.parametrize("kind", ACTIVATIONS)
def test_activations(kind):
    x = torch.cat([torch.linspace(-12, 12, 997), torch.tensor([-1e4, -100, 0, 100, 1e4])])[None]
    for times in (None, torch.randn_like(x)):
        torch.testing.assert_close(
            cpu.activate(x, kind, times), reference.activate(x, kind, times), atol=5e-6, rtol=1e-6
        )


@pytest.mark.parametrize("heads", [(1, 1, 8, 0), (9, 3, 64, 32), (8, 1, 80, 10), (4, 4, 34, 17)])
@pytest.mark.parametrize("spans", [[(0, 1)], [(0, 70)], [(700, 1), (31, 2), (120, 45), (0, 3)]])
@pytest.mark.parametrize("reach", [(0, False), (8, False), (200, True), (0, True)])
def test_attention_ignores_unused_slots(heads, spans, reach):
    case = attention_case(*heads, spans, *reach)
    (ours, our_pool), (expected, pool) = case.run(cpu.attention), case.run(reference.attention)
    assert_close(ours, expected, 1e-5)
    torch.testing.assert_close(our_pool, pool, equal_nan=True)


def test_recurrence():
    torch.testing.assert_close(
        recurrence_case(cpu.gated_delta_rule), recurrence_case(reference.gated_delta_rule), equal_nan=True
    )


@pytest.mark.parametrize("quant_config", [None, PACKINGS[0], PACKINGS[1], PACKINGS[4], ORDER_PER_EXPERT], ids=str)
@pytest.mark.parametrize("rows", [1, 23])
def test_experts(quant_config, rows):
    arguments = experts_case(quant_config, rows)
    expected = reference.fused_moe(*arguments)
    assert_close(cpu.fused_moe(*arguments), expected, 1e-4 * expected.abs().max())


def test_bits_do_not_depend_on_threads():
    case, x, weight = attention_case(9, 3, 64, 32, [(600, 5), (0, 40)]), torch.randn(9, 300), torch.randn(500, 300)
    threads, results = torch.get_num_threads(), []
    try:
        for count in (1, 2):
            torch.set_num_threads(count)
            results.append((case.run(cpu.attention)[0], cpu.linear(x, weight, None)))
    finally:
        torch.set_num_threads(threads)
    torch.testing.assert_close(*results, atol=0, rtol=0)


def test_wrong_shapes_never_reach_a_kernel():
    with pytest.raises(RuntimeError, match="Expected a tensor of shape"):
        cpu.linear(torch.zeros(1, 8), torch.zeros(4, 7), None)


@pytest.mark.parametrize("backend", [cpu, reference])
@pytest.mark.parametrize("cuts", [(0, 1.0, 0.0), (5, 1.0, 0.0), (0, 0.6, 0.0), (0, 1.0, 0.2), (40, 0.8, 0.05)])
def test_sampling_follows_the_distribution_that_transformers_defines(backend, cuts):
    from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

    top_k, top_p, min_p = cuts
    logits, count = torch.randn(1, 1500) * 3, 1000
    scores = TopKLogitsWarper(top_k or 1500)(None, logits / 0.7)
    wanted = MinPLogitsWarper(min_p)(None, TopPLogitsWarper(top_p)(None, scores)).softmax(-1)[0]
    tokens = backend.sample(
        logits.expand(count, -1), [SamplingMetadata(0.7, *cuts, (i + 0.5) / count) for i in range(count)]
    )
    shares = torch.bincount(tokens, minlength=1500) / count
    assert_close(shares, wanted, 1.01 / count)
    assert not shares[wanted == 0].any()


@pytest.mark.parametrize("backend", [cpu, reference])
def test_logits_that_are_not_numbers_give_no_token(backend):
    logits = torch.tensor([[0, torch.nan, 1], [0, torch.inf, 1], [0, 2, 1]])
    assert backend.sample(logits, [SamplingMetadata(0, 0, 1, 0, 0)] * 3).tolist() == [-1, -1, 1]


@pytest.mark.skipif(os.uname().machine != "x86_64", reason="names x86 CPUs")
def test_a_cpu_with_no_vector_extensions_and_nowhere_to_cache(tmp_path):
    script = (
        "import torch; from litgen.ops import cpu\n"
        "x, w = torch.randn(5, 70), torch.randn(9, 70).half()\n"
        "torch.testing.assert_close(cpu.linear(x, w, None), x @ w.float().T)"
    )
    plain = {"NUMBA_CPU_NAME": "x86-64", "NUMBA_CPU_FEATURES": "", "NUMBA_CACHE_LOCATOR_CLASSES": "ZipCacheLocator"}
    subprocess.run([sys.executable, "-c", script], env=os.environ | plain, check=True)
