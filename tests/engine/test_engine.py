"""Whatever the engine does to go faster, each request gets the answer that it would get alone."""

from dataclasses import replace

import pytest
import torch

from litgen import LLM, SamplingParams
from litgen.engine.scheduler import Scheduler
from litgen.executor import local
from litgen.executor.pipeline import Pipeline
from tests.support.scheduling import override_scheduler_config
from tests.support.tiny import random_ids

SHARED = random_ids(100).tolist()
PROMPTS = [[*SHARED, 1, 2], SHARED[:70], [9], [3, 4, 5] * 30, SHARED * 2 + SHARED[:70], [*SHARED, 7]]
BASE = SamplingParams(max_new_tokens=100, ignore_eos=True, logprobs=2)
PARAMS = [
    replace(BASE, temperature=0),
    replace(BASE, temperature=0.3, seed=1, num_samples=2),
    replace(BASE, temperature=0.2, seed=2, top_p=0.9, frequency_penalty=-0.5),
    replace(BASE, temperature=0, prompt_logprobs=1),
    replace(BASE, temperature=1.0, seed=3, top_k=20, repetition_penalty=1.3),
    replace(BASE, temperature=0, max_new_tokens=1),
]


@pytest.fixture(scope="module", params=["llama", "gemma3", "qwen3_5_moe"])
def name(request):
    return request.param


@pytest.fixture(scope="module")
def alone(checkpoint, name):
    with LLM(checkpoint(name), devices="cpu", speculate=False, prefix_cache=False, max_batch_size=1) as llm:
        return [
            result for prompt, params in zip(PROMPTS, PARAMS, strict=True) for result in llm.generate(prompt, params)
        ]


@pytest.fixture
def chunks(monkeypatch):
    """Every chunk that is scheduled."""
    seen = []
    schedule = Scheduler.schedule

    def watched(self):
        step = schedule(self)
        seen.extend(step)
        return step

    monkeypatch.setattr(Scheduler, "schedule", watched)
    return seen


@pytest.mark.parametrize("micro_batches", [1, 3])
@pytest.mark.parametrize(
    "limits",
    [
        {},
        {"async_scheduling": True},
        {"max_batch_tokens": 17},
        {"num_pages": 12},
        {"num_pages": 12, "prefix_cache": False},
    ],
)
def test_the_same_bits_however_requests_are_run(checkpoint, name, alone, chunks, monkeypatch, limits, micro_batches):
    override_scheduler_config(monkeypatch, num_micro_batches=micro_batches, **limits)
    threads = limits != {} or micro_batches > 1
    monkeypatch.setattr(local, "Pipeline", lambda stages, **_: Pipeline(stages, threads=threads))
    with LLM(checkpoint(name), devices="cpu,cpu,cpu") as llm:
        assert llm.generate(PROMPTS, PARAMS) == alone
        assert llm.generate(PROMPTS, PARAMS) == alone
    assert any(chunk.draft for chunk in chunks)
    assert any(chunk.num_preemptions for chunk in chunks) == ("num_pages" in limits)


def test_a_prefix_is_read_once_across_samples_and_turns(checkpoint, chunks):
    with LLM(checkpoint(), devices="cpu", speculate=False) as llm:
        first = llm.generate(SHARED, replace(BASE, max_new_tokens=40, num_samples=3))[0]
        assert sum(len(chunk.token_ids) for chunk in chunks) == 100 + 2 * 4 + 3 * 39
        chunks.clear()
        llm.generate(SHARED + first.token_ids + [1], PARAMS[-1])
    assert [(chunk.start, len(chunk.token_ids)) for chunk in chunks] == [(128, 13)]


@pytest.mark.parametrize("family", ["mistral", "qwen3_5"])
def test_a_next_turn_does_not_read_the_history_again(checkpoint, chunks, family):
    with LLM(checkpoint(family), devices="cpu", max_batch_size=1) as llm:
        answer = llm.generate(SHARED * 2, BASE)[0].token_ids
        for history, reused in ((SHARED * 2 + answer, 288), ((SHARED * 2)[:-4] + [1] * 50, 192)):  # kept, or reworded
            chunks.clear()
            llm.generate([*history, 1], PARAMS[-1])
            assert chunks[0].start == reused


def test_sliding_blocks_keep_only_their_window(checkpoint):
    with LLM(checkpoint("gemma3", max_position_embeddings=8192), devices="cpu", max_batch_size=1) as llm:
        assert [len(block.attn.kv_cache.k) for block in llm.model.blocks] == [12, 256, 12]
        assert llm.plan.stages[0].cache_bytes == sum(b.nbytes for n, b in llm.model.named_buffers() if "kv_cache" in n)
        prompt = SHARED * 10
        token = llm.generate(prompt, PARAMS[-1])[0].token_ids
        assert token == [llm.model(torch.tensor([prompt]))[0, -1, :259].argmax()]


def test_speculation_takes_fewer_steps_on_text_that_repeats(checkpoint, chunks):
    with LLM(checkpoint(), devices="cpu") as llm:
        llm.generate([9], replace(BASE, temperature=0, frequency_penalty=-9))
    assert len(chunks) < 25


def test_a_long_prompt_does_not_stall_a_stream(checkpoint):
    with LLM(checkpoint(), devices="cpu", speculate=False) as llm:
        (running,) = llm.start([1], BASE)
        running.wait_for_tokens(1)
        llm.generate(SHARED * 5, PARAMS[-1])
        assert running.token_count == 3


def test_cache_memory_is_taken_as_it_is_used(checkpoint):
    import psutil

    before = psutil.Process().memory_info().rss
    with LLM(checkpoint(max_position_embeddings=1 << 16), devices="cpu") as llm:
        llm.generate(SHARED, PARAMS[0])
        pools = sum(buffer.nbytes for buffer in llm.model.buffers())
        assert psutil.Process().memory_info().rss - before < pools / 4
