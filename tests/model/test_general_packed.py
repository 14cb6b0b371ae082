"""Quantised weights in transformers' own modules, and loading them a chunk at a time."""

import copy
import pickle
import re
from collections import Counter
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from litgen import LLM, LitgenError, SamplingParams, sequential
from litgen.checkpoints.files import Safetensors
from litgen.loader import transformers_loader
from litgen.model.packed_tensor import PackedTensor
from litgen.model.transformers_weights import is_weight, named_tensors
from tests.support import tiny
from tests.support.other_architectures import OTHERS, dequantised_copy
from tests.support.simulated import Simulation
from tests.support.tiny import assert_close, random_ids, their_logits, theirs

FIXTURES = Path(__file__).parents[1] / "fixtures" / "quantised"
GREEDY = SamplingParams(temperature=0, max_new_tokens=4, ignore_eos=True)


@pytest.fixture(autouse=True)
def _known(monkeypatch):
    monkeypatch.setattr(tiny, "MODELS", {kind: (kind, settings) for kind, settings in OTHERS.items()})


def on_meta(folder):
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(folder))


def packed_weights(model):
    return {name: tensor for name, tensor in named_tensors(model).items() if isinstance(tensor, PackedTensor)}


def held_bytes(model):
    weights = {id(tensor): tensor for tensor in named_tensors(model).values() if is_weight(tensor)}
    return sum(each.packed.nbytes if isinstance(each, PackedTensor) else each.nbytes for each in weights.values())


@pytest.mark.parametrize(
    ("kind", "quantize"), [*((kind, "int4") for kind in OTHERS), ("qwen4_moe_text", "int8"), ("nemotron_h", "int8")]
)
def test_quantize(checkpoint, kind, quantize):
    original = theirs(str(checkpoint(kind))).state_dict()
    ids = random_ids(1, 20)
    with LLM(checkpoint(kind), quantize=quantize, devices="cpu,cpu") as llm:
        packed = packed_weights(llm.model)
        assert sum(map(torch.numel, packed.values())) > 0.8 * sum(map(torch.numel, original.values()))
        for name, weight in packed.items():
            error = (weight.dequantize() - original[name]).norm() / original[name].norm()
            assert error < {"int4": 0.12, "int8": 0.01}[quantize], name
        assert sum(stage.weight_bytes for stage in llm.plan.stages) == held_bytes(llm.model)
        expected = dequantised_copy(llm.model)(ids).logits
        with torch.enable_grad():
            assert_close(llm.model(ids).logits, expected)
        # The CPU's kernels round their inputs, which can turn a near tie in a router or an indexer.
        assert (llm.model(ids).logits - expected).abs().amax(-1).quantile(0.25) < 1e-3
        assert llm.generate(ids[0], GREEDY)[0].token_ids[0] == expected[0, -1, :259].argmax()


@pytest.mark.parametrize("kind", ["qwen4_text", "qwen4_moe_text", "nemotron_h"])
def test_products_and_experts_read_the_codes(checkpoint, monkeypatch, kind):
    with LLM(checkpoint(kind), quantize="int4", precision="bf16-true") as llm:
        assert not any("gate.weight" in name or "conv" in name for name in packed_weights(llm.model))
        monkeypatch.delattr(PackedTensor, "dequantize")
        assert len(llm.generate([1, 2, 3], GREEDY)[0].token_ids) == 4


@pytest.mark.parametrize("kind", ["qwen4_moe_text", "deepseek_v4", "nemotron_h"])
def test_only_small_tensors_pass_through_transformers(checkpoint, monkeypatch, kind):
    read_whole = transformers_loader._read_whole
    sizes = []

    def counting(stored, dtype):
        sizes.append(torch.Size(stored.shape).numel())
        return read_whole(stored, dtype)

    monkeypatch.setattr(transformers_loader, "_read_whole", counting)
    with LLM(checkpoint(kind)) as llm:
        stored = Safetensors(checkpoint(kind) / "model.safetensors").listing()
        assert 0 < sum(sizes) < 0.25 * sum(torch.Size(shape).numel() for _, shape, _ in stored)
        for name, weight in theirs(str(checkpoint(kind))).state_dict().items():
            assert torch.equal(llm.model.state_dict()[name], weight), name


@pytest.mark.parametrize("folder", sorted(FIXTURES.iterdir()), ids=lambda path: path.name)
def test_a_published_checkpoint_stays_packed(folder):
    model = sequential(on_meta(folder), "cpu", 32, 1, checkpoint=folder, precision="32-true")
    expected = load_file(folder / "expected.safetensors")
    assert len(packed_weights(model)) == 7
    assert_close(model(expected["ids"]).logits, expected["logits"], 1e-3)


def test_published_experts_stay_packed(tmp_path):
    for name in ("plain", "fp8"):
        path = tiny.write_checkpoint(tmp_path / name, "nemotron_h") / "model.safetensors"
        tensors = load_file(path)
        for index, key in enumerate(sorted(key for key in tensors if ".experts." in key)):
            scale = 2.0**-index
            codes = (tensors[key] / scale).to(torch.float8_e4m3fn)
            tensors[key] = codes if name == "fp8" else codes.float() * scale
            if name == "fp8":
                tensors[f"{key}_scale_inv"] = torch.full([size // 32 for size in codes.shape], scale)
        save_file(tensors, path, {"format": "pt"})
    settings = {"quant_method": "fp8", "weight_block_size": [32, 32]}
    tiny.edit_json(tmp_path / "fp8/config.json", quantization_config=settings)
    ids = random_ids(1, 20)
    with LLM(tmp_path / "fp8") as llm:
        assert len(packed_weights(llm.model)) == 2
        assert_close(llm.model(ids).logits, their_logits(tmp_path / "plain", ids), 1e-3)


def test_deepseek_v4_as_it_is_published(tmp_path):
    """Its matrices are FP8 and its experts FP4, with exponents for scales. transformers unpacks them to compare."""
    path = tiny.write_checkpoint(tmp_path, "deepseek_v4", moe_intermediate_size=32) / "model.safetensors"
    tensors = load_file(path)
    for name, weight in list(tensors.items()):
        outputs, inputs = (*weight.shape, 1)[:2]
        if ".experts." in name:
            tensors[name] = torch.randint(-128, 128, (outputs, inputs // 2), dtype=torch.int8)
            exponents = torch.randint(121, 124, (outputs, inputs // 32))
        elif re.search(r"attn\.(wq_a|wq_b|wo_a|wo_b)\.weight", name):
            tensors[name] = weight.to(torch.float8_e4m3fn)
            exponents = torch.randint(126, 129, (outputs // 32, inputs // 32))
        else:
            continue
        tensors[name.removesuffix("weight") + "scale"] = exponents.to(torch.uint8).view(torch.float8_e8m0fnu)
    save_file(tensors, path, {"format": "pt"})
    settings = {"quant_method": "fp8", "fmt": "e4m3", "scale_fmt": "ue8m0", "weight_block_size": [32, 32]}
    tiny.edit_json(tmp_path / "config.json", expert_dtype="fp4", quantization_config=settings | {"dequantize": True})
    ids = random_ids(1, 20)
    expected = their_logits(tmp_path, ids)
    tiny.edit_json(tmp_path / "config.json", quantization_config=settings)
    with LLM(tmp_path) as llm, torch.enable_grad():
        kinds = Counter(weight.packed.quant_config.kind for weight in packed_weights(llm.model).values())
        assert kinds == {"fp4": 3 * 2, "fp8": 3 * 3}
        assert_close(llm.model(ids).logits, expected)


def test_a_loaded_model_is_quantised_moved_and_copied(checkpoint):
    folder = checkpoint("nemotron_h")
    ids = random_ids(1, 12)
    expected = sequential(on_meta(folder), "cpu", 32, 1, checkpoint=folder, quantize="int8")(ids).logits
    model = sequential(copy.deepcopy(theirs(str(folder))), "cpu", 32, 1, quantize="int8")
    for each in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_close(each(ids).logits, expected)
    with Simulation():
        sequential(model, "sim:0", 32, 3)
        assert len({weight.device for weight in packed_weights(model).values()}) == 3
        assert_close(model(ids.to("sim:0")).logits.cpu(), expected, 1e-3)


@pytest.mark.parametrize("is_same", [True, False])
def test_a_tied_head_that_is_stored_too(tmp_path, is_same):
    path = tiny.write_checkpoint(tmp_path, "lfm2", tie_word_embeddings=True) / "model.safetensors"
    tensors = load_file(path)
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"] * (1 if is_same else -1)
    save_file(tensors, path, {"format": "pt"})
    ids = random_ids(1, 12)
    with LLM(tmp_path) as llm:
        assert (llm.model.lm_head.weight is llm.model.model.embed_tokens.weight) == is_same
        assert_close(llm.model(ids).logits, their_logits(tmp_path, ids))


@pytest.mark.parametrize(
    "edit", [lambda w: w.mul_(2), lambda w: w.data.zero_(), lambda w: w.detach().add_(1), lambda w: w.__setitem__(0, 1)]
)
def test_an_edit_of_a_packed_weight_is_refused(checkpoint, edit):
    with LLM(checkpoint("lfm2"), quantize="int8") as llm, pytest.raises(LitgenError, match="cannot be changed"):
        edit(llm.model.lm_head.weight)
