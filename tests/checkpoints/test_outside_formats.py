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


def engine_state(folder, rank, ranks):
    state, config, own = load_file(folder / "model.safetensors"), theirs(str(folder)).config, {}
    for name, tensor in state.items():
        if "q_proj" in name:
            heads = min(ranks, config.num_key_value_heads)
            k, v = (state[name.replace("q_", x)].chunk(heads)[rank * heads // ranks] for x in ("k_", "v_"))
            own[name.replace("q_", "qkv_")] = torch.cat([tensor.chunk(ranks)[rank], k, v])
            own[name.split("q_proj")[0] + "attn._k_scale"] = torch.tensor(1.0)
        elif "gate_proj" in name:
            parts = tensor, state[name.replace("gate_", "up_")]
            own[name.replace("gate_", "gate_up_")] = torch.cat([part.chunk(ranks)[rank] for part in parts])
        elif name.endswith(("o_proj.weight", "down_proj.weight")):
            own[name] = tensor.chunk(ranks, 1)[rank].contiguous()
        elif "embed" in name or "lm_head" in name:
            own["lm_head.weight" if config.tie_word_embeddings else name] = F.pad(tensor, (0, 0, 0, 48)).chunk(ranks)[
                rank
            ]
        elif not any(part in name for part in ("k_proj", "v_proj", "up_proj")):
            own[name] = tensor
    return own


@pytest.mark.parametrize("ranks", [1, 2, 4])
@pytest.mark.parametrize("name", ["llama", "llama-tied", "llama-biased", "qwen3"])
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
