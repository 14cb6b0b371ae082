import gc
import signal
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from litgen import LLM, LitgenError, SamplingParams, sequential
from litgen.engine.engine import Engine
from tests.support.tiny import assert_close, edit_json, load, random_ids, their_greedy, their_logits, theirs

GREEDY = SamplingParams(temperature=0, max_new_tokens=12, ignore_eos=True)
SEEDED = SamplingParams(temperature=1, seed=3, max_new_tokens=12, ignore_eos=True)
PROMPT = [5, 6, 7]


@pytest.fixture
def llm(checkpoint):
    with LLM(checkpoint(), devices="cpu,cpu") as llm:
        yield llm


def is_idle(llm):
    stats = llm.stats()
    return stats.num_running == 0 and stats.cache_usage == 0


def test_logprobs_are_the_models_raw_ones(llm, checkpoint):
    prompt = random_ids(300).tolist()
    llm.generate(prompt, GREEDY)  # so that there is a prefix which must not be reused
    (result,) = llm.generate(prompt, replace(SEEDED, logprobs=3, prompt_logprobs=3, repetition_penalty=1.5, top_k=9))
    tokens = prompt + result.token_ids
    expected = their_logits(checkpoint(), [tokens])[0].log_softmax(-1)
    assert result.prompt_logprobs[0] is None
    for scores, token, found in zip(expected, tokens[1:], result.prompt_logprobs[1:] + result.logprobs, strict=False):
        assert set(found) == {token, *scores.topk(3).indices.tolist()}
        assert_close(torch.tensor(list(found.values())), scores[list(found)])
    assert (len(result.prompt_logprobs), len(result.logprobs)) == (300, 12)


def test_repetition_penalty_is_that_of_transformers(llm, checkpoint):
    settings = dict(max_new_tokens=40, repetition_penalty=1.7, suppress_tokens=range(259, 272), eos_token_id=None)
    expected = theirs(str(checkpoint())).generate(torch.tensor([PROMPT]), **settings)
    ours = llm.generate(PROMPT, replace(GREEDY, max_new_tokens=40, repetition_penalty=1.7))
    assert ours[0].token_ids == expected[0, 3:].tolist()


def test_presence_and_frequency_penalties(llm, checkpoint):
    tokens = llm.generate(PROMPT, replace(GREEDY, max_new_tokens=60, presence_penalty=0.5, frequency_penalty=-0.4))[
        0
    ].token_ids
    logits = their_logits(checkpoint(), [PROMPT + tokens])[0, 2:, :259]
    for index, token in enumerate(tokens):
        counts = torch.bincount(torch.tensor(tokens[:index], dtype=torch.int64), minlength=259)
        assert token == (logits[index] - 0.5 * (counts > 0) + 0.4 * counts).argmax()


def test_results_are_flat_and_in_order(llm):
    results = llm.generate(["a", "bc"], [replace(SEEDED, num_samples=2), GREEDY])
    assert [len(result.prompt_token_ids) for result in results] == [1, 1, 2]
    assert results[0].token_ids != results[1].token_ids
    assert results[0] == llm.generate("a", SEEDED)[0]
    assert llm.generate([]) == []


def test_a_stream_joins_to_the_answer(llm):
    messages = [{"role": "user", "content": "Hi"}]
    assert "".join(llm.stream(messages, SEEDED)) == llm.chat(messages, SEEDED)[0].text


def test_the_generation_config_gives_defaults_and_end_ids(folder):
    expected = their_greedy(folder, PROMPT, 4)
    edit_json(folder / "generation_config.json", eos_token_id=[258, expected[3]], top_k=1)
    with LLM(folder) as llm:
        (result,) = llm.generate(PROMPT)
    assert (result.token_ids, result.finish_reason) == (expected, "stop")


def test_the_end_of_the_context(checkpoint):
    with LLM(checkpoint("gpt2")) as llm:
        with pytest.raises(LitgenError, match=r"Input 1: .*513 tokens.*512"):
            llm.generate([PROMPT, [1] * 513, PROMPT], GREEDY)
        (result,) = llm.generate([1] * 508, GREEDY)
    assert (len(result.token_ids), result.finish_reason) == (4, "length")


@pytest.mark.parametrize("prompt", ["", [272], [-1], [1.5], None, "x" * 100_000, "\ud800"])
def test_bad_prompts_leave_the_engine_usable(llm, checkpoint, prompt):
    with pytest.raises(LitgenError):
        llm.generate(prompt, GREEDY)
    assert llm.generate(PROMPT, GREEDY)[0].token_ids == their_greedy(checkpoint(), PROMPT, 12)


def test_float16_overflow_names_the_precision(folder, simulated):
    tensors = load_file(folder / "model.safetensors")
    tensors["model.layers.0.mlp.down_proj.weight"] *= 60_000
    save_file(tensors, folder / "model.safetensors")
    with LLM(folder, devices="sim:0", precision="16-true") as llm, pytest.raises(LitgenError, match="float16"):
        llm.generate(PROMPT, GREEDY)


def test_an_open_llm_borrows_the_cache(checkpoint):
    model, ids = load(checkpoint(), 2), torch.tensor([PROMPT])
    with LLM.from_model(model, checkpoint()) as llm:
        assert llm.generate(PROMPT, GREEDY)[0].token_ids == their_greedy(checkpoint(), PROMPT, 12)
        for use in (
            lambda: model(ids, torch.arange(3)),
            lambda: sequential(model, "cpu", 8, 1),
            lambda: LLM.from_model(model, checkpoint()),
        ):
            with pytest.raises(LitgenError, match="close"):
                use()
    assert_close(model(ids, torch.arange(3)), their_logits(checkpoint(), ids))


def test_close_frees_the_weights_at_once(llm):
    llm.generate(PROMPT, GREEDY)
    weight = weakref.ref(llm.model.transformer.h[0].mlp.proj.weight)
    gc.disable()
    try:
        llm.close()
        assert weight() is None
    finally:
        gc.enable()
    with pytest.raises(LitgenError, match="closed"):
        llm.generate(PROMPT)


def test_hooks_fire_for_every_token_until_removed(llm):
    before, lengths = llm.generate(PROMPT, GREEDY), []
    hook = llm.model.transformer.h[1].mlp.register_forward_hook(lambda _, __, out: lengths.append(out.shape[1]))
    assert llm.generate(PROMPT, GREEDY) == before
    hook.remove()
    assert llm.generate(PROMPT, GREEDY) == before
    assert lengths == [3] + [1] * 11


@pytest.mark.parametrize("change", ["replaced", "in place", "fused step", "setting"])
def test_changed_weights_drop_recordings_and_prefixes(llm, change):
    prompt, proj = random_ids(70).tolist(), llm.model.transformer.h[0].attn.proj
    before = llm.generate(prompt, GREEDY)[0].token_ids
    if change == "in place":
        proj.weight.neg_()
    elif change == "fused step":
        proj.weight.grad = proj.weight.clone()
        torch.optim.AdamW([proj.weight], lr=0.3, fused=True).step()
    elif change == "setting":
        llm.model.transformer.h[0].norm_1.eps = 1.0
    else:
        proj.weight = torch.nn.Parameter(-proj.weight)
    after = llm.generate(prompt, GREEDY)[0].token_ids
    assert after != before
    assert llm.model(torch.tensor([prompt + after]))[0, 69:-1, :259].argmax(-1).tolist() == after


def test_threads_get_their_own_answers(llm):
    prompts = [random_ids(5 + seed, seed=seed).tolist() for seed in range(24)]
    expected = llm.generate(prompts, SEEDED)
    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(lambda prompt: llm.generate(prompt, SEEDED)[0], prompts)) == expected


@pytest.mark.parametrize("presses", [1, 2])
def test_ctrl_c_frees_the_pages(llm, monkeypatch, presses):
    expected = llm.generate(PROMPT, SEEDED)
    steps = []
    step = Engine.step

    def interrupted(*arguments):
        steps.append(step(*arguments))
        for _ in range(presses * (len(steps) == 3)):
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(Engine, "step", interrupted)
    with pytest.raises(KeyboardInterrupt):
        llm.generate(PROMPT, SEEDED)
    assert len(steps) == 3 and is_idle(llm)
    assert llm.generate(PROMPT, SEEDED) == expected


def test_an_abandoned_stream_frees_its_pages(llm):
    stream = llm.stream(PROMPT, replace(GREEDY, max_new_tokens=400))
    next(stream)
    assert not is_idle(llm)
    del stream
    assert is_idle(llm)


def test_a_script_that_leaves_a_model_open_exits_quietly(checkpoint):
    code = f"from litgen import LLM; llm = LLM({str(checkpoint())!r}, devices='cpu'); llm.generate([1])"
    errors = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stderr
    assert [line for line in errors.splitlines() if not line.startswith("Compiling")] == []
