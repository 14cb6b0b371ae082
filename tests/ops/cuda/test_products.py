"""Which kernels a step's products take, and what happens when one of them fails its self-check."""

import pytest
import torch

from litgen.ops import cuda, reference
from litgen.ops.backend import NO_VECTORS, Gate, Projection
from litgen.ops.cuda import launch, matmul, mixture, self_check
from litgen.ops.lora import LoRAWeights, StackedLoRA
from tests.support.gpu_checks import close
from tests.support.packing import PACKINGS, experts_case, packed_case
from tests.support.paging import DEVICE, record_launches

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
HALF = torch.float16


def noise(*shape):
    return torch.randn(shape).to(DEVICE, HALF)


@pytest.fixture
def launches(monkeypatch):
    monkeypatch.setattr(matmul, "time_over_cublas", lambda x, weight, height: 1.0)
    torch.manual_seed(0)
    return record_launches(monkeypatch)


def kernels_of(launches, operation):
    """Return what an operation launches once its self-check is done."""
    operation()
    launches.clear()
    operation()
    return launches


@pytest.mark.parametrize(
    ("num_rows", "expected"), [(1, ["_gemm", "_sum_parts"]), (70, ["_gemm", "_sum_parts"]), (257, ["_dequantise"])]
)
def test_a_packed_matrix_is_written_out_only_for_many_rows(launches, num_rows, expected):
    weight, _ = packed_case(PACKINGS[0], 16, 1024, HALF, DEVICE)
    x = noise(num_rows, 1024)
    assert kernels_of(launches, lambda: cuda.linear(x, weight, None)) == expected


def test_a_gated_product_is_one_kernel_and_one_more_for_each_adapter(launches):
    x = noise(2, 32)
    plain = Projection(noise(16, 32))
    assert kernels_of(launches, lambda: cuda.fused_linear(x, plain, Gate(plain, "silu"))) == ["_gemm"]
    lora = StackedLoRA({1: LoRAWeights(noise(2, 32), noise(2, 16))}, 2, x, is_embedding=False)
    adapted = plain._replace(lora=lora)
    found = kernels_of(launches, lambda: cuda.fused_linear(x, adapted, Gate(adapted, "silu")))
    assert found == ["_shrink", "_shrink", "_gemm"]


def test_experts_take_four_kernels_and_tied_logits_do_not_fail_the_check(launches):
    x, logits, *rest = experts_case(None, 3, HALF, DEVICE)
    found = kernels_of(launches, lambda: cuda.fused_moe(x, torch.zeros_like(logits), *rest))
    assert found == ["_route", "_expert_gemm", "_expert_gemm", "_sum_parts"]


@pytest.mark.parametrize(
    ("capability", "num_tokens", "quant_config", "expected"),
    [
        ((9, 0), 300, None, True),
        ((9, 0), 256, None, False),
        ((8, 9), 300, None, False),
        ((9, 0), 300, PACKINGS[0], False),
    ],
)
def test_the_grouped_product_takes_plain_prompts_on_sm_90(monkeypatch, capability, num_tokens, quant_config, expected):
    monkeypatch.setattr(launch, "capability", lambda device: capability)
    x, logits, *matrices, _ = experts_case(quant_config, num_tokens, torch.bfloat16)
    assert mixture.suits_grouped_mm(x, logits, matrices, NO_VECTORS) == expected


def test_a_failed_kernel_leaves_the_others_running(launches, monkeypatch):
    def fails(*_):
        try:
            raise ValueError("the first error")
        except ValueError as error:
            raise RuntimeError("what followed from it") from error

    monkeypatch.setattr(matmul, "gemm", fails)
    x = noise(2, 32)
    weight, values = packed_case(PACKINGS[0], 16, 32, HALF, DEVICE)
    with pytest.warns(UserWarning, match="gemm kernel does not build.*the first error") as said:
        assert kernels_of(launches, lambda: cuda.linear(x, weight, None)) == ["_dequantise"]
    assert len(said) == 1
    close(cuda.linear(x, weight, None), x.cpu().double() @ values.T, HALF)
    assert list(self_check.fallbacks(x.device)) == ["gemm"]
    assert self_check.is_trusted(x.device)


def test_a_fallback_that_waits_for_the_device_stops_graphs(launches, monkeypatch):
    monkeypatch.setattr(mixture, "fused_moe", lambda x, *_, height: x)
    arguments = experts_case(None, 3, HALF, DEVICE)
    with pytest.warns(UserWarning, match="fused_moe kernel does not agree"):
        assert torch.equal(cuda.fused_moe(*arguments), reference.fused_moe(*arguments))
    assert not self_check.is_trusted(arguments[0].device)


def test_a_missing_compiler_is_said_once_and_names_gcc(launches, monkeypatch):
    def no_compiler(*_):
        raise RuntimeError("Failed to find C compiler. Please specify via CC environment variable.")

    monkeypatch.setattr(launch, "run", no_compiler)
    x = noise(2, 32)
    with pytest.warns(UserWarning, match="install gcc") as said:
        assert torch.equal(cuda.activate(x, "relu", None), x.relu())
        cuda.norm(x, x[0], None, 1e-5, False, 0.0)
    assert len(said) == 1
