"""GPTQ's desc_act gives each expert its own order of inputs."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from litgen import LLM, LitgenError
from litgen.ops.packed import Packed
from tests.support.tiny import assert_close, edit_json, load, random_ids, their_logits, write_checkpoint

IDS = random_ids(1, 20)
GROUP = 32


def gptq_matrix(outputs, inputs, order):
    """Return random 4-bit tensors in GPTQ's layout, and the weight that they stand for."""
    codes = torch.randint(16, (inputs, outputs))
    scales = (torch.rand(inputs // GROUP, outputs) / 20).half()
    g_idx = order // GROUP
    shifts = torch.arange(0, 32, 4)[:, None]
    tensors = {
        "qweight": (codes.view(-1, 8, outputs) << shifts).sum(1).int(),
        "qzeros": torch.full((inputs // GROUP, outputs // 8), 0x77777777, dtype=torch.int32),  # 8, stored less one
        "scales": scales,
        "g_idx": g_idx.int(),
    }
    return tensors, ((codes - 8) * scales.float()[g_idx]).T.contiguous()


def write_pair(folder, order_of, left_out=()):
    """Write a Mixtral with quantised experts, and the same model dequantised."""
    torch.manual_seed(0)
    plain = write_checkpoint(folder / "plain", "mixtral", num_hidden_layers=2)
    packed = shutil.copytree(plain, folder / "packed")
    weights = load_file(plain / "model.safetensors")
    stored = dict(weights)
    for name in [name for name in weights if ".experts." in name]:
        expert = int(name.split(".")[-3])
        if expert in left_out:
            continue
        outputs, inputs = stored.pop(name).shape
        tensors, weights[name] = gptq_matrix(outputs, inputs, order_of(expert, inputs))
        stored |= {name.removesuffix("weight") + kind: tensor for kind, tensor in tensors.items()}
    save_file(weights, plain / "model.safetensors")
    save_file(stored, packed / "model.safetensors")
    settings = {"quant_method": "gptq", "bits": 4, "group_size": GROUP, "desc_act": True}
    edit_json(packed / "config.json", quantization_config=settings)
    return packed, plain


def own_order(expert, inputs):
    """An expert that calibration never chose keeps its inputs in order."""
    return torch.randperm(inputs) if expert else torch.arange(inputs)


def same_order(expert, inputs):
    return torch.arange(inputs).flip(0)


@pytest.mark.parametrize(
    ("order_of", "left_out", "num_packed"), [(own_order, (), 6), (same_order, (), 6), (own_order, (2,), 0)]
)
def test_they_equal_the_dequantised_model(tmp_path, order_of, left_out, num_packed):
    packed, plain = write_pair(tmp_path, order_of, left_out)
    model = load(packed)
    expected = their_logits(plain, IDS)
    assert sum(isinstance(module, Packed) for module in model.modules()) == num_packed
    with torch.enable_grad():  # the reference operations
        assert_close(model(IDS), expected, 1e-4)
    assert_close(model(IDS), expected, 1e-3)


def test_they_survive_saving(tmp_path):
    packed, _ = write_pair(tmp_path, own_order)
    with LLM(packed, max_seq_length=32) as llm:
        llm.save(tmp_path / "saved")
    assert torch.equal(load(tmp_path / "saved")(IDS), load(packed)(IDS))
    weights = json.loads((tmp_path / "saved" / "litgen.json").read_text())["weights"]
    assert weights["transformer.h.0.mlp.experts.proj.weight"]["packing"]["num_orders"] == 4


def test_tensor_parallel_is_refused_by_name(tmp_path, ranks_as_threads):
    packed, _ = write_pair(tmp_path, own_order)
    with pytest.raises(LitgenError, match="desc_act"):
        LLM(packed, max_seq_length=32, tensor_parallel=2)
