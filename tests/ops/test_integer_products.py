"""The CPU's products in integers: 16-bit weights, and quantised weights with 8-bit inputs."""

import os
import subprocess
import sys

import pytest
import torch

from litgen.ops import cpu, reference
from litgen.ops.cpu import gemm, simd
from tests.support.packing import ORDER_PER_EXPERT, PACKINGS, experts_case, packed_case

HALVES = [torch.bfloat16, torch.float16]
INTEGER_PACKINGS = PACKINGS[:4]


@pytest.fixture(autouse=True)
def _seeded():
    """`test_the_avx2_kernels` runs some of these without conftest.py."""
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _on_any_cpu(monkeypatch):
    """Without the instructions, LLVM's generic code has the same results."""
    monkeypatch.setattr(gemm, "HAS_VNNI", True)
    monkeypatch.setattr(gemm, "HAS_AVX2", True)


def relative_error(found, expected):
    return float((found - expected).norm() / expected.norm())


def assert_rows_stand_alone(x, weight, together):
    for count in {1, 2, 3, 4, 5, 7} & set(range(len(x))):
        assert torch.equal(cpu.linear(x[-count:], weight, None), together[-count:]), "a row's bits depend on its batch"


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("shape", [(1, 1, 32), (3, 64, 32), (5, 50, 96), (23, 131, 2112), (70, 403, 4192)])
def test_16_bit_weights_are_multiplied_more_exactly_than_float16_can(dtype, shape):
    rows, outputs, inputs = shape
    x = torch.randn(rows, inputs)
    weight = torch.randn(outputs, inputs).to(dtype)
    found = cpu.linear(x, weight, None)
    error = (found - x.double() @ weight.double().T).square().mean().sqrt() / inputs**0.5
    assert error < 2.1e-4  # what rounding the inputs alone to float16 costs
    assert_rows_stand_alone(x, weight, found)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("rows", [1, 9])
def test_parallel_vectors_of_any_size_do_not_overflow(dtype, rows):
    """They have the largest sum that their norms allow, and the norms pass powers of two."""
    signs = torch.randn(512).sign()
    for pattern in (signs, signs * (torch.arange(512) % 256 == 0), signs * (torch.arange(512) % 64 == 0)):
        weight = (2 ** torch.linspace(-12, 12, 385)[:, None] * pattern).to(dtype)
        x = 10 ** torch.linspace(-20, 20, rows)[:, None] * pattern
        torch.testing.assert_close(
            cpu.linear(x, weight, None).double(), x.double() @ weight.double().T, atol=0, rtol=6e-4
        )


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("rows", [2, 9])
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_what_is_not_finite_reaches_its_own_outputs_only(dtype, rows, bad):
    x = torch.randn(rows, 320)
    weight = torch.randn(20, 320).to(dtype)
    x[0, 300] = weight[17, 5] = bad
    x[1] = weight[3] = 0
    expected = x @ weight.float().T
    found = cpu.linear(x, weight, None)
    assert torch.equal(found.isfinite(), expected.isfinite())
    assert torch.equal(found == 0, expected == 0)


def test_a_weight_that_is_changed_in_place_is_read_again():
    x = torch.randn(8, 64)
    weight = torch.randn(16, 64).bfloat16()
    before = cpu.linear(x, weight, None)
    weight.data.mul_(1024)
    assert torch.equal(cpu.linear(x, weight, None), before * 1024)


@pytest.mark.parametrize("rows", [1, 23])
def test_16_bit_experts(rows):
    x = torch.randn(rows, 64)
    logits = torch.rand(rows, 5).argsort() / 2
    matrices = [torch.randn(shape).div(8).bfloat16() for shape in [(5 * 96, 64), (5 * 96, 64), (5 * 64, 96)]]
    router = experts_case(None, rows)[-1]
    expected = reference.fused_moe(x, logits, *(matrix.float() for matrix in matrices), router)
    assert relative_error(cpu.fused_moe(x, logits, *matrices, router), expected) < 2e-4


@pytest.mark.parametrize("quant_config", [config._replace(smoothed=False) for config in INTEGER_PACKINGS], ids=str)
@pytest.mark.parametrize("shape", [(1, 5, 16), (1, 200, 304), (11, 50, 512), (29, 117, 768)])
def test_inputs_that_fit_8_bits_are_multiplied_exactly(quant_config, shape):
    rows, outputs, inputs = shape
    packed, values = packed_case(quant_config, outputs, inputs, torch.bfloat16)
    x = torch.randint(-127, 128, (rows, inputs)).float()
    stored_order = torch.arange(inputs) if packed.order is None else packed.order
    x[:, stored_order[::16]] = 127  # so that every block's step is 1
    expected = x.double() @ values.T
    assert relative_error(cpu.linear(x, packed, None), expected) < 1e-6


@pytest.mark.parametrize("quant_config", INTEGER_PACKINGS, ids=str)
def test_only_16_bit_models_round_inputs_to_8_bits_and_not_in_the_head(quant_config):
    packed, values = packed_case(quant_config, 117, 768, torch.bfloat16)
    x = torch.randn(13, 768)
    expected = x.double() @ values.T
    found = cpu.linear(x, packed, None)
    assert 1e-3 < relative_error(found, expected) < 7e-3
    assert_rows_stand_alone(x, packed, found)
    packed.is_head = True
    assert relative_error(cpu.linear(x, packed, None), expected) < 5e-5
    packed.is_head = False
    assert relative_error(cpu.linear(x, packed.float(), None), expected) < 5e-5


@pytest.mark.parametrize("quant_config", [PACKINGS[0], PACKINGS[2], ORDER_PER_EXPERT], ids=str)
@pytest.mark.parametrize("rows", [1, 23])
def test_experts_with_8_bit_inputs(quant_config, rows):
    x, logits, *matrices, router = experts_case(quant_config, rows)
    expected = reference.fused_moe(x, logits, *matrices, router)
    found = cpu.fused_moe(x, logits, *(matrix.bfloat16() for matrix in matrices), router)
    assert relative_error(found, expected) < 2e-2


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_8_bit_inputs_hide_no_overflow(bad):
    x = torch.zeros(2, 64)
    x[0, 40] = bad
    found = cpu.linear(x, packed_case(PACKINGS[0], 8, 64, torch.bfloat16)[0], None)
    assert not found[0].isfinite().any() and not found[1].any()


@pytest.mark.skipif(not simd.HAS_AVX512, reason="the other tests run the narrower kernels already")
def test_the_avx2_kernels():
    selection = "shape3 or overflow or not_finite or any_step"
    cache_tests = __file__.replace("integer_products", "quantized_kv")
    command = [sys.executable, "-m", "pytest", "-q", "--noconftest", __file__, cache_tests, "-k", selection]
    avx2 = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma,+f16c"}
    subprocess.run(command, env=os.environ | avx2, check=True)
