import copy

import pytest
import torch

from litgen import LLM, LitgenError, SamplingParams, Tokenizer, sequential
from litgen.model.weights import base_weights
from tests.support.tiny import SMALL, assert_close, load, random_ids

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
