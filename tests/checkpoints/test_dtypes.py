"""The dtype of a checkpoint whose config names none."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from litgen.checkpoints.dtypes import stored_dtype
from litgen.source import Source
from tests.support.tiny import edit_json, write_checkpoint


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_it_is_that_of_most_weights(tmp_path, dtype):
    weights = write_checkpoint(tmp_path, "llama", dtype) / "model.safetensors"
    tensors = load_file(weights)
    save_file({name: tensor.float() if "norm" in name else tensor for name, tensor in tensors.items()}, weights)
    edit_json(tmp_path / "config.json", dtype=None)
    assert stored_dtype(Source(tmp_path)) == dtype


def test_it_is_read_from_the_hub_with_no_download(folder, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache"))
    edit_json(folder / "config.json", dtype=None)
    source = Source("HuggingFaceTB/SmolLM2-135M-Instruct", model_config=folder)
    assert stored_dtype(source) == torch.bfloat16
    assert not source.holds_weights()
