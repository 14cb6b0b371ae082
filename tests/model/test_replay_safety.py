"""Whatever a user does to a model, an eager call, a replayed call and `generate` give the same answer."""

import copy
import functools
import pickle
import subprocess
import sys
import threading
import warnings

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize
from torch.optim import optimizer
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from litgen import GPT, LLM, LitgenError, SamplingParams, ops
from litgen.model import Block, ForwardBatch, replay_cache
from litgen.model.change_tracking import Fingerprint, fingerprint
from litgen.model.forward_context import forward_context, set_forward_context
from litgen.model.mixers import Attention
from litgen.model.mlp import GatedMLP
from litgen.model.modules import Norm
from litgen.ops.batch import build_metadata
from tests.support.adapters import write_adapter
from tests.support.tiny import assert_close, load, random_ids

PROMPT = random_ids(70)  # long enough to leave pages in the prefix cache
GREEDY = SamplingParams(temperature=0, max_new_tokens=2, ignore_eos=True, logprobs=1)


def logprobs_of(completion):
    return torch.tensor([step[token] for step, token in zip(completion.logprobs, completion.token_ids, strict=True)])


def generated_and_eager(llm):
    """Return the log-probabilities of generated tokens, and what calling the model gives the same tokens."""
    [completion] = llm.generate(PROMPT.tolist(), GREEDY)
    tokens = torch.tensor(completion.token_ids)
    logits = llm.model(torch.cat([PROMPT, tokens])[None])[0, len(PROMPT) - 1 : -1]
    return logprobs_of(completion), logits.log_softmax(-1).gather(1, tokens[:, None])[:, 0]


def scaled(function):
    @functools.wraps(function)
    def patch(*args, **kwargs):
        return function(*args, **kwargs) * 0.5

    return patch


def patching(owner, name):
    return lambda model, monkeypatch: monkeypatch.setattr(owner, name, scaled(getattr(owner, name)))


def setting(path, name, value):
    return lambda model, monkeypatch: setattr(model.get_submodule(path), name, value)


class Halved(nn.Module):
    def forward(self, x):
        return x * 0.5


def patch_one_instance(model, monkeypatch):
    model.lm_head._apply_weights = scaled(model.lm_head._apply_weights)


def skip_the_final_norm(model, monkeypatch):
    monkeypatch.setattr(GPT, "_optional_layer", lambda self, name, x: x)


def parametrise(model, monkeypatch):
    parametrize.register_parametrization(model.transformer.h[0].mlp.proj, "weight", Halved())


def train(weight, loss, *, zero_grad=True):
    with torch.enable_grad():
        loss().backward(inputs=[weight])
    torch.optim.Adam([weight], lr=0.1, fused=True).step()
    if zero_grad:
        weight.grad = None


def train_a_matrix(model, monkeypatch):
    weight = model.transformer.h[0].attn.proj.weight
    train(weight, lambda: weight.square().sum())


def train_one_embedding(model, monkeypatch):
    train(model.transformer.wte.weight, lambda: model(PROMPT[None, 40:41]).square().sum())


CHANGES = {
    "GatedMLP.forward": patching(GatedMLP, "forward"),
    "Attention.forward": patching(Attention, "forward"),
    "Norm.forward": patching(Norm, "forward"),
    "Block.forward": patching(Block, "forward"),
    "GPT.forward": patching(GPT, "forward"),
    "GPT.embed": patching(GPT, "embed"),
    "GPT.head": patching(GPT, "head"),
    "a private method": skip_the_final_norm,
    "ops.activate": patching(ops, "activate"),
    "ops.norm": patching(ops, "norm"),
    "an instance's method": patch_one_instance,
    "a boolean": setting("transformer.h.1", "parallel_residual", True),
    "an integer": setting("transformer.h.1.norm_1", "offset", 1),
    "None": setting("transformer.h.1", "norm_2", None),
    "a module": setting("transformer.h.1", "post_mlp_norm", Halved()),
    "the config": lambda model, _: setattr(model.config, "scale_embeddings", True),
    "a parametrization": parametrise,
    "a fused step": train_a_matrix,
    "a fused step on one row": train_one_embedding,
    "data": lambda model, _: model.transformer.h[0].attn.qkv.weight.data.mul_(2),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_generate_follows_a_change(checkpoint, monkeypatch, change):
    with LLM(checkpoint(), devices="cpu") as llm:
        before, _ = generated_and_eager(llm)
        change(llm.model, monkeypatch)
        generated, eager = generated_and_eager(llm)
    assert_close(generated, eager)
    assert not torch.allclose(generated, before, atol=1e-3, rtol=0)


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_replayed_calls_follow_a_change(checkpoint, monkeypatch, change):
    model = load(checkpoint())
    ids = PROMPT[None, 36:45]
    before = model(ids, torch.arange(9))
    change(model, monkeypatch)
    after = model(ids, torch.arange(9))
    assert_close(after, model(ids))
    assert not torch.allclose(after, before, atol=1e-3, rtol=0)


def test_a_patch_from_before_the_llm_opened_and_its_removal(checkpoint, monkeypatch):
    CHANGES["GatedMLP.forward"](None, monkeypatch)
    with LLM(checkpoint(), devices="cpu") as llm:
        assert_close(*generated_and_eager(llm))
        monkeypatch.undo()
        assert_close(*generated_and_eager(llm))
        assert not fingerprint(llm.model).needs_eager


def test_an_op_that_was_patched_before_the_model_was_imported():
    program = """
from litgen import ops
linear = ops.linear
ops.linear = lambda *args: linear(*args) / 2
from litgen.model import GPT
from litgen.model.change_tracking import fingerprint
assert fingerprint(GPT.from_name("pythia-14m", n_layer=1, vocab_size=8)).needs_eager
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_a_step_on_a_gradient_that_is_still_there(checkpoint):
    model = load(checkpoint())
    weight = model.transformer.wte.weight
    weight.grad = torch.zeros_like(weight)
    weight.grad[5, 3] = 1
    before = fingerprint(model)
    torch.optim.SGD([weight], lr=1e-6, fused=True).step()
    assert fingerprint(model) != before


def test_a_list_that_is_edited_in_place(checkpoint):
    model = load(checkpoint())
    before = fingerprint(model)
    model.config.dense_blocks.append(0)
    assert fingerprint(model) != before


def test_other_optimisers_are_left_alone(checkpoint):
    model = load(checkpoint())
    before = fingerprint(model)
    other = nn.Parameter(torch.ones(3))
    train(other, other.sum)
    assert fingerprint(model) == before
    assert not optimizer._global_optimizer_post_hooks


class PassThroughFunctions(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        return function(*args, **(kwargs or {}))


class PassThroughDispatch(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize("mode", [PassThroughFunctions, PassThroughDispatch])
def test_a_mode_means_eager_execution(checkpoint, mode):
    with LLM(checkpoint(), devices="cpu") as llm:
        with mode():
            assert fingerprint(llm.model).needs_eager
            assert_close(*generated_and_eager(llm))
        with torch.device("cpu"):  # also a mode, but one that changes no maths
            assert not fingerprint(llm.model).needs_eager


@pytest.mark.parametrize(("name", "quantize"), [("llama", "int4"), ("gpt2", None), ("qwen3_5_moe", None)])
def test_using_a_stock_model_changes_nothing(checkpoint, name, quantize):
    with LLM(checkpoint(name), devices="cpu", quantize=quantize) as llm:
        before = fingerprint(llm.model)
        generated_and_eager(llm)
        with torch.enable_grad():
            llm.model.train()(PROMPT[None])
        assert fingerprint(llm.model) == before
        assert not before.needs_eager


def test_a_stray_tensor_operation_in_our_own_code_runs_eagerly_with_one_notice(checkpoint, monkeypatch):
    model = load(checkpoint())
    ids = random_ids(1, 9)
    CHANGES["GatedMLP.forward"](model, monkeypatch)
    monkeypatch.setattr(replay_cache, "fingerprint", lambda *_, **__: Fingerprint(False, ()))  # as for an edited file
    with pytest.warns(UserWarning, match="runs eagerly"):
        first = model(ids[:, :8], torch.arange(8))
    with warnings.catch_warnings(action="error"):
        second = model(ids[:, 8:], torch.tensor([8]))
    assert_close(torch.cat([first, second], 1), model(ids))


def test_hooks_on_norms_fire(checkpoint):
    seen = []
    with LLM(checkpoint(), devices="cpu") as llm:
        for block in llm.model.blocks:
            for norm in (block.norm_1, block.norm_2):
                norm.register_forward_hook(lambda _, inputs, out: seen.append(len(inputs)))
        llm.generate([1, 2, 3], SamplingParams(max_new_tokens=1))
    assert seen == [1] * 6


class Wrapper(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return self.inner(x)


def test_an_adapter_reaches_layers_inside_a_users_module_and_hook(checkpoint, tmp_path):
    write_adapter(tmp_path, checkpoint(), target_modules=["up_proj", "down_proj"])
    params = SamplingParams(temperature=0, max_new_tokens=2, ignore_eos=True, logprobs=1, adapter="a")
    with LLM(checkpoint(), devices="cpu", adapters={"a": tmp_path}) as llm:
        [expected] = llm.generate(PROMPT.tolist(), params)
        assert not fingerprint(llm.model).needs_eager
        block = llm.model.blocks[0]
        mlp = block.mlp
        block.mlp = Wrapper(mlp)
        block.mlp.register_forward_hook(lambda _, inputs, out: assert_close(mlp(inputs[0][:, -1:]), out[:, -1:]))
        [found] = llm.generate(PROMPT.tolist(), params)
    assert_close(logprobs_of(found), logprobs_of(expected))


def test_the_lora_context_belongs_to_one_thread_and_one_scope():
    batch = ForwardBatch.on(torch.device("cpu"), build_metadata([0], [0], [[0]], lora_ids=[2]))
    batch.has_lora = True
    seen = []
    with pytest.raises(KeyError), set_forward_context(batch):
        thread = threading.Thread(target=lambda: seen.append(forward_context.lora_ids))
        thread.start()
        thread.join()
        seen.append(forward_context.lora_ids.tolist())
        raise KeyError
    assert seen == [None, [2]]
    assert forward_context.lora_ids is None


def test_the_engine_fuses_every_add_that_a_norm_follows(checkpoint, monkeypatch):
    model = load(checkpoint())
    calls = []

    def noting(name):
        op = getattr(ops, name)
        monkeypatch.setattr(ops, name, lambda *args: calls.append(name) or op(*args))

    def add_norm(x, residual, *args):
        calls.append("add_norm")
        return ops.reference.norm(x + residual, *args), x + residual

    noting("add")
    noting("norm")
    monkeypatch.setattr(ops, "add_norm", add_norm)
    batch = ForwardBatch.on(torch.device("cpu"), build_metadata([0], [0], [[0]]), use_cache=False)
    model.forward_blocks(torch.randn(1, 64), ops.with_rotary(batch, model.rotary_tables), range(3))
    assert calls == ["norm", *["add_norm"] * 5, "add"]


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_of_a_model_in_use_has_its_own_cache(checkpoint, clone):
    ids = random_ids(1, 5)
    with LLM(checkpoint(), devices="cpu") as llm:
        with pytest.raises(LitgenError, match="An open LLM"):
            llm.model(ids, torch.arange(5))
        assert_close(clone(llm.model)(ids, torch.arange(5)), llm.model(ids))


class HalvedProducts(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        out = function(*args, **(kwargs or {}))
        return out * 0.5 if function is nn.functional.linear else out


class HalvedActivations(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        out = function(*args, **(kwargs or {}))
        return out * 0.5 if function is torch.ops.aten.silu.default else out


@pytest.mark.parametrize("mode", [HalvedProducts, HalvedActivations])
def test_a_mode_sees_the_maths_with_and_without_gradients(checkpoint, mode):
    with LLM(checkpoint(), devices="cpu") as llm:
        before, _ = generated_and_eager(llm)
        with mode(), torch.enable_grad():
            generated, eager = generated_and_eager(llm)
    assert_close(generated, eager.detach())
    assert not torch.allclose(generated, before)
