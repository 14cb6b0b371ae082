"""Which weights a folder means when it holds more than one set, or an index of files that it lacks."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from litgen import LitgenError
from tests.support.tiny import assert_close, load, random_ids, their_logits, write_checkpoint

IDS = random_ids(1, 8)


def test_a_whole_file_beside_a_complete_index_is_refused_and_both_cures_work(checkpoint, tmp_path):
    write_checkpoint(tmp_path, "llama", shard="100KB")
    halved = {name: tensor / 2 for name, tensor in load_file(checkpoint() / "model.safetensors").items()}
    save_file(halved, tmp_path / "model.safetensors")
    with pytest.raises(LitgenError, match=rf"{tmp_path}/model.safetensors or {tmp_path}/model.safetensors.index.json"):
        load(tmp_path)
    assert_close(load(tmp_path / "model.safetensors.index.json")(IDS), their_logits(checkpoint(), IDS))
    assert torch.equal(load(tmp_path / "model.safetensors").transformer.ln_f.weight, halved["model.norm.weight"])


@pytest.mark.parametrize("file", ["model.safetensors", "pytorch_model.bin", "model-rank-0-part-0.safetensors"])
def test_an_index_that_was_copied_without_its_shards_is_passed_over(checkpoint, tmp_path, file):
    write_checkpoint(tmp_path, "llama", shard="100KB")
    for shard in tmp_path.glob("model-0*.safetensors"):
        shard.unlink()
    with pytest.raises(LitgenError, match="has no model-00001"):
        load(tmp_path)
    tensors = load_file(checkpoint() / "model.safetensors")
    if "rank" in file:
        for fused, parts in (("qkv", ["q", "k", "v"]), ("gate_up", ["gate", "up"])):
            for name in [name for name in tensors if f".{parts[0]}_proj" in name]:
                stacked = [tensors.pop(name.replace(f".{parts[0]}_proj", f".{part}_proj")) for part in parts]
                tensors[name.replace(f".{parts[0]}_proj", f".{fused}_proj")] = torch.cat(stacked)
        for name in ("lm_head.weight", "model.embed_tokens.weight"):
            tensors[name] = torch.nn.functional.pad(tensors[name], (0, 0, 0, 48))
    (torch.save if file.endswith(".bin") else save_file)(tensors, tmp_path / file)
    assert_close(load(tmp_path)(IDS), their_logits(checkpoint(), IDS))
