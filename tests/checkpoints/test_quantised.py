"""Checkpoints that each format's own library packed, against the logits of the weights that it unpacked."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from litgen import LitgenError
from litgen.ops.packed import Packed
from tests.support.tiny import assert_close, edit_json, load

FIXTURES = Path(__file__).parents[1] / "fixtures" / "quantised"
DOWN = "model.layers.0.mlp.down_proj"


@pytest.mark.parametrize("folder", sorted(FIXTURES.iterdir()), ids=lambda path: path.name)
def test_it_stays_packed_and_equals_the_dequantised_model(folder):
    model, expected = load(folder), load_file(folder / "expected.safetensors")
    assert sum(isinstance(module, Packed) for module in model.modules()) == 5
    with torch.enable_grad():
        assert_close(model(expected["ids"]), expected["logits"], 1e-4)
    # The CPU's kernels round their inputs: to 8 bits in a 16-bit model, and to 16 bits in a float32 one.
    assert (model(expected["ids"]) - expected["logits"]).norm() < 0.02 * expected["logits"].norm()
    assert_close(model.float()(expected["ids"]), expected["logits"], 1e-3)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("fp8-blocks", lambda t: t.pop(f"{DOWN}.weight_scale_inv"), "down_proj .* lacks its weight_scale_inv"),
        ("compressed-4", lambda t: t.pop(f"{DOWN}.weight_zero_point"), "lacks its weight_zero_point"),
        ("awq", lambda t: t.pop(f"{DOWN}.qzeros"), "lacks its qzeros"),
        ("gptq-4-reordered", lambda t: t[f"{DOWN}.g_idx"].zero_(), "g_idx"),
        ("gptq-4-reordered", lambda t: t[f"{DOWN}.bias"].fill_(1), "no place for"),
        (
            "gptq-4-reordered",
            lambda t: t["model.layers.0.self_attn.k_proj.g_idx"].copy_(torch.arange(64) // 32),
            "k_proj",
        ),
    ],
)
def test_damage_is_named(tmp_path, name, change, message):
    folder = shutil.copytree(FIXTURES / name, tmp_path / name)
    tensors = load_file(folder / "model.safetensors")
    change(tensors)
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(LitgenError, match=message):
        load(folder)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("awq", {"quant_method": "hqq"}, "hqq"),
        ("awq", {"quant_method": "bitsandbytes"}, "bitsandbytes.*int4"),
        ("awq", {"version": "gemv"}, "gemv"),
        ("awq", {"group_size": 64}, "scales of shape"),
        ("gptq-8-rows", {"bits": 3}, "bits 3"),
        ("gptq-8-rows", {"checkpoint_format": "marlin"}, "marlin"),
        ("fp8-blocks", {"weight_block_size": [32, 32]}, "scales of shape"),
        ("compressed-4", {"format": "nvfp4-pack-quantized"}, "nvfp4"),
        ("compressed-4", {"transform_config": {"config_groups": {"u": {"type": "hadamard"}}}}, "transform_config"),
        ("gptq-8-rows", {"dynamic": {"+:.*mlp.*": {"bits": 4}}}, "dynamic changes bits"),
    ],
)
def test_other_variants_are_refused_by_name(tmp_path, name, change, message):
    config = shutil.copytree(FIXTURES / name, tmp_path / name) / "config.json"
    edit_json(config, quantization_config=json.loads(config.read_text())["quantization_config"] | change)
    with pytest.raises(LitgenError, match=message):
        load(config.parent)


def test_quantising_twice_is_refused():
    with pytest.raises(LitgenError, match="quantised already"):
        load(FIXTURES / "awq", quantize="int8")
