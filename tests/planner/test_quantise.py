import copy

import pytest
import torch

from litgen import LLM, LitgenError, SamplingParams, Tokenizer, sequential
from litgen.loader.quantise import compute_channel_scales
from litgen.loader.weight_writer import write_floats
from litgen.model.weights import Role, base_weights
from litgen.planner.weight_spec import WeightSpec, quant_config_for
from tests.support.tiny import SMALL, assert_close, load, random_ids

CPU = torch.device("cpu")
PROSE = (
    "The river rose for three days, and on the fourth the miller moved his sacks to the loft. His daughter, who kept "
    "the accounts, said that they would lose more to the mice than to the water, and by spring it was clear that she "
    "had been right. They bought a cat from the ferryman, and thought no more about it until the next flood."
)


def test_the_divergence_on_a_real_model():
    ids = torch.tensor([Tokenizer(SMALL).encode(PROSE)])
    exact = load(SMALL, precision="32-true")(ids).log_softmax(-1)

    def divergence(model):
        return (exact.exp() * (exact - model(ids).log_softmax(-1))).sum(-1).mean()

    assert divergence(load(SMALL)) < 5e-6
    int8 = load(SMALL, quantize="int8")
    assert 0 < divergence(int8) < 0.0045  # that of llama.cpp's Q8_0, which also rounds its inputs to 8 bits
    assert 0 < divergence(int8.float()) < 0.003
    assert 0 < divergence(load(SMALL, quantize="int4")) < 0.227  # Q4_0's


@pytest.mark.parametrize(("quantize", "share"), [("int8", 0.29), ("int4", 0.2)])
def test_every_way_in_gives_the_same_packed_model(checkpoint, simulated, quantize, share):
    folder, ids = checkpoint("llama-tied"), random_ids(1, 9)
    plain, streamed = load(folder), load(folder, quantize=quantize)
    sizes = [sum(weight.nbytes for weight in base_weights(model).values()) for model in (streamed, plain)]
    expected = streamed(ids)
    assert sizes[0] < share * sizes[1] and streamed.is_tied
    assert torch.equal(sequential(plain, "cpu", 16, 2, quantize=quantize)(ids), expected)
    assert torch.equal(copy.deepcopy(streamed).double().float()(ids), expected)
    with LLM(folder, devices="cpu,cpu", quantize=quantize) as llm:
        (result,) = llm.generate(ids[0], SamplingParams(temperature=0, max_new_tokens=1))
    assert result.token_ids == [expected[0, -1, :259].argmax()]
    assert_close(sequential(streamed, "sim:0", 16, 3, quantize=quantize)(ids).cpu(), expected, 2e-3)
    assert torch.equal(sequential(streamed, "cpu", 16, 1, checkpoint=folder)(ids), load(folder)(ids))


def random_matrix():
    return torch.randn(384, 256, generator=torch.Generator().manual_seed(0))


def int4_error(weight):
    quant_config = quant_config_for(weight.shape, Role.OTHER, "int4")
    spec = WeightSpec(shape=weight.shape, dtype=weight.dtype, quant_config=quant_config, device=CPU)
    packed = spec.allocate()
    write_floats("weight", lambda rows: [(0, weight)], spec, packed)
    return packed.dequantise() - weight


def rms(values):
    return values.square().mean().sqrt()


@pytest.mark.parametrize(
    ("num_large_rows", "large", "small"),
    [pytest.param(4, 60, 0.03, id="super weights"), pytest.param(256, 2, 0.05, id="values below queries and keys")],
)
def test_int4_keeps_the_small_weights_of_a_column_that_is_large_in_other_rows(num_large_rows, large, small):
    weight = random_matrix()
    weight[:num_large_rows, 7] *= large
    weight[num_large_rows:, 7] *= small  # as training leaves the weights of a huge input
    error = int4_error(weight)[num_large_rows:]
    assert rms(error[:, 7]) < small
    assert rms(error) < 0.08


def test_int4_does_not_take_a_pruned_column_for_a_small_one():
    weight = random_matrix()
    weight[64:, ::8] = 0
    assert rms(int4_error(weight)) < 0.08


def test_channel_scales_depend_on_neither_chunks_nor_strides():
    weight = random_matrix()
    whole = compute_channel_scales([(0, weight)], 256, CPU)
    by_row = [(index, row[None]) for index, row in enumerate(weight)]
    assert torch.equal(compute_channel_scales(by_row, 256, CPU), whole)
    assert torch.equal(compute_channel_scales([(0, weight.t().contiguous().t())], 256, CPU), whole)


def test_int4_keeps_a_matrix_of_zeros():
    assert not int4_error(torch.zeros(16, 64)).any()


def test_awkward_weights(checkpoint):
    model = load(checkpoint())
    weight = model.transformer.h[0].mlp.proj.weight
    weight[0], weight[1], weight[:, 5] = 0, 0.25, 0
    original = weight.clone()
    packed = sequential(model, "cpu", 8, 1, quantize="int4").transformer.h[0].mlp.proj.weight
    assert_close(packed.rows(torch.arange(len(packed))), original, 0.07)
    model = load(checkpoint())
    model.transformer.h[0].mlp.proj.weight[0, 0] = torch.nan
    with pytest.raises(LitgenError, match=r"mlp\.proj\.weight cannot be quantised"):
        sequential(model, "cpu", 8, 1, quantize="int8")


def test_litgpts_values_point_to_int4(checkpoint):
    with pytest.raises(LitgenError, match="use int4"):
        LLM(checkpoint(), quantize="bnb.nf4")
