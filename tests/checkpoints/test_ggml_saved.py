"""Weights in GGML's types: saved, cut for tensor parallelism, under an adapter, and counted by a plan."""

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from litgen import LLM, LitgenError, SamplingParams
from litgen.cli.main import main
from litgen.model.weights import base_weights
from litgen.ops import cpu
from litgen.ops.packed import Packed
from tests.support.ggml import random_blocks
from tests.support.gguf_files import IDS, dequantised, path_of, rewrite
from tests.support.tiny import assert_close, load

EVERY_TYPE = "llama-every-type"  # both of its blocks stack three types of queries, keys and values
DOWN_TYPES = [("Q4_K", "Q6_K"), ("Q2_K", "Q5_0"), ("IQ4_XS", "MXFP4")]


@pytest.fixture(autouse=True)
def _reference_backend(monkeypatch):
    """It compiles nothing, and does not round the inputs."""
    monkeypatch.setattr(cpu, "supports", lambda activations, weights: False)


def widened(output, down_types):
    """Give the MLPs 768 features, so that two ranks cut a block of 256 in half."""
    tensors = {}
    for block, down_type in enumerate(down_types):
        for matrix, name, shape in (
            ("gate", "Q4_0", (768, 256)),
            ("up", "Q4_1", (768, 256)),
            ("down", down_type, (256, 768)),
        ):
            raw = random_blocks(name, *shape).numpy()
            tensors[f"blk.{block}.ffn_{matrix}.weight"] = (raw, gguf.GGMLQuantizationType[name])
        tensors[f"blk.{block}.attn_output.weight"] = (torch.randn(256, 32) / 8).numpy()
    return rewrite(EVERY_TYPE, output, {"llama.feed_forward_length": 768}, tensors)


def scores(checkpoint, **options):
    with LLM(checkpoint, devices="cpu", **options) as llm:
        (result,) = llm.generate(IDS[:12], SamplingParams(max_new_tokens=0, prompt_logprobs=0))
    return torch.tensor([score for entry in result.prompt_logprobs[1:] for score in entry.values()])


def save(checkpoint, output, *flags):
    assert main(["save", str(checkpoint), f"--output={output}", *flags]) == 0
    return output


def assert_same_weights(first, second):
    ours, theirs = (base_weights(load(checkpoint)) for checkpoint in (first, second))
    assert ours.keys() == theirs.keys()
    for name, weight in ours.items():
        assert (type(weight), weight.dtype) == (type(theirs[name]), theirs[name].dtype)
        values = (each.dequantise() if isinstance(each, Packed) else each for each in (weight, theirs[name]))
        assert torch.equal(*values)


@pytest.mark.parametrize("name", [EVERY_TYPE, "qwen3_5_moe"])
def test_a_saved_copy_has_the_same_weights(tmp_path, name):
    assert_same_weights(path_of(name), save(path_of(name), tmp_path / "streamed"))
    with LLM(tmp_path / "streamed", devices="cpu") as llm:
        llm.save(tmp_path / "loaded", format="tensorizer")
    assert_same_weights(path_of(name), tmp_path / "loaded")


@pytest.mark.parametrize("down_types", DOWN_TYPES, ids="-".join)
def test_two_ranks_keep_the_codes(ranks_as_threads, tmp_path, down_types):
    path = widened(tmp_path / "model.gguf", down_types)
    expected = scores(path)
    assert_close(scores(path, tensor_parallel=2), expected)
    saved = save(path, tmp_path / "saved", "--tensor_parallel=2")
    assert_same_weights(path, saved)
    assert_close(scores(saved, tensor_parallel=2), expected)


def test_a_cut_inside_32_codes_is_refused(ranks_as_threads):
    with pytest.raises(LitgenError, match=r"attn\.proj\.weight is quantised in groups that a cut to columns"):
        scores(path_of(EVERY_TYPE), tensor_parallel=2)


def test_an_adapter_merges_over_a_mixed_weight(tmp_path):
    down = torch.randn(4, 256) / 16
    up = torch.randn(16, 4)
    adapter = tmp_path / "adapter"
    adapter.mkdir()
    module = "base_model.model.model.layers.0.self_attn.v_proj"
    save_file({f"{module}.lora_A.weight": down, f"{module}.lora_B.weight": up}, adapter / "adapter_model.safetensors")
    (adapter / "adapter_config.json").write_text('{"peft_type": "LORA", "r": 4, "lora_alpha": 4}')
    path = path_of(EVERY_TYPE)
    values = np.asarray(dequantised(path)["blk.0.attn_v.weight"]) + (up @ down).numpy()
    expected = scores(rewrite(EVERY_TYPE, tmp_path / "merged.gguf", {}, {"blk.0.attn_v.weight": values}))
    assert (scores(path) - expected).abs().max() > 1e-2
    assert_close(scores(path, merge_adapter=adapter), expected)
    assert_close(scores(save(path, tmp_path / "saved", f"--merge_adapter={adapter}")), expected)


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_plan_counts_the_bytes_that_are_loaded(ranks_as_threads, tmp_path, ranks):
    with LLM(widened(tmp_path / "model.gguf", DOWN_TYPES[0]), devices="cpu", tensor_parallel=ranks) as llm:
        assert llm.plan.stages[0].weight_bytes == sum(weight.nbytes for weight in base_weights(llm.model).values())
