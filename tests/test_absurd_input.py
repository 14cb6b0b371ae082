"""Configs, run files and messages that once exhausted memory or escaped as some other error."""

import pytest

from litgen import LLM, LitgenError, SamplingParams
from litgen.cli.arguments import parse
from litgen.cli.run_file import read_run_file
from litgen.source import read_settings
from tests.support.tiny import edit_json

ALIAS_BOMB = "[&a0 [x, x]" + "".join(f", &a{i + 1} [*a{i}, *a{i}]" for i in range(40)) + "]"


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"num_hidden_layers": 10**9}, "num_hidden_layers"),
        ({"model_type": "mistral", "num_hidden_layers": 10**9}, "num_hidden_layers"),
        ({"model_type": "olmo", "num_hidden_layers": 10**9}, "num_hidden_layers"),
        ({"model_type": "gpt_neo", "attention_types": [[["global"], 10**13]]}, "attention_types"),
        ({"model_type": "mixtral", "num_local_experts": 10**9}, "num_local_experts"),
        ({"model_type": "gpt2", "n_positions": 10**30}, "context length"),
        ({"num_attention_heads": 10**9}, "num_attention_heads"),
        ({"vocab_size": 10**30}, "vocab_size"),
        ({"rope_scaling": {"rope_type": "linear", "factor": 10**400}}, "factor"),
        ({"hidden_act": []}, "wrong type"),
        ({"eos_token_id": "x"}, "eos_token_id"),
    ],
)
def test_an_absurd_config_is_refused(folder, changes, named):
    edit_json(folder / "config.json", **changes)
    with pytest.raises(LitgenError, match=named):
        LLM(folder)


def test_a_huge_context_is_cut_down(folder):
    edit_json(folder / "config.json", max_position_embeddings=10**30)
    with LLM(folder, max_memory="50MB") as llm:
        assert 512 < llm.max_seq_length < 10**6
        assert len(llm.generate("a", SamplingParams(max_new_tokens=2, ignore_eos=True))[0].token_ids) == 2


@pytest.mark.parametrize("value", ['!!int ""', "!!bool x", "!!timestamp x", "&a [*a]", ALIAS_BOMB], ids=range(5))
def test_bad_yaml_is_refused(tmp_path, value):
    path = tmp_path / "run.yaml"
    path.write_text(f"seed: {value}")
    with pytest.raises(LitgenError, match=r"run\.yaml"):
        read_settings(path)
    with pytest.raises(LitgenError, match=r"run\.yaml"):
        read_run_file(path, ())


def test_a_deeply_nested_option_is_refused(tmp_path):
    value = "[" * 100_000
    (tmp_path / "run.yaml").write_text(f"seed: '{value}'")
    for arguments in (["--seed", value], ["--config", str(tmp_path / "run.yaml")]):
        with pytest.raises(LitgenError, match="nested too deeply"):
            parse("generate", "", [SamplingParams], {}, ["model", *arguments])


def test_a_deeply_nested_prompt_is_refused(checkpoint):
    nested = []
    for _ in range(5000):
        nested = [nested]
    with LLM(checkpoint()) as llm:
        with pytest.raises(LitgenError, match="nested too deeply"):
            llm.start([{"role": "user", "content": "Hi", "extra": nested}])
        with pytest.raises(LitgenError, match="nested too deeply"):
            llm.encode_chat([{"role": "user", "content": "Hi"}], tools=nested)
        with pytest.raises(LitgenError, match="A prompt is"):
            llm.start(nested)
