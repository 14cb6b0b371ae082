"""Architectures that litgen has no family for, through transformers."""

import json
import sys

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from litgen import LLM, LitgenError, SamplingParams, sequential
from litgen.cli.main import main
from tests.support import tiny
from tests.support.other_architectures import OTHERS
from tests.support.tiny import assert_close, edit_json, random_ids, their_logits, theirs

GREEDY = SamplingParams(temperature=0, max_new_tokens=12, ignore_eos=True)


@pytest.fixture(autouse=True)
def _known(monkeypatch):
    monkeypatch.setattr(tiny, "MODELS", {kind: (kind, settings) for kind, settings in OTHERS.items()})


@pytest.mark.parametrize("kind", OTHERS)
def test_greedy_tokens_split_in_three(checkpoint, caplog, kind):
    prompts = [random_ids(length, seed=length).tolist() for length in (20, 3)]
    with LLM(checkpoint(kind), devices="cpu,cpu,cpu") as llm:
        results = llm.generate(prompts, GREEDY)
        assert isinstance(llm.model, transformers.PreTrainedModel) and len(llm.plan.stages) == 3
    assert len([line for line in caplog.messages if "general path" in line]) == 1
    settings = dict(max_new_tokens=12, do_sample=False, suppress_tokens=range(259, 272), eos_token_id=None)
    for prompt, result in zip(prompts, results, strict=True):
        assert (
            result.token_ids
            == theirs(str(checkpoint(kind))).generate(torch.tensor([prompt]), **settings)[0, -12:].tolist()
        )


@pytest.mark.parametrize("kind", ["qwen4_text", "mamba", "falcon", "lfm2"])
def test_sequential_on_simulated_devices(checkpoint, kind):
    from tests.support.simulated import Simulation

    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(checkpoint(kind)))
    ids = random_ids(1, 12)
    expected = their_logits(checkpoint(kind), ids)
    with Simulation():
        assert sequential(model, "sim:0", 32, 3, checkpoint=checkpoint(kind)) is model
        assert len({weight.device for weight in model.parameters()}) == 3
        with LLM.from_model(model, checkpoint(kind)) as llm:
            assert llm.generate(ids[0], GREEDY)[0].token_ids == tiny.their_greedy(checkpoint(kind), ids[0].tolist(), 12)
        assert_close(sequential(model, "sim:1", 32, 2)(ids.to("sim:1")).logits.cpu(), expected)


def test_prompt_logprobs_of_a_long_prompt(checkpoint):
    ids = random_ids(1, 300)
    with LLM(checkpoint("lfm2")) as llm:
        (result,) = llm.generate(ids[0], SamplingParams(max_new_tokens=0, prompt_logprobs=0))
    expected = their_logits(checkpoint("lfm2"), ids)[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None])
    assert_close(torch.tensor([list(entry.values()) for entry in result.prompt_logprobs[1:]]), expected)


def test_the_commands(checkpoint, capsys):
    folder = str(checkpoint("nemotron_h"))
    assert main(["generate_sequentially", folder, "--json", "--ignore_eos"]) == main(["plan", folder, "--json"]) == 0
    completion, plan = map(json.loads, capsys.readouterr().out.split("\n")[:2])
    assert len(completion["token_ids"]) == 50 and plan["fits"]
    assert main(["generate_sequentially", folder, "--speculate"]) == 1


@pytest.mark.parametrize("option", [{"speculate": True}, {"prefix_cache": True}])
def test_options_that_it_cannot_honour(checkpoint, option):
    with pytest.raises(LitgenError, match=f"general path.* {next(iter(option))}"):
        LLM(checkpoint("mamba"), **option)


def test_a_missing_tensor_is_named(tmp_path):
    tensors = load_file(tiny.write_checkpoint(tmp_path, "mamba") / "model.safetensors")
    del tensors["backbone.layers.1.mixer.D"]
    save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    with pytest.raises(LitgenError, match=r"lacks backbone\.layers\.1\.mixer\.D"):
        LLM(tmp_path)


def rewrite(folder, change):
    path = folder / "model.safetensors"
    save_file(change(load_file(path)), path, {"format": "pt"})


def assert_scores_like(folder, original, length=12):
    ids = random_ids(1, length)
    with LLM(folder) as llm:
        assert_close(llm.model(ids).logits, their_logits(original, ids))


@pytest.mark.parametrize("kind", ["deepseek_v4", "lfm2"])
@pytest.mark.parametrize("prefix", ["", "module._orig_mod."])
def test_what_training_left_behind_loads(checkpoint, tmp_path, kind, prefix):
    leftovers = ["v_head.summary.weight", "model.vision_tower.proj.weight", "model.layers.1.self_attn.k_scale"]

    def wrapped(tensors):
        tensors |= {name: torch.ones(1) for name in leftovers}
        if prefix:
            tensors = {n.replace("layers.1.", "layers.1._checkpoint_wrapped_module."): t for n, t in tensors.items()}
        return {prefix + name: tensor for name, tensor in tensors.items()}

    rewrite(tiny.write_checkpoint(tmp_path, kind), wrapped)
    edit_json(tmp_path / "config.json", quantization_config={"quant_method": "bitsandbytes", "load_in_4bit": True})
    assert_scores_like(tmp_path, checkpoint(kind))


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("backbone.layers.1.extra.weight", "no place for: backbone.layers.1.extra"),
        ("module.backbone.norm_f.weight", "twice"),
    ],
)
def test_a_tensor_that_may_matter_is_refused(tmp_path, name, message):
    rewrite(tiny.write_checkpoint(tmp_path, "mamba"), lambda tensors: tensors | {name: torch.ones(64)})
    with pytest.raises(LitgenError, match=message):
        LLM(tmp_path)


def test_a_training_loops_pickle(checkpoint, tmp_path):
    weights = tiny.write_checkpoint(tmp_path, "mamba") / "model.safetensors"
    torch.save({"state_dict": load_file(weights), "epoch": 2}, tmp_path / "pytorch_model.bin")
    weights.unlink()
    assert_scores_like(tmp_path, checkpoint("mamba"))


@pytest.mark.parametrize("scale_name", ["weight_scale_inv", "scale", "qscale_weight"])
def test_fp8(tmp_path, scale_name):
    def rounded(tensors):
        return {name: tensor.to(torch.float8_e4m3fn).float() for name, tensor in tensors.items()}

    def packed(tensors):
        for name in [name for name in tensors if name.endswith("feed_forward.w1.weight")]:
            scales = torch.full([size // 32 for size in tensors[name].shape], 0.5)
            tensors[name.removesuffix("weight") + scale_name] = scales
            tensors[name] = (tensors[name] * 2).to(torch.float8_e4m3fn)
        return tensors

    for name in ("plain", "fp8"):
        rewrite(tiny.write_checkpoint(tmp_path / name, "lfm2", block_auto_adjust_ff_dim=False), rounded)
    rewrite(tmp_path / "fp8", packed)
    edit_json(tmp_path / "fp8/config.json", quantization_config={"quant_method": "fp8", "weight_block_size": [32, 32]})
    assert_scores_like(tmp_path / "fp8", tmp_path / "plain")


@pytest.mark.parametrize(("precision", "dtype"), [(None, torch.bfloat16), ("32-true", torch.float32)])
def test_a_config_with_no_dtype_takes_the_weights_own(tmp_path, precision, dtype):
    tiny.write_checkpoint(tmp_path, "lfm2", torch.bfloat16, shard="100KB")
    with LLM(tmp_path, precision=precision) as llm:
        planned = llm.plan.stages[0].weight_bytes
    edit_json(tmp_path / "config.json", dtype=None)
    with LLM(tmp_path, precision=precision) as llm:
        assert {weight.dtype for weight in llm.model.parameters()} == {dtype}
        assert llm.plan.stages[0].weight_bytes == planned


def test_yarn_lengthens_the_context(checkpoint, tmp_path):
    yarn = dict(rope_type="yarn", factor=4.0, original_max_position_embeddings=32)
    for name in ("added", "written"):
        tiny.write_checkpoint(tmp_path / name, "lfm2", max_position_embeddings=32, rope_theta=500.0)
    edit_json(tmp_path / "added/config.json", rope_scaling=yarn)
    edit_json(tmp_path / "written/config.json", rope_parameters=yarn | {"rope_theta": 500.0})
    with LLM(tmp_path / "added", max_seq_length=128) as llm:
        assert_close(llm.model(random_ids(1, 128)).logits, their_logits(tmp_path / "written", random_ids(1, 128)))


@pytest.mark.parametrize("kind", ["mamba", "home_made"])
def test_a_checkpoints_own_code_never_runs(tmp_path, kind):
    tiny.write_checkpoint(tmp_path, "mamba")
    (tmp_path / "own.py").write_text("raise SystemExit('it ran')")
    edit_json(
        tmp_path / "config.json", model_type=kind, auto_map={"AutoConfig": "own.A", "AutoModelForCausalLM": "own.B"}
    )
    if kind == "mamba":
        assert len(LLM(tmp_path).generate([1], GREEDY)[0].token_ids) == 12
    else:
        with pytest.raises(LitgenError, match=r"home_made.*never run"):
            LLM(tmp_path)


def test_without_the_extra(checkpoint, monkeypatch):
    folder = checkpoint("mamba")
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(LitgenError, match=r"'mamba'.*\.\[transformers\]"):
        LLM(folder)


def test_an_architecture_that_steps_otherwise_is_refused(tmp_path):
    config = transformers.XLMConfig(vocab_size=272, emb_dim=32, n_layers=2, n_heads=2, causal=True)
    tiny.randomise(transformers.AutoModelForCausalLM.from_config(config)).save_pretrained(tmp_path)
    tiny.write_tokenizer(tmp_path)
    with pytest.raises(LitgenError, match="xlm is not supported"):
        LLM(tmp_path)


@pytest.mark.parametrize(
    ("kind", "settings", "cause"),
    [
        ("llama", {"hidden_act": "mish"}, "'mish' is not supported"),
        ("bloom", {"apply_residual_connection_post_layernorm": True}, "apply_residual_connection_post_layernorm"),
    ],
)
def test_a_native_family_with_a_setting_that_we_lack_falls_back(tmp_path, monkeypatch, kind, settings, cause):
    monkeypatch.setitem(tiny.MODELS, kind, (kind, settings))
    tiny.write_checkpoint(tmp_path, kind)
    with pytest.warns(UserWarning, match=f"{cause}.* runs through transformers"):
        assert_scores_like(tmp_path, tmp_path)


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"rope_interleaved": True}, "rope_interleaved"), ({"hidden_act": "home_made"}, "home_made.* cannot build")],
)
def test_a_setting_that_transformers_lacks_too_is_refused(tmp_path, monkeypatch, settings, message):
    monkeypatch.setitem(tiny.MODELS, "llama", ("llama", {}))
    edit_json(tiny.write_checkpoint(tmp_path, "llama") / "config.json", **settings)
    with pytest.raises(LitgenError, match=message):
        LLM(tmp_path)
