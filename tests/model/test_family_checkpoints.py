"""Checkpoints as their makers publish them: in wrappers, quantised, with other layouts and with unused parts."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from litgen import LLM, Config, LitgenError, SamplingParams
from litgen.cli.main import main
from litgen.errors import UnsupportedSettingError
from litgen.model.weights import base_weights
from litgen.ops.packed import Packed
from tests.support.adapters import assert_follows
from tests.support.tiny import assert_close, edit_json, load, random_ids, randomise, their_logits, theirs

IDS = random_ids(1, 20).clamp(min=11)
GREEDY = SamplingParams(temperature=0, max_new_tokens=6, ignore_eos=True, logprobs=5)
_TEXT = dict(
    vocab_size=272, hidden_size=64, intermediate_size=96, num_hidden_layers=2, num_attention_heads=4,
    num_key_value_heads=2, max_position_embeddings=512, bos_token_id=None, eos_token_id=258, pad_token_id=0,
)  # fmt: skip
_VISION = dict(hidden_size=16, intermediate_size=16, depth=1, num_heads=2, out_hidden_size=64)
_PATCHES = dict(patch_size=2, mm_embed_dim=16, mm_posemb_size=4, output_proj_dims=16)
_SECTIONS = dict(rope_parameters=dict(rope_type="default", rope_theta=300.0, mrope_section=[2, 3, 3]))
_EXPERTS = dict(num_experts_per_tok=2, moe_intermediate_size=48)
WRAPPERS = {
    "qwen2_vl": (_SECTIONS, dict(embed_dim=16, hidden_size=64, depth=1, num_heads=2)),
    "qwen2_5_vl": (_SECTIONS, _VISION),
    "qwen3_vl": (_SECTIONS | dict(head_dim=16), _VISION),
    "qwen3_vl_moe": (_SECTIONS | _EXPERTS | dict(num_experts=4), _VISION),
    "glm4v_moe": (_SECTIONS | _EXPERTS | dict(n_routed_experts=4, head_dim=32), _VISION),
    "gemma4_unified": (dict(head_dim=8, global_head_dim=16, sliding_window=8, attention_k_eq_v=True), _PATCHES),
}


def write_wrapper(folder, kind, **changes):
    text, vision = json.loads(json.dumps(WRAPPERS[kind]))
    config = transformers.AutoConfig.for_model(kind, text_config=_TEXT | text | changes, vision_config=vision)
    model = randomise(transformers.AutoModelForImageTextToText.from_config(config))
    model.save_pretrained(folder)
    return model


def rewritten(checkpoint, folder, tensors, **settings):
    """A copy of a checkpoint with other tensors and settings."""
    shutil.copytree(checkpoint, folder)
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, folder / "model.safetensors")
    edit_json(folder / "config.json", **settings)
    return folder


def packed_names(model):
    return {name for name, weight in base_weights(model).items() if isinstance(weight, Packed)}


@pytest.mark.parametrize("kind", WRAPPERS)
def test_a_wrapper_whose_decoder_has_a_type_of_its_own(tmp_path, kind):
    model = write_wrapper(tmp_path, kind)
    assert_close(load(tmp_path)(IDS), model(IDS).logits)


def test_qwen2_vl_with_its_first_config(tmp_path):
    model = write_wrapper(tmp_path, "qwen2_5_vl")
    rope = dict(rope_theta=300.0, rope_scaling=dict(type="mrope", mrope_section=[2, 3, 3]))
    flat = _TEXT | rope | dict(model_type="qwen2_5_vl", vision_config=_VISION)
    (tmp_path / "config.json").write_text(json.dumps(flat))
    assert_close(load(tmp_path)(IDS), model(IDS).logits)


@pytest.mark.parametrize(
    ("name", "unused"),
    [
        ("deepseek_v3", ["3.eh_proj", "3.self_attn.o_proj", "3.shared_head.head"]),
        ("glm4_moe", ["3.embed_tokens", "3.mlp.experts.0.up_proj"]),
        ("gemma4", ["2.self_attn.k_proj", "2.self_attn.v_proj", "2.self_attn.k_norm"]),
    ],
)
def test_parts_that_never_run_are_passed_over(checkpoint, tmp_path, name, unused):
    tensors = load_file(checkpoint(name) / "model.safetensors")
    tensors |= {f"model.layers.{module}.weight": torch.ones(2, 2) for module in unused}
    assert_close(load(rewritten(checkpoint(name), tmp_path / "a", tensors))(IDS), their_logits(checkpoint(name), IDS))
    tensors["model.layers.4.self_attn.k_proj.weight"] = torch.ones(2, 2)
    with pytest.raises(LitgenError, match=r"no place for: model\.layers\.4"):
        load(rewritten(checkpoint(name), tmp_path / "b", tensors))


def test_minimaxs_draft_blocks_are_passed_over(checkpoint, tmp_path):
    base = checkpoint("minimax_m2")
    tensors = load_file(base / "model.safetensors") | {"model.layers.5.self_attn.o_proj.weight": torch.ones(2, 2)}
    assert_close(load(rewritten(base, tmp_path / "a", tensors, num_mtp_modules=3))(IDS), their_logits(base, IDS))


@pytest.mark.parametrize(
    ("name", "drafts"),
    [("glm4_moe", dict(num_nextn_predict_layers=1)), ("minimax_m2", dict(num_mtp_modules=3, use_mtp=True))],
)
def test_the_general_path_passes_over_draft_blocks(checkpoint, tmp_path, name, drafts):
    base = checkpoint(name, hidden_act="mish")
    tensors = load_file(base / "model.safetensors") | {"model.layers.3.eh_proj.weight": torch.ones(2, 2)}
    with pytest.warns(UserWarning, match="runs through transformers"):
        llm = LLM(rewritten(base, tmp_path / "model", tensors, **drafts), devices="cpu")
    with llm:
        assert_follows(llm.generate(IDS[0], GREEDY)[0], theirs(str(base)))


def test_gemma4s_experts_stored_one_by_one(checkpoint, tmp_path):
    tensors = load_file(checkpoint("gemma4_moe") / "model.safetensors")
    for name in [name for name in tensors if ".experts." in name]:
        module, _, stack = name.rpartition(".")
        for expert, matrix in enumerate(tensors.pop(name)):
            parts = ("gate_proj", "up_proj") if stack == "gate_up_proj" else (stack,)
            for part, rows in zip(parts, matrix.chunk(len(parts)), strict=True):
                tensors[f"{module}.{expert}.{part}.weight"] = rows.clone()
    folder = rewritten(checkpoint("gemma4_moe"), tmp_path / "model", tensors)
    assert_close(load(folder)(IDS), their_logits(checkpoint("gemma4_moe"), IDS))


def as_fp8(tensors, is_quantised, block=16):
    """Round matrices in square blocks. Return the tensors to store, and the values that they stand for."""
    stored, values = dict(tensors), dict(tensors)
    for name, weight in tensors.items():
        if weight.dim() > 1 and is_quantised(name):
            *stack, rows, columns = weight.shape
            scales = (torch.rand(*stack, -(-rows // block), -(-columns // block)) + 1) / 400
            spread = scales.repeat_interleave(block, -2).repeat_interleave(block, -1)[..., :rows, :columns]
            stored[name] = (weight / spread).to(torch.float8_e4m3fn)
            stored[f"{name}_scale_inv"] = scales
            values[name] = stored[name].float() * spread
    return stored, values


def fp8_settings(fmt):
    return dict(quantization_config=dict(quant_method="fp8", fmt=fmt, weight_block_size=[16, 16]))


@pytest.mark.parametrize(("name", "fmt"), [("deepseek_v3", "e4m3"), ("minimax_m2", "float8_e4m3fn")])
def test_block_fp8(checkpoint, ranks_as_threads, tmp_path, name, fmt):
    tensors = load_file(checkpoint(name) / "model.safetensors")
    stored, values = as_fp8(tensors, lambda name: ".layers." in name and not name.endswith(".gate.weight"))
    folder = rewritten(checkpoint(name), tmp_path / "fp8", stored, **fp8_settings(fmt))
    plain = rewritten(checkpoint(name), tmp_path / "plain", values)
    model = load(folder)
    matrices = {name for name, weight in base_weights(model).items() if len(weight.shape) == 2 and ".h." in name}
    assert {name.split(".")[-2] for name in matrices - packed_names(model)} <= {"gate", "kv_up"}
    assert_close(model(IDS), their_logits(plain, IDS))
    with LLM(folder, devices="cpu", tensor_parallel=2) as llm:
        assert_follows(llm.generate(IDS[0], GREEDY)[0], theirs(str(plain)))


@pytest.mark.parametrize(("in_fp8", "size"), [(False, 48), (True, 48), (False, 32), (False, 64)])  # one is square
def test_qwen3_vls_transposed_stacks(tmp_path, in_fp8, size):
    model = write_wrapper(tmp_path / "saved", "qwen3_vl_moe", moe_intermediate_size=size)
    assert_close(load(tmp_path / "saved")(IDS), model(IDS).logits)
    stored, values = as_fp8(model.state_dict(), lambda name: in_fp8 and ".experts." in name)
    stored = {name: tensor.mT if ".experts." in name else tensor for name, tensor in stored.items()}
    stored["lm_head.weight"] = stored["lm_head.weight"].clone()
    ours = load(rewritten(tmp_path / "saved", tmp_path / "model", stored, **(fp8_settings("e4m3") if in_fp8 else {})))
    assert len(packed_names(ours)) == (6 if in_fp8 else 0)
    model.load_state_dict(values)
    assert_close(ours(IDS), model(IDS).logits)


@pytest.fixture
def mxfp4(checkpoint, tmp_path):
    """A gpt-oss with random MXFP4 experts, and one with the values that transformers unpacks from them."""
    stored = load_file(checkpoint("gpt_oss") / "model.safetensors")
    values = dict(stored)
    for name in [name for name in stored if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, inputs, outputs = stored.pop(name).shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(121, 124, blocks.shape[:-1], dtype=torch.uint8)
        stored |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        values[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    packed = rewritten(checkpoint("gpt_oss"), tmp_path / "mxfp4", stored, quantization_config={"quant_method": "mxfp4"})
    return packed, rewritten(checkpoint("gpt_oss"), tmp_path / "plain", values)


def test_mxfp4_stays_packed(mxfp4, monkeypatch):
    packed, plain = mxfp4
    monkeypatch.setattr("litgen.loader.weight_mapping.WEIGHTS_PER_CHUNK", 48 * 64)  # so that chunks straddle experts
    model = load(packed)
    assert len(packed_names(model)) == 9
    assert {
        8 * weight.nbytes / weight.shape.numel() for weight in map(base_weights(model).get, packed_names(model))
    } == {4.25}
    with torch.enable_grad():
        assert_close(model(IDS), their_logits(plain, IDS))
    assert_close(model(IDS), their_logits(plain, IDS), 1e-3)  # the CPU's packed products round their inputs to 16 bits


def test_mxfp4_is_saved_and_cut_for_two_ranks(mxfp4, ranks_as_threads, tmp_path):
    packed, plain = mxfp4
    assert not main(["save", str(packed), f"--output={tmp_path / 'saved'}", "--tensor_parallel=2"])
    assert torch.equal(load(tmp_path / "saved")(IDS), load(packed)(IDS))
    with LLM(packed, devices="cpu", tensor_parallel=2) as llm:
        assert_follows(llm.generate(IDS[0], GREEDY)[0], theirs(str(plain)), 1e-3)


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("deepseek_v3", {"scoring_func": "softmax"}),
        ("deepseek_v3", {"topk_method": "greedy"}),
        ("glm4_moe", {"moe_layer_freq": 2}),
        ("minimax_m2", {"attn_type_list": [1, 0, 1]}),
        ("minimax_m2", {"use_qk_norm": False}),
        ("minimax_m2", {"shared_intermediate_size": 32}),
        ("gemma4", {"use_bidirectional_attention": "all"}),
        ("gemma4", {"per_layer_config": {"1": {"head_dim": 32}}}),
        ("gemma4", {"per_layer_config": {"0": {"intermediate_size": 8}, "2": {"intermediate_size": 8}}}),
    ],
)
def test_a_setting_that_is_not_followed_is_named(checkpoint, tmp_path, name, change):
    edit_json(shutil.copy(checkpoint(name) / "config.json", tmp_path / "config.json"), **change)
    with pytest.raises(UnsupportedSettingError, match=next(iter(change))):
        Config.from_checkpoint(tmp_path)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("deepseek_v3", {"n_group": 5}, "n_expert_groups"),
        ("deepseek_v3", {"topk_group": 5}, "n_topk_groups"),
        ("deepseek_v3", {"num_experts_per_tok": 7}, "6 experts to choose from"),
        ("deepseek_v3", {"qk_rope_head_dim": 7}, "qk_rope_head_dim"),
        ("deepseek_v3", {"kv_lora_rank": None}, "wrong type"),
        ("deepseek_v3", {"num_nextn_predict_layers": 10**12}, "limit"),
        ("gemma4", {"num_kv_shared_layers": 2}, "earlier attention block"),
        ("gemma4", {"num_kv_shared_layers": 10**12}, "earlier attention block"),
        ("gemma4", {"vocab_size_per_layer_input": 100}, "too few"),
    ],
)
def test_an_impossible_config_is_refused(checkpoint, tmp_path, name, change, message):
    edit_json(shutil.copy(checkpoint(name) / "config.json", tmp_path / "config.json"), **change)
    with pytest.raises(LitgenError, match=message):
        Config.from_checkpoint(tmp_path)
