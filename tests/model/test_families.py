"""Every family against transformers, on tiny random models."""

import json
import shutil
from itertools import pairwise

import pytest
import torch
import transformers
from safetensors.torch import save_file

from litgen import LLM, Config, LitgenError, SamplingParams
from litgen.model.weights import base_weights
from tests.support.tiny import (
    MODELS,
    assert_close,
    edit_json,
    load,
    random_ids,
    randomise,
    their_greedy,
    their_logits,
    theirs,
    write_checkpoint,
)

every_model = pytest.mark.parametrize("name", MODELS)


@every_model
@pytest.mark.parametrize("gradients", [False, True], ids=["kernels", "reference"])
def test_logits_whole_and_from_the_cache(checkpoint, name, gradients):
    model, ids = load(checkpoint(name), 2), random_ids(2, 80)
    expected = their_logits(checkpoint(name), ids)
    with torch.set_grad_enabled(gradients):
        assert_close(model(ids), expected)
        cuts = [0, 7, 8, 9, 20, 64, 70, *range(71, 81)]
        pieces = [model(ids[:, a:b], torch.arange(a, b)) for a, b in pairwise(cuts)]
    assert_close(torch.cat(pieces, 1), expected)


@every_model
def test_a_split_on_simulated_devices(checkpoint, name):
    from tests.support.simulated import Simulation

    ids = random_ids(1, 20)
    with Simulation():
        logits = load(checkpoint(name), 3, "sim:0", 32)(ids).cpu()
    assert_close(logits, their_logits(checkpoint(name), ids))


@every_model
def test_batched_greedy_tokens(checkpoint, name):
    prompts = [random_ids(length, seed=length).tolist() for length in (1, 33, 70)]
    with LLM(checkpoint(name), devices="cpu,cpu") as llm:
        results = llm.generate(prompts, SamplingParams(temperature=0, max_new_tokens=12, ignore_eos=True))
    assert [result.token_ids for result in results] == [their_greedy(checkpoint(name), p, 12) for p in prompts]


@every_model
def test_int8(checkpoint, name):
    ids = random_ids(1, 40)
    expected = their_logits(checkpoint(name), ids)
    errors = (load(checkpoint(name), quantize="int8")(ids) - expected).norm(dim=-1) / expected.norm(dim=-1)
    assert 0 < errors.median() < 0.06


def _as_version_4(settings):
    rope = settings.pop("rope_parameters", None)
    settings["torch_dtype"] = settings.pop("dtype")
    if "gemma4" in settings["model_type"]:  # which came with version 5, and has had two spellings there
        full = settings.pop("per_layer_config").popitem()[1]
        heads = {"global_head_dim": full["head_dim"], "num_global_key_value_heads": full.get("num_key_value_heads")}
        return settings | heads | {"rope_parameters": rope}
    if "gemma3" in settings["model_type"]:
        settings |= {"rope_local_base_freq": rope["sliding_attention"]["rope_theta"], "sliding_window_pattern": 2}
        rope = rope["full_attention"]
    if settings.pop("layer_types", None) and "qwen3_5" in settings["model_type"]:
        settings["full_attention_interval"] = 2
    if rope:
        base, share = ("rotary_emb_base", "rotary_pct") if settings["model_type"] == "gpt_neox" else _USUAL
        settings |= {base: rope.pop("rope_theta"), share: rope.pop("partial_rotary_factor", 1.0)}
        if "rotary_dim" in settings and settings["model_type"] == "minimax_m2":
            del settings[share]
        kind = rope.pop("rope_type")
        settings["rope_scaling"] = None if kind == "default" else {"type": kind, **rope}
    return settings


_USUAL = ("rope_theta", "partial_rotary_factor")


@every_model
def test_the_version_4_spelling_of_the_config(checkpoint, name, tmp_path):
    old, ids = shutil.copytree(checkpoint(name), tmp_path / "old"), random_ids(1, 80)
    (old / "config.json").write_text(json.dumps(_as_version_4(json.loads((old / "config.json").read_text()))))
    assert_close(load(old)(ids), their_logits(checkpoint(name), ids))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_weights_stay_so_and_do_not_drift(checkpoint, dtype):
    folder, ids = checkpoint("llama-llama3", dtype=dtype, max_position_embeddings=2048), random_ids(1, 2000)
    model = load(folder)
    assert {weight.dtype for weight in model.parameters()} == {dtype}
    exact = their_logits(folder, ids)
    found = model(ids)
    in_float16 = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float16)(ids).logits
    assert (found - exact).abs().max() < (in_float16 - exact).abs().max() / 2
    divergence = (exact.softmax(-1) * (exact.double().log_softmax(-1) - found.double().log_softmax(-1))).sum(-1)
    assert divergence[:, -200:].mean() < 5e-6
    assert_close(load(folder, precision="32-true")(ids), exact, 1e-3)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"rope_parameters": {"rope_type": "invented", "factor": 2}}, "invented"),
        ({"hidden_act": "mish"}, "mish"),
        ({"model_type": "unheard_of"}, "unheard_of"),
        ({"num_key_value_heads": 3}, "n_query_groups"),
        ({"num_hidden_layers": "3"}, "n_layer"),
    ],
)
def test_unsupported_settings_are_named(folder, change, named):
    edit_json(folder / "config.json", **change)
    with pytest.raises(LitgenError, match=named):
        Config.from_checkpoint(folder)


@pytest.mark.parametrize("name", ["mixtral", "qwen3_5_moe", "glm4_moe", "minimax_m2"])
def test_experts_that_are_stored_stacked(checkpoint, name, tmp_path):
    save_file(theirs(str(checkpoint(name))).state_dict(), tmp_path / "model.safetensors")
    shutil.copy(checkpoint(name) / "config.json", tmp_path)
    assert_close(load(tmp_path)(random_ids(1, 9)), their_logits(checkpoint(name), random_ids(1, 9)))


def test_experts_are_quantised_too(checkpoint):
    sizes = [
        sum(
            weight.nbytes
            for name, weight in base_weights(load(checkpoint("mixtral"), quantize=q)).items()
            if "experts" in name
        )
        for q in ("int4", None)
    ]
    assert sizes[0] < 0.16 * sizes[1]


_VISION = dict(hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2)
_QWEN_VISION = dict(hidden_size=16, intermediate_size=16, depth=1, num_heads=2, out_hidden_size=64)


@pytest.mark.parametrize(
    ("kind", "name", "vision"),
    [
        ("gemma3", "gemma3", _VISION),
        ("mistral3", "mistral", _VISION),
        ("llava", "llama", _VISION),
        ("mistral3", "ministral3", _VISION),
        ("gemma4", "gemma4", None),
        ("qwen3_5", "qwen3_5", _QWEN_VISION),
        ("qwen3_5_moe", "qwen3_5_moe", _QWEN_VISION),
    ],
)
def test_a_multimodal_checkpoint_loads_its_text_decoder(checkpoint, tmp_path, kind, name, vision):
    text = json.loads((checkpoint(name) / "config.json").read_text())
    config = transformers.AutoConfig.for_model(kind, text_config=text, vision_config=vision and dict(vision))
    model = randomise(transformers.AutoModelForImageTextToText.from_config(config))
    ids = random_ids(1, 20).clamp(min=11)
    model.save_pretrained(tmp_path)
    assert_close(load(tmp_path)(ids), model(ids).logits)


def test_longrope_turns_a_whole_sequence_anew_once_it_is_long(tmp_path):
    factors = dict(short_factor=[1.0, 1.1, 1.2, 1.3], long_factor=[1.5, 2.0, 4.0, 8.0])
    write_checkpoint(
        tmp_path, "phi3", rope_scaling=dict(type="longrope", **factors), original_max_position_embeddings=40
    )
    model, ids = load(tmp_path), random_ids(1, 41)
    for length in (40, 41):
        assert_close(model(ids[:, :length]), their_logits(tmp_path, ids[:, :length]))
    with LLM.from_model(model, tmp_path) as llm:
        (result,) = llm.generate(ids[0, :35], SamplingParams(temperature=0, max_new_tokens=12, ignore_eos=True))
    assert result.token_ids == their_greedy(tmp_path, ids[0, :35].tolist(), 12)


def test_a_recurrent_state_cannot_be_rewound(checkpoint):
    model = load(checkpoint("qwen3_5"))
    model(random_ids(1, 5), torch.arange(5))
    with pytest.raises(LitgenError, match="cannot go back"):
        model(random_ids(1, 1), torch.tensor([3]))
