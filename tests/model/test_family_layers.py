"""What shared keys and values, latent attention and sigmoid routing ask of stages, ranks, hooks and casts."""

import copy
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from litgen import LLM, LitgenError, SamplingParams
from litgen.cli.main import main
from tests.support.adapters import assert_follows, write_adapter
from tests.support.tiny import assert_close, load, random_ids, their_logits, theirs

pytestmark = pytest.mark.filterwarnings("error:.*runs eagerly")
GREEDY = SamplingParams(temperature=0, max_new_tokens=6, ignore_eos=True, logprobs=5)
PROMPTS = [random_ids(length, seed=length).tolist() for length in (300, 1, 33)]
IDS = random_ids(1, 20)


def check(llm, folder):
    for result in llm.generate(PROMPTS, GREEDY):
        assert_follows(result, theirs(str(folder)))


def count_pools(model):
    return len({block.attn.kv_cache.k.data_ptr() for block in model.blocks})


@pytest.mark.parametrize(("first", "num_pools"), [(1, 3), (2, 4), (3, 5), (4, 5), (5, 4)])
def test_shared_kv_splits_at_any_block_with_a_copy_for_each_stage(checkpoint, first, num_pools):
    folder = checkpoint("gemma4-shared")  # blocks 3 and 4 attend to the keys of block 1, and 5 to those of 2
    with LLM(folder, devices="cpu,cpu", split=[first, 6 - first], max_batch_size=1, max_seq_length=320) as llm:
        check(llm, folder)
        assert count_pools(llm.model) == num_pools


def test_the_plan_counts_a_shared_cache_once(checkpoint, simulated):
    with LLM(checkpoint("gemma4-shared"), devices="sim:0,sim:1", split=[4, 2], max_seq_length=64) as llm:
        for stage in llm.plan.stages:
            caches = {llm.model.blocks[index].attn.kv_cache for index in stage.blocks}
            assert stage.cache_bytes == sum(cache.k.nbytes + cache.v.nbytes for cache in caches)


def test_a_latent_cache_holds_one_latent_and_one_rotary_key_for_each_token(checkpoint):
    model = load(checkpoint("deepseek_v3"), length=64)
    model.set_kv_cache(1)
    assert sum(buffer.numel() for buffer in model.blocks[0].attn.kv_cache.buffers()) == 64 * (40 + 8)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("gemma4-shared", dict(processes=3, tensor_parallel=2, split=[2, 1, 3])),
        ("minimax_m2", dict(tensor_parallel=3)),  # two ranks hold the first KV head, and one the second
        ("deepseek_v3", dict(tensor_parallel=3)),
    ],
)
def test_uneven_ranks(checkpoint, ranks_as_threads, name, options):
    with LLM(checkpoint(name), devices="cpu", **options) as llm:
        check(llm, checkpoint(name))


def test_a_block_that_lacks_its_lender_says_so(checkpoint):
    model = load(checkpoint("gemma4"))
    del model.transformer.h[0]
    with pytest.raises(LitgenError, match="keys and values for full attention"):
        model(IDS)


@pytest.mark.parametrize("name", ["ministral3", "glm4_moe-lite", "minimax_m2", "gpt_oss", "gemma4", "gemma4_moe"])
def test_a_bfloat16_model_is_recorded_and_stays_close(checkpoint, name):
    wide_heads = {} if "lite" in name else dict(head_dim=32)  # which take the cache of integers
    folder = checkpoint(name, dtype=torch.bfloat16, **wide_heads)
    with LLM(folder, devices="cpu") as llm:
        (result,) = llm.generate(PROMPTS[2], replace(GREEDY, prompt_logprobs=0, max_new_tokens=1))
    expected = their_logits(folder, [PROMPTS[2]])[0].log_softmax(-1)
    errors = [
        found[token] - row[token]
        for found, row, token in zip(result.prompt_logprobs[1:], expected, PROMPTS[2][1:], strict=False)
    ]
    assert torch.stack(errors).abs().median() < 2e-3


def test_the_routers_choice_bias_is_never_rounded(checkpoint):
    folder = checkpoint("glm4_moe")
    expected = theirs(str(folder)).model.layers[1].mlp.gate.e_score_correction_bias
    for model in (load(folder, precision="bf16-true"), load(folder).half(), load(folder, quantize="int4")):
        assert torch.equal(model.blocks[1].mlp.choice_bias.weight, expected)


def test_a_16_bit_sigmoid_router_scores_in_float32(checkpoint):
    folder = checkpoint("glm4_moe", dtype=torch.bfloat16)
    x = torch.randn(5, 64).bfloat16()  # as a GPU has it
    expected = x.float() @ theirs(str(folder)).model.layers[1].mlp.gate.weight.T
    assert_close(load(folder).blocks[1].mlp.gate(x), expected, 1e-5)


def test_a_hook_on_the_absorbed_projection_takes_effect(checkpoint):
    model = load(checkpoint("deepseek_v3"))
    expected = copy.deepcopy(theirs(str(checkpoint("deepseek_v3"))))
    for layer in (model.blocks[1].attn.kv_up, expected.model.layers[1].self_attn.kv_b_proj):
        layer.register_forward_hook(lambda module, inputs, output: output * 2)
    assert_close(model(IDS), expected(IDS).logits)


def test_an_adapter_that_saved_the_absorbed_projection_whole(checkpoint, tmp_path):
    base = checkpoint("deepseek_v3")
    expected = write_adapter(tmp_path, base, target_modules=["o_proj"], modules_to_save=["kv_b_proj"])
    with LLM(base, devices="cpu", adapters={"a": tmp_path}) as llm, pytest.warns(UserWarning, match="runs eagerly"):
        adapted, plain = llm.generate([PROMPTS[2]] * 2, [replace(GREEDY, adapter="a"), GREEDY])
    assert_follows(adapted, expected)
    assert_follows(plain, theirs(str(base)))


@pytest.mark.parametrize(
    ("name", "ours", "their_name"),
    [
        ("gpt_oss", "attn.sinks.weight", "self_attn.sinks"),
        ("deepseek_v3", "attn.kv_up.weight", "self_attn.kv_b_proj.weight"),
        ("gemma4", "attn.norm_k.weight", "self_attn.k_norm.weight"),  # which block 2 reads too
    ],
)
def test_gradients(checkpoint, name, ours, their_name):
    model = load(checkpoint(name))
    expected = copy.deepcopy(theirs(str(checkpoint(name))))
    with torch.enable_grad():
        model(IDS).square().mean().backward()
        expected(IDS).logits.square().mean().backward()
    gradient = expected.model.layers[0].get_parameter(their_name).grad
    assert_close(model.blocks[0].get_parameter(ours).grad, gradient, 1e-3 * gradient.abs().max())


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("gemma3", dict(modules_to_save=["post_attention_layernorm"])),  # which is another norm in Llama
        ("gemma4_moe", {}),  # whose k_proj makes values too
    ],
)
def test_an_adapter_for_a_save_is_read_as_the_models_own_family(checkpoint, tmp_path, name, settings):
    expected = write_adapter(tmp_path / "a", checkpoint(name), target_modules=["k_proj"], **settings)
    assert not main(["save", str(checkpoint(name)), f"--output={tmp_path / 'saved'}"])
    with LLM(tmp_path / "saved", devices="cpu", merge_adapter=tmp_path / "a") as llm:
        assert_follows(llm.generate(PROMPTS[2], GREEDY)[0], expected)


def test_an_adapter_with_tensors_for_keys_that_are_never_made(checkpoint, tmp_path):
    expected = write_adapter(tmp_path, checkpoint("gemma4"), target_modules=["k_proj"])
    tensors = load_file(tmp_path / "adapter_model.safetensors")
    tensors |= {name.replace(".0.", ".2."): tensor.clone() for name, tensor in tensors.items() if ".0." in name}
    save_file(tensors, tmp_path / "adapter_model.safetensors")
    with pytest.warns(UserWarning, match="not run"), LLM(checkpoint("gemma4"), merge_adapter=tmp_path) as llm:
        assert_follows(llm.generate(PROMPTS[2], GREEDY)[0], expected)


@pytest.mark.parametrize("name", ["ministral3", "deepseek_v3", "gpt_oss", "gemma4-shared"])
def test_left_padding(checkpoint, name):
    ids = random_ids(2, 50)
    mask = torch.ones_like(ids)
    mask[1, :9] = 0
    found = load(checkpoint(name))(ids, attention_mask=mask)
    assert_close(found[1:, 9:], their_logits(checkpoint(name), ids[1:, 9:]))
