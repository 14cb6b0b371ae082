"""The CPU's kernels on GGML's types, against the `gguf` package's weights."""

import pytest
import torch

from litgen.checkpoints.ggml_types import GGML_TYPES
from litgen.ops import cpu, reference
from litgen.ops.backend import RouterConfig
from litgen.ops.cpu import gemm
from litgen.ops.packed import QuantizedRows
from tests.support.ggml import ggml_case, mixed_case


def relative_error(found, expected):
    return float((found - expected).norm() / expected.norm())


def round_inputs_for(monkeypatch, arithmetic):
    """Without the instructions, LLVM's generic code has the same results."""
    monkeypatch.setattr(gemm, "HAS_VNNI", arithmetic == "quads")
    monkeypatch.setattr(gemm, "HAS_AVX2", arithmetic != "shorts")


# Each kernel takes seconds to compile. These have every feature of a layout in each arithmetic that takes it.
CASES = [
    *((name, "pairs") for name in ("Q4_0", "Q5_1", "Q2_K", "Q3_K", "Q4_K", "Q6_K", "MXFP4")),
    *((name, "quads") for name in ("Q8_0", "Q4_K", "Q5_K", "Q6_K", "IQ4_XS")),
    *((name, "shorts") for name in ("Q5_0", "Q8_0", "Q2_K", "Q6_K", "IQ4_NL")),
]


@pytest.mark.parametrize(("name", "arithmetic"), CASES)
def test_products(monkeypatch, name, arithmetic):
    """There are more rows and inputs than a kernel takes at once, and the outputs do not fill their panels."""
    round_inputs_for(monkeypatch, arithmetic)
    packed, values = ggml_case(name, 83, 2304, torch.bfloat16)
    x = torch.randn(151, 2304)
    found = cpu.linear(x, packed, None)
    error = relative_error(found, x.double() @ values.double().T)
    assert error < 5e-5 if arithmetic == "shorts" else 1e-3 < error < 7e-3
    for count in (1, 2, 7, 21):
        assert torch.equal(cpu.linear(x[-count:], packed, None), found[-count:]), "a row's bits depend on its batch"
    threads = torch.get_num_threads()
    try:
        torch.set_num_threads(2 if threads == 1 else 1)
        assert torch.equal(cpu.linear(x, packed, None), found), "the bits depend on the threads"
    finally:
        torch.set_num_threads(threads)


@pytest.mark.parametrize(("name", "arithmetic"), CASES)
def test_the_largest_sums_do_not_overflow(monkeypatch, name, arithmetic):
    """Row `i` has only code `i`, and every input is as large as its block allows."""
    round_inputs_for(monkeypatch, arithmetic)
    packed = ggml_case(name, 256, 256, torch.bfloat16)[0]
    codes = (torch.arange(256) % 2**packed.bits).to(torch.uint8)[:, None].expand(-1, 256)
    others = (None if buffer is None else buffer.transpose(1, 2).flatten(0, 1).clone() for buffer in packed.panels[1:])
    packed.write(0, QuantizedRows(codes, *others))
    x = torch.tensor([[1.0] * 4, [-1.0] * 4, [1, 1, 1, -1]]).repeat(1, 64)
    assert relative_error(cpu.linear(x, packed, None), x.double() @ packed.dequantise().double().T) < 1e-6


@pytest.mark.parametrize("name", GGML_TYPES)
def test_embedding_is_exact(name):
    packed, values = ggml_case(name, 21, 512)
    ids = torch.tensor([20, 0, 7, 16])
    assert torch.equal(cpu.embedding(packed, ids), values[ids])


@pytest.mark.parametrize("rows", [1, 70])
def test_experts_whose_rows_do_not_fill_panels(monkeypatch, rows):
    round_inputs_for(monkeypatch, "pairs")
    shapes = [(5 * 64, 96), (5 * 64, 96), (5 * 40, 64)]
    matrices, values = zip(*(ggml_case("MXFP4", *shape, torch.bfloat16) for shape in shapes), strict=True)
    x = torch.randn(rows, 96)
    logits = torch.rand(rows, 5).argsort() / 2
    router = RouterConfig(2, True, "silu")
    chosen, weights = reference.route(logits, router)
    gate, up, down = (matrix.unflatten(0, (5, -1))[chosen] for matrix in values)  # (rows, 2, outputs, inputs)
    hidden = torch.nn.functional.silu(gate @ x[:, None, :, None]) * (up @ x[:, None, :, None])
    expected = ((down @ hidden)[..., 0] * weights[..., None]).sum(1)
    assert relative_error(cpu.fused_moe(x, logits, *matrices, router), expected) < 2e-2


def test_a_mixed_weight_has_the_bits_of_its_parts():
    packed = mixed_case([("Q4_K", 40), ("Q6_K", 9), ("Q4_K", 16)], 256, torch.bfloat16)[0]
    x = torch.randn(19, 256)
    expected = torch.cat([cpu.linear(x, part, None) for part in packed.parts], -1)
    assert torch.equal(cpu.linear(x, packed, None), expected)
