"""Rotary settings as people and tools write them in a config, against transformers."""

import json

import pytest

from litgen import LLM, Config, LitgenError, SamplingParams
from tests.support.tiny import assert_close, edit_json, load, random_ids, their_greedy, their_logits, write_checkpoint

YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
GREEDY = SamplingParams(temperature=0, max_new_tokens=4, ignore_eos=True)


def add_rope_scaling(folder, scaling):
    """Edit the config as model cards describe, in the spelling of transformers 4."""
    settings = json.loads((folder / "config.json").read_text())
    settings["rope_theta"] = settings.pop("rope_parameters")["rope_theta"]
    (folder / "config.json").write_text(json.dumps(settings | {"rope_scaling": scaling}))


@pytest.mark.parametrize(("max_positions", "context"), [(32, 128), (40, 128), (160, 160)])
def test_yarn_lengthens_the_context(tmp_path, max_positions, context):
    add_rope_scaling(write_checkpoint(tmp_path, "qwen3", max_position_embeddings=max_positions), YARN)
    assert Config.from_checkpoint(tmp_path).block_size == context
    prompt = random_ids(120).tolist()
    with LLM(tmp_path) as llm:
        assert_close(llm.model(random_ids(1, context)), their_logits(tmp_path, random_ids(1, context)))
        assert llm.generate(prompt, GREEDY)[0].token_ids == their_greedy(tmp_path, prompt, 4)


def test_scaling_added_beside_rope_parameters_keeps_the_trained_base(tmp_path):
    for name in ("old", "new"):
        write_checkpoint(tmp_path / name, "qwen3", max_position_embeddings=32, rope_theta=500.0)
    add_rope_scaling(tmp_path / "old", YARN)
    edit_json(tmp_path / "new/config.json", rope_scaling=YARN)
    assert_close(load(tmp_path / "new")(random_ids(1, 100)), their_logits(tmp_path / "old", random_ids(1, 100)))


def test_dynamic_scaling_runs_up_to_the_trained_length(tmp_path):
    add_rope_scaling(
        write_checkpoint(tmp_path, "llama", max_position_embeddings=64), {"type": "dynamic", "factor": 2.0}
    )
    assert_close(load(tmp_path)(random_ids(1, 64)), their_logits(tmp_path, random_ids(1, 64)))
    with pytest.raises(LitgenError, match="dynamic rotary scaling is supported up to the trained 64"):
        LLM(tmp_path, max_seq_length=65)
    with pytest.raises(LitgenError, match="dynamic rotary scaling is supported up to the trained 64"):
        Config.from_checkpoint(tmp_path, block_size=65)


@pytest.mark.parametrize("scaling", [{}, {"type": "default"}, {"type": "linear", "factor": 2.0}, YARN])
def test_a_key_that_transformers_ignores_loads_with_a_notice(folder, scaling):
    add_rope_scaling(folder, scaling | {"edited_by": "trainer"})
    with pytest.warns(UserWarning, match="edited_by"):
        assert_close(load(folder)(random_ids(1, 40)), their_logits(folder, random_ids(1, 40)))


@pytest.mark.parametrize(
    ("scaling", "named"),
    [
        (YARN | {"llama_4_scaling_beta": 0.1}, "llama_4_scaling_beta"),
        ({"type": "dynamic", "factor": 1.0, "alpha": 1000.0}, "alpha"),
        (YARN | {"factor": "4"}, "positive factor"),
        ({"factor": 4.0}, "type None"),
        ({"full_attention": YARN}, "each type of layer"),
        ("yarn", "rope_scaling"),
    ],
)
def test_scaling_that_is_not_followed_is_refused(folder, scaling, named):
    add_rope_scaling(folder, scaling)
    with pytest.raises(LitgenError, match=named):
        Config.from_checkpoint(folder)
