import pytest
import torch

from litgen.ops import cpu, reference
from tests.support.packing import ORDER_PER_EXPERT, PACKINGS, packed_case


@pytest.mark.parametrize("quant_config", PACKINGS, ids=str)
@pytest.mark.parametrize("shape", [(1, 5, 7), (1, 200, 300), (11, 50, 512)])
def test_products_and_lookups(quant_config, shape):
    rows, outputs, inputs = shape
    (packed, values), x, bias = (
        packed_case(quant_config, outputs, inputs),
        torch.randn(rows, inputs),
        torch.randn(outputs),
    )
    expected = (x.double() @ values.T + bias).float()
    for backend, tolerance in ((reference, 1e-6), (cpu, 5e-5)):
        found = backend.linear(x, packed, bias)
        torch.testing.assert_close(found, expected, atol=tolerance * expected.abs().max(), rtol=0)
    assert torch.equal(cpu.linear(x[-1:], packed, bias), found[-1:]), "a row's bits depend on its batch"
    if not quant_config.desc_act and not quant_config.smoothed:
        for backend in (reference, cpu):
            torch.testing.assert_close(backend.embedding(packed, torch.tensor([4, 0])), values[[4, 0]].float())


@pytest.mark.parametrize("quant_config", [*PACKINGS, ORDER_PER_EXPERT], ids=str)
def test_dequantising_restores_the_order_of_the_inputs(quant_config):
    packed, values = packed_case(quant_config, 35, 40)
    torch.testing.assert_close(packed.dequantise(), values.float())


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_rounding_the_inputs_hides_no_overflow(bad):
    x = torch.zeros(2, 64)
    x[0, 40] = bad
    found = cpu.linear(x, packed_case(PACKINGS[0], 8, 64)[0], None)
    assert not found[0].isfinite().any() and not found[1].any()
