from functools import partial

import pytest
import torch

from litgen import GPT, LLM, LitgenError, SamplingParams, sequential
from litgen.generate.sequentially import (
    chunk_sizes,
    layer_to_device,
    move_block_input,
    move_block_output,
    replace_device,
)
from litgen.model import Block
from tests.support.tiny import SMALL, assert_close, load, random_ids, randomise, their_greedy, their_logits


def pythia(n_layer=6, **overrides):
    return GPT.from_name("pythia-14m", n_layer=n_layer, n_embd=32, vocab_size=256, **overrides)


def hooks_of(model):
    found = {}
    for index, block in enumerate(model.transformer.h):
        for hook in (*block._forward_pre_hooks.values(), *block._forward_hooks.values()):
            if isinstance(hook, partial):
                found.setdefault(index, []).append((hook.func, *map(str, hook.args)))
    return found


def test_chunk_sizes():
    assert [chunk_sizes(6, count) for count in (1, 3, 4, 6)] == [[6], [2, 2, 2], [1, 1, 2, 2], [1] * 6]
    with pytest.raises(LitgenError, match="6 blocks cannot be split over 7"):
        chunk_sizes(6, 7)


def test_layer_to_device():
    assert layer_to_device(pythia(3), Block, [1, 2]) == {f"transformer.h.{i}": d for i, d in enumerate([0, 1, 1])}


def test_replace_device():
    module = torch.nn.Sequential(torch.nn.Linear(1, 1), torch.nn.Sequential(torch.nn.Linear(1, 1)))
    assert replace_device(module, torch.device("cpu"), torch.device("meta")) is module
    assert all(weight.is_meta for weight in module.parameters())
    module[1][0].bias = torch.nn.Parameter(torch.zeros(1))
    with pytest.raises(ValueError) as error:
        replace_device(module, torch.device("cpu"), torch.device("meta"))
    assert "multiple devices: {'1.0.weight': device(type='meta'), '1.0.bias': device(type='cpu')}" in str(error.value)


def test_where_tensors_and_hooks_go(simulated):
    with torch.device("meta"):
        model = pythia(2)
    with pytest.warns(UserWarning, match="random weights"):
        sequential(model, torch.device("sim:0"), 15, 2)
    expected = dict.fromkeys(["cos", "sin", "lm_head.weight", "transformer.wte.weight"], "sim:0")
    expected |= {"transformer.ln_f.weight": "sim:0", "transformer.ln_f.bias": "sim:0"}
    modules = ["norm_1", "norm_2", "attn.qkv", "attn.proj", "mlp.fc", "mlp.proj"]
    names = [f"{module}.{kind}" for module in modules for kind in ("weight", "bias")]
    for block in (0, 1):
        expected |= {
            f"transformer.h.{block}.{n}": f"sim:{block}" for n in (*names, "attn.kv_cache.k", "attn.kv_cache.v")
        }
    assert {name: str(t.device) for name, t in (*model.named_parameters(), *model.named_buffers())} == expected
    assert hooks_of(model) == {1: [(move_block_input, "sim:1"), (move_block_output, "sim:0")]}
    assert model.max_seq_length == 15


@pytest.mark.parametrize("root", ["cpu", "sim:0"])
@pytest.mark.parametrize("n_layer", range(1, 13))
def test_every_split_gives_the_bits_of_no_split(simulated, root, n_layer):
    model, ids, runs = randomise(pythia(n_layer)), random_ids(1, 4), []
    for block in model.transformer.h:
        block.register_forward_hook(lambda block, *_: runs.append(block))
    results = []
    for count in range(1, n_layer + 1):
        sequential(model, root, 8, count)
        runs.clear()
        results.append(torch.cat([model(ids[:, :3], torch.arange(3)), model(ids[:, 3:], torch.tensor([3]))], 1).cpu())
        assert runs == list(model.transformer.h) * 2
    assert all(torch.equal(result, results[0]) for result in results)


def test_a_block_back_on_the_root_gets_a_hook(simulated, checkpoint):
    model, ids = load(checkpoint(), ["sim:1", "sim:0", "sim:0"], "sim:0"), random_ids(1, 5)
    assert hooks_of(model) == {0: [(move_block_input, "sim:1")], 1: [(move_block_input, "sim:0")]}
    assert_close(model(ids).cpu(), their_logits(checkpoint(), ids))


def test_splitting_again_replaces_only_our_hooks(simulated, checkpoint):
    model, seen = load(checkpoint("llama-tied"), 3, "sim:0"), []
    model.transformer.h[2].register_forward_pre_hook(lambda _, inputs: seen.append(str(inputs[0].device)))
    model(random_ids(1, 2))
    sequential(model, "sim:0", 8, 1)(random_ids(1, 2))
    assert (seen, hooks_of(model)) == (["sim:2", "sim:0"], {})
    assert model.lm_head.weight is model.transformer.wte.weight


def test_the_engine_on_mixed_devices(checkpoint):
    from tests.support.simulated import Simulation

    expected = their_greedy(checkpoint(), [1, 2, 3], 6)
    with Simulation(), LLM(checkpoint(), devices=["sim:0", "cpu", "sim:1"], split=[1, 1, 1]) as llm:
        assert llm.generate([1, 2, 3], SamplingParams(temperature=0, max_new_tokens=6))[0].token_ids == expected


def test_a_partly_loaded_model_is_an_error():
    model = pythia(2)
    model.transformer.h[1].mlp.to("meta")
    with pytest.raises(LitgenError, match=r"partly loaded.*transformer\.h\.1\.mlp\.fc\.weight"):
        sequential(model, "cpu", 8, 2)


def test_a_module_that_fabric_set_up():
    from lightning.fabric import Fabric

    fabric, model, ids = Fabric(accelerator="cpu", devices=1), randomise(pythia(2)), random_ids(1, 4)
    expected = model(ids)
    assert torch.equal(sequential(fabric.setup_module(model), fabric.device, 8, 2)(ids), expected)


@pytest.mark.parametrize(
    ("devices", "options", "message"),
    [
        (0, {}, "at least 1"),
        (7, {}, "cannot be split"),
        ("gpu7", {}, "not a device"),
        ("cuda:99", {}, "no cuda:99"),
        (2, {"split": [1, 1]}, "adds up to 2"),
        (3, {"split": [3, 3]}, "2 entries for 3"),
        (1, {"precision": "bf16-mixed"}, "precision must be"),
        (1, {"splt": [6]}, "Did you mean split"),
    ],
)
def test_bad_placements(devices, options, message):
    with pytest.raises(LitgenError, match=message):
        sequential(pythia(), "cpu", 8, devices, **options)


def test_a_checkpoint_with_other_maths_is_refused(checkpoint):
    model = load(checkpoint())
    with pytest.raises(LitgenError, match=r"norm_eps 0\.1, not 1e-06"):
        sequential(model, "cpu", 8, 1, checkpoint=checkpoint(rms_norm_eps=0.1))


@pytest.mark.parametrize("name", ["pythia-14m", "gpt2", "SmolLM2-135M"])
def test_a_preset_takes_its_real_checkpoint(name):
    with torch.device("meta"):
        model = GPT.from_name(name)
    hub_id = {"pythia-14m": "EleutherAI/pythia-14m", "gpt2": "openai-community/gpt2"}.get(name, SMALL)
    assert torch.equal(
        sequential(model, "cpu", 8, 2, checkpoint=hub_id)(random_ids(1, 3)), load(hub_id)(random_ids(1, 3))
    )


def test_blocks_that_are_removed_or_repeated(checkpoint):
    model, ids = load(checkpoint("qwen3_5")), random_ids(1, 5)
    del model.transformer.h[0]
    assert_close(sequential(model, "cpu", 8, 2)(ids, torch.arange(5)), model(ids))
    assert model.config.block_kinds == ["full", "recurrent"]
    model.transformer.h.append(model.transformer.h[0])
    with pytest.raises(LitgenError, match="deepcopy"):
        sequential(model, "cpu", 8, 2)
