"""`make gpu-check` passes a right model, and fails a wrong one or a fallback. Here the CPU stands in for the card."""

import sys
from dataclasses import replace

import pytest
import torch

from benchmarks.gpu import compare, models
from benchmarks.gpu.runner import Row, run_here, run_in_process
from litgen import LLM, ops
from litgen.ops import memory
from litgen.ops.cuda import self_check

CPU = torch.device("cpu")
TINY = models.Shape(
    num_hidden_layers=2,
    hidden_size=128,
    intermediate_size=128,
    head_dim=16,
    num_attention_heads=4,
    num_key_value_heads=2,
    vocab_size=512,
)


@pytest.fixture(autouse=True)
def arithmetic_of_a_card(monkeypatch):
    """Compute in bf16, with PyTorch's operations. The CPU's own kernels would compute in float32."""
    monkeypatch.delitem(ops._TUNED_BACKENDS, "cpu")
    as_stored = (lambda device, weights: weights).__code__
    monkeypatch.setattr(memory.compute_dtype, "__code__", as_stored)  # many modules import it by name


def run(shape=TINY, **options):
    return compare.compare(shape, ["cpu"], precision="bf16-true", prompt_lengths=(40, 1), **options)


@pytest.mark.parametrize(
    "options",
    [{"quantize": "int4"}, {"lora": True}, {"params": compare.SAMPLED}, {"shape": replace(TINY, num_experts=16)}],
    ids=["int4", "lora", "sampled", "experts"],
)
def test_a_right_model_passes(options):
    assert run(**options).startswith("logprobs off by")


def test_a_model_with_one_wrong_head_fails(monkeypatch):
    generate = LLM.generate

    def generate_wrongly(llm, *arguments):
        llm.model.blocks[1].attn.proj.weight.data[:, : TINY.head_dim] = 0
        return generate(llm, *arguments)

    monkeypatch.setattr(LLM, "generate", generate_wrongly)
    with pytest.raises(AssertionError, match=r"^logprobs off by"):
        run()


@pytest.mark.parametrize(("temperature", "problem"), [(0.01, "distribution"), (1.0, "nucleus")])
def test_a_wrong_sampler_fails(temperature, problem):
    torch.manual_seed(0)
    scores = (2 * torch.randn(256, 512)).log_softmax(-1)
    tokens = (scores / temperature).softmax(-1).multinomial(1)[:, 0]
    with pytest.raises(AssertionError, match=problem):
        compare.check_sampled(tokens, scores, compare.SAMPLED)


def test_a_row_fails_without_graphs_or_after_a_fallback(monkeypatch):
    monkeypatch.setattr(self_check, "_failures", {})
    row = Row("title", lambda: "fine", needs_graphs=False)
    assert run_here(row, [CPU]) == (True, "fine")
    assert run_here(replace(row, needs_graphs=True), [CPU]) == (False, "no CUDA graph was replayed")
    with pytest.warns(UserWarning) as caught:
        self_check.passes("gemm", "a variant", CPU, lambda: False)
    result = run_here(row, [CPU])
    assert not result.passed and "gemm" in result.detail

    message = str(caught[0].message)  # which is all that another rank shows of its fallback
    script = f"import warnings; warnings.warn({message!r}); print('fine')"
    assert run_in_process([sys.executable, "-c", script], 60) == (False, message)


@pytest.mark.parametrize(
    ("script", "timeout", "expected"),
    [
        ("print('fine')", 60, (True, "fine")),
        ("raise SystemExit(3)", 60, (False, "exited with status 3")),
        ("import signal; signal.pause()", 0.1, (False, "stopped after 0 s")),
    ],
)
def test_a_row_that_dies_or_hangs_fails(script, timeout, expected):
    assert run_in_process([sys.executable, "-c", script], timeout) == expected
