"""The scheduler and allocator under random traffic, with a cache that records the text behind each slot."""

import random
from collections import Counter, deque

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from litgen.engine.request import Request
from litgen.engine.scheduled import Step
from litgen.engine.scheduler import Limits, Scheduler
from litgen.errors import LitgenError
from litgen.executor.sampler import Sampler
from litgen.ops.batch import PAGE_SIZE

LONGEST = 5 * PAGE_SIZE
limits = st.builds(
    Limits,
    pages=st.integers(5, 20),
    sequences=st.integers(1, 8),
    step_tokens=st.sampled_from([3, 40, 256]),
    draft_tokens=st.sampled_from([0, 12]),
    micro_batches=st.integers(1, 4),
    prefix_cache=st.booleans(),
    window=st.sampled_from([0, 1, 40]),
    window_pages=st.integers(13, 30),
    states=st.sampled_from([0, 5, 12]),
    longrope_threshold=st.sampled_from([0, 64, 70]),
    run_ahead=st.booleans(),
    preallocated=st.booleans(),
)


def next_token(text):
    return text[-3] if len(text) > 3 and len(text) % 11 else len(text) % 5


class Simulation:
    def __init__(self, limits):
        self.scheduler, self.in_flight, self.slots = Scheduler(limits), deque(), {}

    def step(self):
        limits = self.scheduler.limits
        while len(self.in_flight) < limits.micro_batches and (chunks := self.scheduler.schedule()):
            self._start(chunks, [])
        if self.in_flight:
            if limits.run_ahead and (chunks := self.scheduler.schedule_after(self.in_flight[0].chunks)):
                self._start(chunks, self.in_flight[0].picked.tolist())
            Sampler(5, "").apply(self.in_flight.popleft())
        self.scheduler.retire()
        held = Counter(page for request in self.scheduler.running for page in request.pages)
        assert held == self.scheduler.pages._holders

    def _start(self, chunks, unread):
        limits, step = self.scheduler.limits, Step(chunks)
        assert len(step.token_ids) <= limits.step_tokens and len(chunks) <= limits.sequences
        texts = [
            (*chunk.request.tokens[: chunk.start], *(unread[~token] if token < 0 else token for token in chunk.tokens))
            for chunk in chunks
        ]
        for chunk, text in zip(chunks, texts, strict=True):
            assert chunk.angle_offset == limits.longrope_threshold * (
                max(len(text), len(chunk.request.tokens)) > limits.longrope_threshold
            )
            for group, table in enumerate(chunk.tables):
                for position in range(chunk.start, len(text)):
                    self.slots[group, table[position // PAGE_SIZE], position % PAGE_SIZE] = (
                        chunk.angle_offset,
                        text[: position + 1],
                    )
        for chunk, text in zip(chunks, texts, strict=True):
            for group, table in enumerate(chunk.tables):
                for position in range(max(0, chunk.start - limits.window + 1) * group, len(text)):
                    assert self.slots[group, table[position // PAGE_SIZE], position % PAGE_SIZE] == (
                        chunk.angle_offset,
                        text[: position + 1],
                    )
        if limits.states:
            self._carry_states(chunks, texts)
        drawn = [
            text[: len(text) - back] for c, text in zip(chunks, texts, strict=True) for back in range(c.draws)[::-1]
        ]
        step.picked = torch.tensor([next_token(text) for text in drawn])
        self.in_flight.append(step)

    def _carry_states(self, chunks, texts):
        """Sequences run side by side, so none may touch a slot that another writes."""
        writers = {}
        for chunk, text in zip(chunks, texts, strict=True):
            read, writes = chunk.states
            assert self.slots.get(read, (chunk.angle_offset, ())) == (chunk.angle_offset, text[: chunk.start])
            for length, slot in writes.items():
                assert writers.setdefault(slot, chunk) is chunk
                self.slots[slot] = chunk.angle_offset, text[:length]
        assert all(writers.get(chunk.states[0], chunk) is chunk for chunk in chunks)


@settings(max_examples=150)
@given(limits, st.integers(0, 1000))
def test_no_page_is_leaked_or_wrongly_shared_and_no_request_starves(limits, seed):
    draw, simulation, requests = random.Random(seed), Simulation(limits), []
    openings = [[draw.randrange(5) for _ in range(LONGEST)] for _ in range(2)]
    for _ in range(40):
        if draw.random() < 0.4:
            prompt = [*draw.choice(openings)[: draw.randrange(100)], draw.randrange(5)]
            requests.append(
                Request(prompt, min(LONGEST, len(prompt) + draw.randint(1, 70)), is_bulk=draw.random() < 0.6)
            )
            simulation.scheduler.waiting.append(requests[-1])
        if requests and draw.random() < 0.05:
            draw.choice(requests).fail(LitgenError("cancelled"))
        simulation.step()
    for _ in range(2 * LONGEST * len(requests)):
        if all(request.done for request in requests):
            break
        simulation.step()
    for request in requests:
        assert request.error or len(request.tokens) == request.max_length
        for position in range(request.prompt_length, len(request.tokens)):
            assert request.tokens[position] == next_token(request.tokens[:position])
    simulation.scheduler.retire()
    for owner in (simulation.scheduler, *simulation.scheduler.groups):
        assert owner.pages.available == owner.pages.count


def test_micro_batches_share_out_streams_and_a_long_prompt():
    scheduler = Scheduler(Limits(pages=200, sequences=32, step_tokens=2048, micro_batches=4))
    scheduler.waiting.append(Request(list(range(1024)), 1025))
    assert all(scheduler.schedule() for _ in range(4))

    simulation = Simulation(Limits(pages=200, sequences=32, step_tokens=2048, micro_batches=4))
    simulation.scheduler.waiting.extend(Request([stream] * 8, 100) for stream in range(32))
    for _ in range(20):
        simulation.step()
    assert [len(step.chunks) for step in simulation.in_flight] == [8, 8, 8]


def steps_until_first_token(limits, earlier, request, head_start=3):
    simulation = Simulation(limits)
    simulation.scheduler.waiting.extend(earlier)
    for _ in range(head_start):
        simulation.step()
    simulation.scheduler.waiting.append(request)
    steps = 0
    while len(request.tokens) == request.prompt_length:
        simulation.step()
        steps += 1
    return steps


@pytest.mark.parametrize("run_ahead", [False, True])
@pytest.mark.parametrize(
    ("count", "length", "is_bulk", "pages"),
    [(2, 1500, False, 400), (6, 600, False, 400), (40, 10, True, 400), (40, 100, True, 18), (40, 900, True, 400)],
    ids=["long prompts", "a queue of them", "a full batch", "a full cache", "many long samples"],
)
def test_a_short_request_starts_within_two_steps(count, length, is_bulk, pages, run_ahead):
    limits = Limits(pages=pages, sequences=8, step_tokens=64, run_ahead=run_ahead)
    earlier = [Request([index] * length, length + 200, is_bulk=is_bulk) for index in range(count)]
    head_start = 8 if pages < 100 else 3
    assert steps_until_first_token(limits, earlier, Request([1, 2, 3], 10), head_start) <= 2 + run_ahead


def test_a_stream_of_short_requests_does_not_starve_a_long_one():
    simulation = Simulation(Limits(pages=400, sequences=8, step_tokens=64))
    long = [Request([index] * 640, 641) for index in range(2)]
    simulation.scheduler.waiting.extend(long)
    for step in range(45):
        simulation.scheduler.waiting.extend(Request([step % 5] * 30, 31) for _ in range(3))
        simulation.step()
    assert all(request.done for request in long)


def test_a_shorter_prompt_waits_for_a_prefix_that_is_being_read():
    scheduler = Scheduler(Limits(pages=400, sequences=8, step_tokens=64))
    scheduler.waiting.append(Request([1] * 2000, 2001))
    scheduler.schedule()
    scheduler.waiting.append(second := Request([1] * 320 + [2], 400))
    chunks = [chunk for _ in range(6) for chunk in scheduler.schedule()]
    assert [chunk.tokens for chunk in chunks if chunk.request is second] == [[2]]
