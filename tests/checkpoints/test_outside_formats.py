"""Files that tensorizer wrote, and ones laid out as vLLM and DeepSpeed describe theirs."""

import json
import os
import shutil

import pytest
import tensorizer
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

from litgen import LLM, LitgenError
from tests.support.tiny import assert_close, random_ids, their_logits, theirs

IDS = random_ids(1, 20)


def check(weights, base, **options):
    with LLM(weights, devices="cpu,cpu", **options) as llm:
        assert_close(llm.model(IDS), their_logits(base, IDS))


def tensorize(path, what, encryption=None):
    writer = tensorizer.TensorSerializer(path, encryption=encryption)
    writer.write_state_dict(what) if isinstance(what, dict) else writer.write_module(what)
    writer.close()


@pytest.mark.parametrize("name", ["llama", "opt", "gpt2", "gpt_neox", "gptj", "gemma3", "phi3", "qwen3_moe"])
def test_a_transformers_model_that_tensorizer_wrote(checkpoint, tmp_path, name):
    tensorize(tmp_path / "model.tensors", theirs(str(checkpoint(name))))
    check(tmp_path / "model.tensors", checkpoint(name), model_config=checkpoint(name))


def test_encrypted_inner_and_cut_files(checkpoint, tmp_path):
    base, path, key = checkpoint("opt"), tmp_path / "opt.tensors", tensorizer.EncryptionParams.random()
    (tmp_path / "key").write_bytes(key.key)
    tensorize(path, theirs(str(base)).model, key)
    check(path, base, model_config=base, key_file=tmp_path / "key")
    with pytest.raises(LitgenError, match="name a model_config"):
        LLM(path)
    tensorize(path, theirs(str(base)))
    os.truncate(path, path.stat().st_size - 9)
    with pytest.raises(LitgenError, match=r"opt\.tensors is truncated"):
        LLM(path, model_config=base)


def vocabulary_share(tensor, rank, ranks, padding=64, lora_rows=0):
    share = F.pad(tensor, (0, 0, 0, -len(tensor) % padding)).chunk(ranks)[rank]
    return F.pad(share, (0, 0, 0, lora_rows // ranks))


def engine_state(folder, rank, ranks):
    state = load_file(folder / "model.safetensors")
    config = theirs(str(folder)).config
    own = {}
    for name, tensor in state.items():
        module = name.split(".")[-2]
        if module == "q_proj":
            heads = min(ranks, getattr(config, "num_key_value_heads", config.num_attention_heads))
            k, v = (state[name.replace("q_", x)].chunk(heads)[rank * heads // ranks] for x in ("k_", "v_"))
            own[name.replace("q_", "qkv_")] = torch.cat([tensor.chunk(ranks)[rank], k, v])
            own[name.split("q_proj")[0] + "attn._k_scale"] = torch.tensor(1.0)
        elif module == "query_key_value":
            by_head = tensor.unflatten(0, (config.num_attention_heads, 3, -1))
            own[name] = by_head.chunk(ranks)[rank].transpose(0, 1).flatten(0, 2)
        elif module == "gate_proj":
            parts = tensor, state[name.replace("gate_", "up_")]
            own[name.replace("gate_", "gate_up_")] = torch.cat([part.chunk(ranks)[rank] for part in parts])
        elif module in ("fc1", "dense_h_to_4h"):
            own[name] = tensor.chunk(ranks)[rank]
        elif module in ("o_proj", "down_proj", "out_proj", "fc2", "dense", "dense_4h_to_h") and tensor.dim() == 2:
            own[name] = tensor.chunk(ranks, 1)[rank].contiguous()
        elif module in ("embed_tokens", "lm_head", "embed_in", "embed_out"):
            own["lm_head.weight" if config.tie_word_embeddings else name] = vocabulary_share(tensor, rank, ranks)
        elif module not in ("k_proj", "v_proj", "up_proj"):
            own[name] = tensor
    return own


@pytest.mark.parametrize("ranks", [1, 2, 4])
@pytest.mark.parametrize("name", ["llama", "llama-tied", "llama-biased", "qwen3", "opt", "opt-350m", "gpt_neox"])
def test_an_engines_shards(checkpoint, tmp_path, name, ranks):
    base = checkpoint(name)
    folder = shutil.copytree(base, tmp_path / "sharded", ignore=shutil.ignore_patterns("*.safetensors"))
    for rank in range(ranks):
        items = list((state := engine_state(base, rank, ranks)).items())
        for part, chosen in enumerate([[], items[:9], items[9:]]):
            save_file(dict(chosen), folder / f"model-rank-{rank}-part-{part}.safetensors")
        tensorize(
            tmp_path / f"rank-{rank:02d}.tensors", state | {".vllm_tensorized_marker": torch.empty(1, device="meta")}
        )
    check(folder, base)
    check(tmp_path / "rank-%02d.tensors", base, model_config=base)
    (folder / f"model-rank-{ranks - 1}-part-2.safetensors").unlink()
    (tmp_path / f"rank-{ranks // 2:02d}.tensors").unlink()
    for weights in (folder, tmp_path / "rank-%02d.tensors"):
        with pytest.raises(LitgenError, match=r"missing|lacks|has no rank-00"):
            LLM(weights, model_config=base)


def write_lora_shards(base, folder, cut_head):
    """Two ranks as vLLM holds them with LoRA on. `cut_head` takes the head and a rank."""
    whole = load_file(base / "model.safetensors")
    for rank in range(2):
        state = engine_state(base, rank, 2)
        state["lm_head.weight"] = cut_head(whole["lm_head.weight"], rank)
        state["model.embed_tokens.weight"] = vocabulary_share(whole["model.embed_tokens.weight"], rank, 2, 64, 1024)
        state = {name.replace("_proj.", "_proj.base_layer."): tensor for name, tensor in state.items()}
        save_file(state, folder / f"model-rank-{rank}-part-0.safetensors")


@pytest.mark.parametrize(("padding", "lora_rows"), [(64, 256), (256, 0), (256, 256), (256, 512)])
def test_shards_that_were_padded_for_lora(checkpoint, tmp_path, padding, lora_rows):
    write_lora_shards(checkpoint(), tmp_path, lambda head, rank: vocabulary_share(head, rank, 2, padding, lora_rows))
    check(tmp_path, checkpoint(), model_config=checkpoint())


@pytest.mark.parametrize(
    ("cut_head", "message"),
    [
        (lambda head, rank: vocabulary_share(head, rank, 2, padding=128), "no known padding"),
        (lambda head, rank: vocabulary_share(head, rank, 2, padding=768), "has values from row 256"),
    ],
)
def test_padding_that_cannot_be_accounted_for_is_refused(checkpoint, tmp_path, cut_head, message):
    write_lora_shards(checkpoint(), tmp_path, cut_head)
    with pytest.raises(LitgenError, match=f"lm_head.weight.*{message}"):
        LLM(tmp_path, model_config=checkpoint())


@pytest.mark.parametrize("keys", [[], ["state_dict"], ["module"], ["model_state_dict"], ["model", "state_dict"]])
@pytest.mark.parametrize("name", ["llama", "gpt_neox"])
def test_a_training_loops_checkpoint(checkpoint, tmp_path, name, keys):
    model = theirs(str(checkpoint(name)))
    state = model.state_dict() | {"lm_head._extra_state": None}
    for key in reversed(keys):
        state = {key: state}
    state |= {"epoch": 3, "optimizer": torch.optim.AdamW(model.parameters()).state_dict()}
    torch.save(state, tmp_path / "last.ckpt")
    check(tmp_path / "last.ckpt", checkpoint(name), model_config=checkpoint(name))


def test_a_pickle_with_no_weights_says_what_it_has(checkpoint, tmp_path):
    torch.save({"network": {"weight": torch.ones(1)}}, tmp_path / "last.pt")
    with pytest.raises(LitgenError, match=r"has no weights.*It has network"):
        LLM(tmp_path / "last.pt", model_config=checkpoint())
    torch.save({"weight": torch.ones(1, device="meta")}, tmp_path / "last.pt")
    with pytest.raises(LitgenError, match="no values for weight"):
        LLM(tmp_path / "last.pt", model_config=checkpoint())


def test_deepspeeds_list_of_files(checkpoint, tmp_path):
    base, index = checkpoint("bloom"), tmp_path / "ds_inference_config.json"
    items = list(load_file(base / "model.safetensors").items())
    (tmp_path / "far").mkdir()
    torch.save(dict(items[:5]), tmp_path / "a.bin")
    torch.save(dict(items[5:9]), tmp_path / "far/b.pt")
    save_file(dict(items[9:]), tmp_path / "c.safetensors")
    listed = {
        "type": "BLOOM",
        "version": 1.0,
        "base_dir": str(tmp_path / "far"),
        "checkpoints": ["a.bin", "b.pt", "/old/c.safetensors"],
    }
    index.write_text(json.dumps(listed))
    check(index, base, model_config=base)
    index.write_text(json.dumps(listed | {"checkpoints": {"tp": ["tp_00_00.pt"], "non_tp": ["non-tp.pt"]}}))
    with pytest.raises(LitgenError, match=r"kernel-injected shards.*litgen save"):
        LLM(index, model_config=base)


def test_an_engines_file_with_no_marker_is_told_by_its_rotary_cache(checkpoint, tmp_path):
    base = checkpoint("gpt_neox")
    state = {name: tensor for name, tensor in engine_state(base, 0, 1).items() if not name.endswith("_scale")}
    state["gpt_neox.layers.0.attention.rotary_emb.cos_sin_cache"] = torch.ones(4, 4)
    tensorize(tmp_path / "model.tensors", state)
    check(tmp_path / "model.tensors", base, model_config=base)
