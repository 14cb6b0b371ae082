"""Folders as training tools and quantisers leave them: what is harmless loads, and the rest is refused."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from litgen import GPT, Config, LitgenError
from litgen.checkpoints.names import is_unused_part, strip_wrapper_prefixes
from litgen.generate.plan_report import plan_report
from litgen.loader.loaders import CheckpointLoader
from litgen.ops.packed import Packed
from litgen.options import LLMOptions, LoadOptions
from litgen.planner.weight_spec import specs_on
from litgen.source import Source
from tests.support.tiny import VOCABULARY, assert_close, edit_json, load, random_ids, their_logits, write_checkpoint

FIXTURES = Path(__file__).parents[1] / "fixtures" / "quantised"
IDS = random_ids(1, 9)
ATTENTION = "model.layers.0.self_attn"
FP8_CACHE = {"num_bits": 8, "type": "float", "strategy": "tensor"}


def rewrite(folder, change):
    path = folder / "model.safetensors"
    save_file(change(load_file(path)), path)


def add_tensors(folder, *names):
    rewrite(folder, lambda tensors: tensors | {name: torch.tensor(0.5) for name in names})


def test_names_that_pytorch_wrapped():
    inner = nn.ModuleDict({"conv_module": checkpoint_wrapper(nn.Linear(1, 1, bias=False))})
    ((name, _),) = nn.DataParallel(inner).named_parameters()
    assert strip_wrapper_prefixes(name) == "conv_module.weight"
    assert strip_wrapper_prefixes("base_model.model.module._orig_mod.lm_head") == "base_model.model.lm_head"


@pytest.mark.parametrize("name", ["llama-tied", "gpt2"])
def test_wrappers_prefixes(checkpoint, tmp_path, name):
    def wrapped(stored):
        stored = stored.replace(".1.", ".1._fsdp_wrapped_module._checkpoint_wrapped_module.")
        return f"_forward_module.module._orig_mod.pretrained_model.{stored}"

    write_checkpoint(tmp_path, name)
    rewrite(tmp_path, lambda tensors: {wrapped(stored): tensor for stored, tensor in tensors.items()})
    assert_close(load(tmp_path)(IDS), their_logits(checkpoint(name), IDS))


def test_one_weight_with_and_without_a_wrapper_is_refused(tmp_path):
    add_tensors(write_checkpoint(tmp_path, "llama"), "module.model.norm.weight")
    with pytest.raises(LitgenError, match="two names"):
        load(tmp_path)


def test_parts_that_are_not_run_load_with_one_notice(checkpoint, tmp_path):
    add_tensors(
        write_checkpoint(tmp_path, "llama"),
        "v_head.summary.weight",
        "score.weight",
        "model.audio_tower.layers.0.fc1.weight",
        "model.mm_projector.0.bias",
        "model.mtp_layers.0.input_proj.weight",
        f"{ATTENTION}.kv_scale",
        f"{ATTENTION}.rotary_emb.cos_cached",
    )
    with pytest.warns(UserWarning, match="another task.*v_head") as notices:
        model = load(tmp_path)
    assert len(notices) == 1
    assert_close(model(IDS), their_logits(checkpoint(), IDS))


@pytest.mark.parametrize(
    "name",
    [
        f"{ATTENTION}.q_norm.weight",
        f"{ATTENTION}.q_proj.bias",
        f"{ATTENTION}.q_proj.weight_scale",
        f"{ATTENTION}.q_proj.pre_quant_scale",
        f"{ATTENTION}.q_proj.lora_A.visual.weight",
        "model.layers.0.mlp.router.classifier.weight",
        "model.layers.3.input_layernorm.weight",
    ],
)
def test_a_tensor_that_would_change_the_answer_is_refused(checkpoint, tmp_path, name):
    assert not is_unused_part(name)
    add_tensors(shutil.copytree(checkpoint(), tmp_path, dirs_exist_ok=True), name)
    with pytest.raises(LitgenError, match="no place for"):
        load(tmp_path)


@pytest.mark.parametrize(
    "config",
    [
        {"quantization_config": {"quant_method": "bitsandbytes", "load_in_4bit": True}},
        {"quantization_config": {"load_in_8bit": True}},
        {"quantization_config": {"quant_method": "gptq", "bits": 3}},
        {"quantization_config": {"quant_method": "awq", "bits": 4}},
        {"quantization_config": {"quant_method": "compressed-tensors", "kv_cache_scheme": FP8_CACHE}},
        {"quantization": {"bits": 4, "group_size": 64}},
    ],
    ids=str,
)
def test_a_config_over_plain_weights(checkpoint, tmp_path, config):
    shutil.copytree(checkpoint(), tmp_path, dirs_exist_ok=True)
    edit_json(tmp_path / "config.json", **config)
    assert_close(load(tmp_path)(IDS), their_logits(checkpoint(), IDS))


def test_a_method_that_quantises_as_it_runs_is_not_taken_for_stale(checkpoint, tmp_path):
    shutil.copytree(checkpoint(), tmp_path, dirs_exist_ok=True)
    edit_json(tmp_path / "config.json", quantization_config={"quant_method": "bitnet", "quantization_mode": "online"})
    with pytest.raises(LitgenError, match="bitnet"):
        load(tmp_path)


def test_an_index_shows_whether_a_config_is_stale_before_the_download(tmp_path, monkeypatch):
    write_checkpoint(tmp_path, "llama", shard="60KB")
    monkeypatch.setattr(Source, "holds_weights", lambda self: False)
    edit_json(tmp_path / "config.json", quantization_config={"quant_method": "bitsandbytes"})
    assert plan_report(tmp_path, LLMOptions.from_dict({}))["fits"]
    index = tmp_path / "model.safetensors.index.json"
    weight_map = json.loads(index.read_text())["weight_map"]
    edit_json(index, weight_map=weight_map | {f"{ATTENTION}.q_proj.weight.absmax": weight_map["lm_head.weight"]})
    with pytest.raises(LitgenError, match="bitsandbytes"):
        plan_report(tmp_path, LLMOptions.from_dict({}))


@pytest.mark.parametrize(
    ("file", "settings", "message"),
    [
        ("hf_quant_config.json", {"quantization": {"quant_algo": "NVFP4"}}, "nvfp4"),
        ("config.json", {"quantization_config": {"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}}, "w4a8_awq"),
        ("config.json", {"quantization": {"bits": 4, "group_size": 64}}, "mlx"),
        ("config.json", {"quantization_config": {"bits": 4, "group_size": 64}}, "mlx"),
        ("config.json", {"quantization_config": {"quant_method": "exl3"}}, "exl3"),
        ("config.json", {"compression_config": {"sparsity_config": {"format": "sparse-bitmask"}}}, "sparse-bitmask"),
    ],
)
def test_plan_refuses_a_format_from_its_config_alone(checkpoint, tmp_path, file, settings, message):
    shutil.copy(checkpoint() / "config.json", tmp_path)
    (tmp_path / "hf_quant_config.json").write_text("{}")
    edit_json(tmp_path / file, **settings)
    with pytest.raises(LitgenError, match=message):
        plan_report(tmp_path, LLMOptions.from_dict({}))


def copy_fixture(name, tmp_path):
    """Return a copy of a fixture that declares no quantisation, and the settings that it had."""
    folder = shutil.copytree(FIXTURES / name, tmp_path / name)
    settings = json.loads((folder / "config.json").read_text())["quantization_config"]
    edit_json(folder / "config.json", quantization_config=None)
    return folder, settings


def assert_gives_expected_logits(folder, num_packed=5):
    model = load(folder)
    expected = load_file(folder / "expected.safetensors")
    assert sum(isinstance(module, Packed) for module in model.modules()) == num_packed
    assert_close(model.float()(expected["ids"]), expected["logits"], 1e-3)


@pytest.mark.parametrize(
    ("name", "key", "more"),
    [
        ("compressed-fp8", "quantization_config", {"kv_cache_scheme": FP8_CACHE}),
        ("compressed-int8", "compression_config", {"version": "0.5.0"}),
        ("gptq-8-rows", "quantization_config", {"dynamic": {"-:.*visual.*": {}, "+:.*": {"bits": 8}}, "meta": {}}),
        ("awq", "quantization_config", {"modules_to_not_convert": ["visual"]}),
    ],
)
def test_harmless_settings_and_cache_scales(tmp_path, name, key, more):
    folder, settings = copy_fixture(name, tmp_path)
    edit_json(folder / "config.json", **{key: settings | more})
    add_tensors(folder, f"{ATTENTION}.k_scale", f"{ATTENTION}.v_proj.v_scale", f"{ATTENTION}.k_proj.output_scale")
    assert_gives_expected_logits(folder)


@pytest.mark.parametrize("own_file", [False, True])
def test_modelopt_fp8(tmp_path, own_file):
    """Its tensors are named and scaled as those of compressed-tensors are."""
    folder, _ = copy_fixture("compressed-fp8", tmp_path)
    add_tensors(folder, f"{ATTENTION}.q_proj.input_scale", f"{ATTENTION}.k_proj.k_scale")
    if own_file:
        settings = {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8", "exclude_modules": ["lm_head"]}
        (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": settings}))
    else:
        edit_json(folder / "config.json", quantization_config={"quant_method": "modelopt", "quant_algo": "FP8"})
    assert_gives_expected_logits(folder)


def test_modelopt_fp8_in_blocks(tmp_path):
    plain = write_checkpoint(tmp_path / "plain", "llama", hidden_size=256, intermediate_size=384, num_hidden_layers=1)
    folder = shutil.copytree(plain, tmp_path / "packed")
    name = "model.layers.0.mlp.down_proj.weight"
    codes = torch.randn(256, 384).to(torch.float8_e4m3fn)
    scales = torch.rand(2, 1, 3, 1) / 10
    rewrite(plain, lambda tensors: tensors | {name: (codes.float().view(2, 128, 3, 128) * scales).view(256, 384)})
    rewrite(folder, lambda tensors: tensors | {name: codes, f"{name}_scale": scales})
    edit_json(folder / "config.json", quantization_config={"quant_method": "modelopt", "quant_algo": "fp8_pb_wo"})
    assert_close(load(folder)(IDS), their_logits(plain, IDS), 1e-3)


def test_only_one_of_the_query_key_and_value_is_left_out(tmp_path):
    folder, settings = copy_fixture("compressed-fp8", tmp_path)
    edit_json(folder / "config.json", quantization_config=settings | {"ignore": ["lm_head", "re:.*k_proj"]})
    name = f"{ATTENTION}.k_proj.weight"

    def leave_out(tensors):
        tensors[name] = tensors[name].float() * tensors.pop(f"{name}_scale")
        return tensors

    rewrite(folder, leave_out)
    assert_gives_expected_logits(folder, num_packed=4)


@pytest.mark.parametrize("name", ["llama", "llama-tied", "gptj"])
@pytest.mark.parametrize("size", [VOCABULARY - 8, VOCABULARY + 8])
def test_a_resized_vocabulary_takes_the_rows_that_both_have(checkpoint, name, size):
    source = Source(checkpoint(name))
    with torch.device("meta"):
        model = GPT(Config.from_checkpoint(source, padded_vocab_size=size, vocab_size=size))
    with pytest.raises(LitgenError, match="has shape"):
        CheckpointLoader(model, source).weight_specs()
    loader = CheckpointLoader(model, source, resize_vocab=True)
    specs = specs_on(torch.device("cpu"), loader.weight_specs(), LoadOptions())
    loader.load_weights(model, specs, check_health=lambda: None)
    original = load(checkpoint(name)).state_dict()
    common = min(size, VOCABULARY)
    for weight, values in model.state_dict().items():
        if weight.startswith(("transformer.wte", "lm_head")):
            assert len(values) == size
            assert torch.equal(values[:common], original[weight][:common])
            assert not values[common:].any()
