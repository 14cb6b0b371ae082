"""A checkpoint's generation settings, against transformers' own `generate`."""

import json
import warnings
from dataclasses import replace

import pytest
import torch
import transformers

from litgen import LLM, LitgenError, SamplingParams
from litgen.engine.proposer import NgramProposer
from tests.support.scheduling import override_scheduler_config
from tests.support.tiny import edit_json, their_greedy, write_checkpoint

PROMPT = [5, 6, 7, 8] * 3
GREEDY = SamplingParams(temperature=0, max_new_tokens=40)
END = 258

# Each is made from the tokens that the model generates with no settings.
SETTINGS = {
    "repetition_penalty": lambda plain: {"repetition_penalty": 1.7},
    "suppress_tokens": lambda plain: {"suppress_tokens": [plain[0], plain[5], 9999]},
    "begin_suppress_tokens": lambda plain: {"begin_suppress_tokens": plain[:3]},
    "bad words": lambda plain: {"bad_words_ids": [plain[2:5], plain[6:8], [plain[9]]]},
    "a bad word begun in the prompt": lambda plain: {"bad_words_ids": [[*PROMPT[-2:], plain[0]]]},
    "an end token as a bad word": lambda plain: {"bad_words_ids": [[plain[4]]], "eos_token_id": [END, plain[4]]},
    "no repeated tokens": lambda plain: {"no_repeat_ngram_size": 1},
    "no repeated pairs": lambda plain: {"no_repeat_ngram_size": 2},
    "no repeated triples": lambda plain: {"no_repeat_ngram_size": 3},
    "min_new_tokens": lambda plain: {"min_new_tokens": 5, "eos_token_id": [END, plain[4]]},
    "min_new_tokens just met": lambda plain: {"min_new_tokens": 4, "eos_token_id": [END, plain[4]]},
    "min_length": lambda plain: {"min_length": len(PROMPT) + 5, "eos_token_id": [END, plain[4]]},
    "min_length just met": lambda plain: {"min_length": len(PROMPT) + 4, "eos_token_id": [END, plain[4]]},
    "both minimums": lambda plain: {"min_length": 40, "min_new_tokens": 1, "eos_token_id": [END, plain[4]]},
}


@pytest.fixture
def folder(tmp_path):
    """A model that soon repeats itself, and whose head has just the tokenizer's tokens."""
    return write_checkpoint(tmp_path, "gpt2", vocab_size=END + 1)


def their_generate(folder, **options):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    return model.generate(torch.tensor([PROMPT]), max_new_tokens=40, **options)[0, len(PROMPT) :].tolist()


def our_generate(folder, params=GREEDY, **options):
    with LLM(folder, devices="cpu", **options) as llm:
        return llm.generate(PROMPT, params)[0]


@pytest.mark.parametrize("name", SETTINGS)
def test_a_setting_gives_transformers_tokens_however_steps_are_run(folder, name, monkeypatch):
    plain = their_generate(folder)
    edit_json(folder / "generation_config.json", **SETTINGS[name](plain))
    expected = their_generate(folder)
    assert expected != plain
    assert our_generate(folder, speculate=False).token_ids == expected

    def propose_rightly(_, request, max_tokens):
        return (PROMPT + expected)[request.num_tokens :][:max_tokens]

    with monkeypatch.context() as patch:  # so that every drafted row counts
        patch.setattr(NgramProposer, "propose", propose_rightly)
        assert our_generate(folder, speculate=True).token_ids == expected

    override_scheduler_config(monkeypatch, async_scheduling=True)
    assert our_generate(folder, speculate=False).token_ids == expected


def test_config_json_counts_only_without_a_generation_config(folder):
    plain = their_generate(folder)
    edit_json(folder / "config.json", no_repeat_ngram_size=2, do_sample=False)
    assert our_generate(folder).token_ids == plain
    (folder / "generation_config.json").unlink()
    assert our_generate(folder, SamplingParams(max_new_tokens=40)).token_ids == their_generate(folder) != plain


@pytest.mark.parametrize("name", ["presence_penalty", "frequency_penalty"])
def test_the_penalties_that_vllm_reads(folder, name):
    plain = our_generate(folder)
    expected = our_generate(folder, replace(GREEDY, **{name: 2.0}), speculate=False)
    edit_json(folder / "generation_config.json", **{name: 2.0})
    assert our_generate(folder) == expected != plain
    assert our_generate(folder, replace(GREEDY, **{name: 0})) == plain


def test_stop_strings_hold_unless_the_caller_gives_others(folder):
    edit_json(folder / "generation_config.json", suppress_tokens=list(range(94, END + 1)))  # leaves printable ASCII
    plain = our_generate(folder)
    stop = plain.text[4:6]
    edit_json(folder / "generation_config.json", stop_strings=[stop])
    stopped = our_generate(folder)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json"))
    assert stopped.token_ids == their_generate(folder, tokenizer=tokenizer)
    assert (stopped.text, stopped.finish_reason) == (plain.text.partition(stop)[0], "stop")
    assert our_generate(folder, replace(GREEDY, stop="never")) == plain


def test_min_new_tokens_as_an_option(folder):
    edit_json(folder / "generation_config.json", eos_token_id=[END, their_greedy(folder, PROMPT, 1)[0]])
    expected = their_generate(folder, min_new_tokens=7)
    assert len(expected) > 7
    with LLM(folder) as llm:
        assert llm.generate(PROMPT, replace(GREEDY, min_new_tokens=7))[0].token_ids == expected
        with pytest.raises(LitgenError, match="min_new_tokens is 41, more than max_new_tokens"):
            llm.generate(PROMPT, replace(GREEDY, min_new_tokens=41))
        with pytest.raises(LitgenError, match="min_new_tokens cannot be combined with a schema"):
            llm.generate(PROMPT, replace(GREEDY, min_new_tokens=7, json_schema={"type": "null"}))


def test_no_setting_keeps_an_answer_from_its_schema(folder):
    settings = dict(stop_strings=['"'], no_repeat_ngram_size=1, min_new_tokens=30, suppress_tokens=list(range(94)))
    edit_json(folder / "generation_config.json", **settings)
    result = our_generate(folder, replace(GREEDY, json_schema={"const": ["aa", "aa"]}))
    assert (json.loads(result.text), result.finish_reason) == (["aa", "aa"], "stop")


def test_settings_that_are_not_followed_are_named_once(folder):
    edit_json(folder / "generation_config.json", num_beams=4, eta_cutoff=0.1, max_length=30, typical_p=1.0, use_cache=0)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with LLM(folder) as llm:
            llm.generate([PROMPT, PROMPT], GREEDY)
    assert [str(warning.message) for warning in caught if "does not apply" in str(warning.message)] == [
        "litgen does not apply num_beams, eta_cutoff, max_length from the checkpoint's generation_config.json."
    ]


@pytest.mark.parametrize(
    ("name", "value"), [("suppress_tokens", "a"), ("bad_words_ids", [1]), ("no_repeat_ngram_size", 1.5)]
)
def test_a_damaged_setting_is_named(folder, name, value):
    edit_json(folder / "generation_config.json", **{name: value})
    with pytest.raises(LitgenError, match=rf"generation_config\.json.*{name} must be"):
        LLM(folder)
