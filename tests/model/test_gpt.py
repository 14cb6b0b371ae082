import copy

import pytest
import torch

from litgen import GPT, LLM, Config, LitgenError, SamplingParams
from litgen.model.presets import PRESETS
from litgen.ops import upcast_linear
from tests.support.tiny import assert_close, load, random_ids, their_logits, theirs


@pytest.mark.parametrize("name", ["llama", "gpt2", "bloom", "mistral", "qwen3_5"])
def test_padding_on_either_side_changes_no_logits(checkpoint, name):
    model, ids = load(checkpoint(name), 2), random_ids(3, 12)
    mask = torch.tensor([[1] * 12, [0] * 5 + [1] * 7, [1] * 4 + [0] * 8])
    whole, cached = model(ids, attention_mask=mask), model(ids, torch.arange(12), attention_mask=mask)
    following = random_ids(3, 1, seed=1)
    step = model(following, torch.tensor([12]))
    for row, real in enumerate(mask.bool()):
        expected = their_logits(checkpoint(name), torch.cat([ids[row, real], following[row]])[None])[0]
        assert_close(whole[row, real], expected[:-1])
        assert_close(cached[row, real], expected[:-1])
        assert_close(step[row, 0], expected[-1])


def test_a_call_without_input_pos_leaves_the_cache_alone(checkpoint):
    model, ids = load(checkpoint()), random_ids(1, 9)
    model(ids[:, :8], torch.arange(8))
    model(random_ids(1, 30, seed=1))
    assert_close(model(ids[:, 8:], torch.tensor([8]))[0, 0], their_logits(checkpoint(), ids)[0, 8])


def test_gradients_cross_the_cuts(checkpoint):
    model, other, ids = load(checkpoint(), 3), copy.deepcopy(theirs(str(checkpoint()))), random_ids(2, 9)
    with torch.enable_grad():
        model(ids).square().mean().backward()
        other(ids).logits.square().mean().backward()
    assert_close(model.transformer.wte.weight.grad, other.model.embed_tokens.weight.grad, 1e-5)


def test_16_bit_weights_differentiate_as_float32_ones(checkpoint, monkeypatch):
    monkeypatch.setattr(upcast_linear, "_UPCAST_CHUNK", 1000)
    monkeypatch.setattr(upcast_linear, "FEWEST_WEIGHTS", 0)
    narrow, ids = load(checkpoint(), precision="bf16-true"), random_ids(2, 9)
    wide = copy.deepcopy(narrow).float()
    with torch.enable_grad():
        for model in (narrow, wide):
            model(ids).square().mean().backward()
        x, weight = torch.randn(3, 400).double().requires_grad_(), torch.randn(5, 400).double().requires_grad_()
        options = dict(fast_mode=True, check_forward_ad=True, check_batched_grad=True)
        assert torch.autograd.gradcheck(
            upcast_linear.UpcastLinear.apply, (x, weight, torch.nn.functional.linear), **options
        )
    for found, expected in zip(narrow.parameters(), wide.parameters(), strict=True):
        torch.testing.assert_close(found.grad, expected.grad.bfloat16())
    with torch.enable_grad():
        x = torch.randn(3, 64)
        assert_close(*(torch.vmap(torch.func.jacrev(model.lm_head))(x) for model in (narrow, wide)))


@pytest.mark.parametrize("name", ["llama", "gpt2", "qwen3_5_moe"])
def test_replayed_calls_follow_what_a_user_changes(checkpoint, name):
    model, ids, seen = load(checkpoint(name), 2), random_ids(2, 9), []
    first = model(ids, torch.arange(9))
    kept, fc = first.clone(), model.lm_head
    for change in (
        lambda: model.transformer.h[0].norm_1.weight.data.mul_(2),
        lambda: setattr(model.transformer.h[1].norm_2, "eps", 0.5),
        lambda: setattr(model.transformer.h[2].norm_1, "weight", torch.nn.Parameter(torch.randn(64))),
        lambda: setattr(fc.weight, "data", fc.weight.data.as_strided(fc.weight.shape, (1, len(fc.weight)))),
        lambda: model.transformer.h.__delitem__(1),
        lambda: model.transformer.h[0].mlp.register_forward_hook(lambda _, __, out: seen.append(1) or -out),
    ):
        before = model(ids, torch.arange(9))
        change()
        after = model(ids, torch.arange(9))
        assert torch.equal(after, model(ids)) and not torch.equal(after, before)
        assert torch.equal(copy.deepcopy(model)(ids, torch.arange(9)), after)
    assert len(seen) == 3 and torch.equal(first, kept)


class Wrapper(torch.nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x, batch):
        return self.inner(x, batch)


BLOCK_CHANGES = {
    "restored": lambda blocks, backup: blocks.__setitem__(1, backup),
    "cast": lambda blocks, _: blocks[1].bfloat16(),
    "wrapped": lambda blocks, backup: blocks.__setitem__(1, Wrapper(backup)),
    "attention wrapped": lambda blocks, backup: setattr(blocks[1], "attn", Wrapper(backup.attn)),
}


@pytest.mark.parametrize("name", ["llama", "qwen3_5_moe"])
@pytest.mark.parametrize("change", BLOCK_CHANGES.values(), ids=BLOCK_CHANGES)
def test_a_changed_block_does_not_bring_its_own_cache(checkpoint, name, change):
    model, ids = load(checkpoint(name), 2, length=64), random_ids(6, 40)
    backup = copy.deepcopy(model.transformer.h[1])
    model(ids, torch.arange(40))
    change(model.transformer.h, backup)
    with pytest.raises(LitgenError, match="holds only 0"):
        model(ids[:, :1], torch.tensor([40]))
    model(ids[:, :39], torch.arange(39))
    assert_close(model(ids[:, 39:], torch.tensor([39])), model(ids)[:, 39:])


@pytest.mark.parametrize("change", BLOCK_CHANGES.values(), ids=BLOCK_CHANGES)
def test_an_open_llm_follows_a_changed_block(checkpoint, change):
    model, prompt = load(checkpoint(), 2, length=32), random_ids(70).tolist()
    backup, params = copy.deepcopy(model.transformer.h[1]), SamplingParams(temperature=0, max_new_tokens=8)
    with LLM.from_model(model, checkpoint(), max_seq_length=128) as llm:
        llm.generate(prompt, params)
        change(model.transformer.h, backup)
        answer = llm.generate(prompt, params)[0].token_ids
        assert model(torch.tensor([prompt + answer]))[0, 69:-1, :259].argmax(-1).tolist() == answer
    with LLM.from_model(model, checkpoint(), max_seq_length=128) as llm:
        assert llm.generate(prompt, params)[0].token_ids == answer


def test_changes_to_blocks_that_cannot_be_followed(checkpoint):
    model = load(checkpoint(), 2)
    blocks = model.transformer.h
    blocks[0].register_forward_hook(lambda *_: None)
    with LLM.from_model(model, checkpoint()) as llm:
        answer = iter(llm.stream("Hi", SamplingParams(max_new_tokens=50, ignore_eos=True, temperature=0)))
        next(answer)
        blocks[1].bfloat16()
        with pytest.raises(LitgenError, match="in the middle of an answer"):
            list(answer)
        del blocks[2]
        with pytest.raises(LitgenError, match="added or removed"):
            llm.generate("Hi")
    model.set_kv_cache(1)
    blocks.append(blocks[1])
    with pytest.raises(LitgenError, match="occurs twice"):
        model(random_ids(1, 3), torch.arange(3))
    blocks[-1] = torch.nn.Identity()
    with pytest.raises(LitgenError, match="holds 0 attention layers"):
        LLM.from_model(model, checkpoint())


def test_a_hook_may_keep_or_replace_a_blocks_output(checkpoint):
    model, ids, kept = load(checkpoint(), 2), random_ids(1, 9), []
    model.transformer.h[0].register_forward_hook(lambda _, __, out: kept.append(out))
    model(ids)
    assert_close(kept[0], theirs(str(checkpoint()))(ids, output_hidden_states=True).hidden_states[1])
    model.transformer.h[2].register_forward_hook(lambda _, __, out: out * 0)
    assert not model(ids).any()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((torch.tensor([[272]]),), "outside the model's vocabulary"),
        ((torch.tensor([[-1]]),), "outside the model's vocabulary"),
        ((torch.tensor([1]),), "shape"),
        ((torch.ones(1, 2),), "integers"),
        ((random_ids(1, 17),), "17 tokens, but max_seq_length is 16"),
        ((random_ids(1, 1), torch.tensor([5])), "holds only 0"),
        ((random_ids(1, 2), torch.tensor([0, 2])), "count up"),
    ],
)
def test_bad_input(checkpoint, arguments, message):
    with pytest.raises(LitgenError, match=message):
        load(checkpoint(), length=16)(*arguments)


def test_presets_have_the_published_sizes():
    with torch.device("meta"):
        sizes = {name: sum(weight.numel() for weight in GPT.from_name(name).parameters()) for name in PRESETS}
    assert sizes == {
        "pythia-14m": 14_067_712,
        "gpt2": 124_439_808,
        "SmolLM2-135M": 134_515_008,
        "Llama-3.2-1B": 1_235_814_400,
        "Llama-3.1-8B": 8_030_261_248,
    }
    with pytest.raises(LitgenError, match="no field n_layers"):
        Config.from_name("gpt2", n_layers=2)


def test_casting_leaves_the_rotary_tables_in_float32(checkpoint):
    model = load(checkpoint())
    tables = model.cos.clone()
    assert torch.equal(model.bfloat16().cos, tables)
