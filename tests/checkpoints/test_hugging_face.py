import json
import os

import pytest
import torch
from safetensors.torch import load_file, save_file

from litgen import LitgenError
from tests.support.tiny import assert_close, load, random_ids, their_logits, write_checkpoint

IDS = random_ids(1, 9)
DOWN = "model.layers.1.mlp.down_proj.weight"


def as_pickles(folder):
    index = folder / "model.safetensors.index.json"
    for path in list(folder.glob("*.safetensors")):
        torch.save(load_file(path), folder / f"pytorch_{path.stem}.bin")
        path.unlink()
    if index.exists():
        text = index.read_text().replace('"model-', '"pytorch_model-').replace(".safetensors", ".bin")
        index.rename(folder / "pytorch_model.bin.index.json").write_text(text)


@pytest.mark.parametrize("pickled", [False, True])
@pytest.mark.parametrize("shard", ["1GB", "60KB"])
def test_every_container_and_its_damage(checkpoint, tmp_path, pickled, shard):
    write_checkpoint(tmp_path, "llama", shard=shard)
    if pickled:
        as_pickles(tmp_path)
    assert_close(load(tmp_path)(IDS), their_logits(checkpoint(), IDS))
    last = max(tmp_path.glob("*.bin" if pickled else "*.safetensors"))
    os.truncate(last, last.stat().st_size - 100)
    with pytest.raises(LitgenError, match=f"{last.name} is truncated"):
        load(tmp_path)
    last.unlink()
    with pytest.raises(LitgenError, match=last.name):
        load(tmp_path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors: tensors.pop(DOWN), "lacks layers.1.mlp.down_proj.weight"),
        (lambda tensors: tensors.pop("model.layers.0.self_attn.k_proj.weight"), "lacks layers.0.self_attn.k_proj"),
        (lambda tensors: tensors.update(extra=torch.ones(1)), "no place for: extra"),
        (lambda tensors: tensors.update({DOWN: tensors[DOWN].T.contiguous()}), f"{DOWN}.*has shape"),
        (lambda tensors: tensors.update({DOWN: tensors[DOWN].to(torch.int8)}), f"{DOWN}.*must be floats"),
    ],
)
def test_every_tensor_is_accounted_for(folder, change, message):
    tensors = load_file(folder / "model.safetensors")
    change(tensors)
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(LitgenError, match=message):
        load(folder)


def test_a_pickle_cannot_run_code(folder):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(folder / "ran"),)

    (folder / "model.safetensors").unlink()
    torch.save({"weight": Payload()}, folder / "pytorch_model.bin")
    with pytest.raises(LitgenError, match="would run code"):
        load(folder)
    assert not (folder / "ran").exists()


def test_a_head_that_differs_from_its_tied_embedding_is_kept(checkpoint, folder):
    config = folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"tie_word_embeddings": True}))
    assert_close(load(folder)(IDS), their_logits(checkpoint(), IDS))


def test_weights_too_large_for_float16(folder):
    tensors = load_file(folder / "model.safetensors")
    tensors[DOWN][0, 0] = 1e5
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(LitgenError, match="too large for float16"):
        load(folder, precision="16-true")
