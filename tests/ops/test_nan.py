"""A NaN reaches the logits of every token that depends on it, and of no other."""

import numpy as np
import pytest
import torch

from litgen import LLM, SamplingParams
from litgen.errors import RequestError
from litgen.executor.io import INVALID_TOKEN, LogitEdits, SamplingBatch
from litgen.executor.sampler import Sampler
from litgen.ops import cpu, reference
from litgen.ops.backend import SamplingMetadata
from litgen.ops.packed import Packed, QuantConfig, QuantizedRows
from tests.support import tiny
from tests.support.packing import experts_case
from tests.support.paging import assert_nan_is_causal, attention_case

BACKENDS = pytest.mark.parametrize("backend", [cpu, reference], ids=["cpu", "reference"])


@pytest.mark.parametrize("with_gradients", [False, True], ids=["cpu", "reference"])
@pytest.mark.parametrize("name", ["llama", "gpt2", "qwen3_moe-normalised", "qwen3_5_moe"])
def test_a_nan_in_any_weight_reaches_the_logits(checkpoint, name, with_gradients):
    model = tiny.load(checkpoint(name)).requires_grad_(False)
    ids = torch.tensor([[0, 5, 9]])
    with torch.set_grad_enabled(with_gradients):
        clean = model(ids)[0, -1]
        for weight_name, weight in model.named_parameters():
            values = weight.view(-1)
            original = values[0].item()
            values[0] = 1000
            is_used = not torch.equal(model(ids)[0, -1], clean)  # an expert may not be chosen
            values[0] = torch.nan
            assert model(ids)[0, -1].isnan().any() or not is_used, weight_name
            values[0] = original


@BACKENDS
@pytest.mark.parametrize("kind", reference.ACTIVATIONS)
def test_activations(backend, kind):
    assert backend.activate(torch.full((1, 40), torch.nan), kind, None).isnan().all()


@BACKENDS
def test_a_router_logit_of_any_expert(backend):
    x, logits, *rest = experts_case(None, 6)
    logits[range(5), range(5)] = torch.nan
    out = backend.fused_moe(x, logits, *rest)
    assert out[:5].isnan().all()
    assert out[5].isfinite().all()


@BACKENDS
def test_the_nan_code_of_fp8(backend):
    weight = Packed((3, 256), QuantConfig("fp8", 128, torch.float32), torch.float32, torch.device("cpu"))
    codes = torch.full((3, 256), 0xFE, dtype=torch.uint8)  # -448
    codes[0, 3] = 0x7F
    codes[2, 200] = 0xFF
    weight.write(0, QuantizedRows(codes, torch.ones(3, 2), torch.zeros(3, 2, dtype=torch.uint8)))
    x = torch.ones(1, 256)
    expected = x @ codes.view(torch.float8_e4m3fn).float().T
    torch.testing.assert_close(backend.linear(x, weight, None), expected, equal_nan=True)


@BACKENDS
@pytest.mark.parametrize("column", [0, 8, 16], ids=["query", "key", "value"])
@pytest.mark.parametrize("span", [(0, 1), (0, 5), (0, 70), (40, 1), (40, 5)])
def test_attention(backend, column, span):
    case = attention_case(1, 1, 8, 0, [span])
    case.qkv[0, column] = torch.nan
    out, _ = case.run(backend.attention)
    num_affected = 1 if column == 0 else span[1]
    assert out[:num_affected].isnan().any(-1).all()


@BACKENDS
def test_attention_scores_that_are_all_minus_infinity(backend):
    case = attention_case(1, 1, 8, 0, [(0, 3)])
    case.qkv[:, 0] = torch.inf
    case.qkv[:, 8] = -1
    assert case.run(backend.attention)[0][:3].isnan().any(-1).all()


@BACKENDS
def test_a_later_token_does_not_spoil_earlier_ones(backend):
    assert_nan_is_causal(lambda case: case.run(backend.attention)[0])


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_banning_a_token_does_not_hide_its_logit(bad):
    logits = torch.tensor([[0.0, bad, 5.0], [0.0, 9.0, 5.0]])
    edits = {row: LogitEdits(banned_ids=np.array([1, 2])) for row in range(2)}
    greedy = SamplingMetadata(temperature=0.0, top_k=0, top_p=1.0, min_p=0.0, uniform=0.0)
    output = Sampler(3)(logits, SamplingBatch([0, 1], [greedy, greedy], edits))
    assert output.to_model_output().sampled_token_ids == [INVALID_TOKEN, 0]


@pytest.mark.parametrize("name", ["llama", "qwen3_5_moe"])
def test_a_failed_request_leaves_nothing_in_the_cache_that_fails_another(checkpoint, name):
    params = SamplingParams(temperature=0, max_new_tokens=3, ignore_eos=True)
    prefix = list(range(64))
    model = tiny.load(checkpoint(name, tie_word_embeddings=False))
    model.transformer.wte.weight[200] = torch.nan
    with LLM.from_model(model, checkpoint(name), max_seq_length=128, max_batch_size=1) as llm:
        with pytest.raises(RequestError, match="not finite"):
            llm.generate([*prefix, *[200] * 30], params)
        for prompt in ([*prefix, 7], [3, 4]):
            expected = tiny.their_greedy(checkpoint(name, tie_word_embeddings=False), prompt, 3)
            assert llm.generate(prompt, params)[0].token_ids == expected
