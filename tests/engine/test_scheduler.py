"""The engine's loop under random traffic, on an executor whose cache records the text behind each slot."""

import random
from collections import Counter, deque
from itertools import chain
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from litgen.engine.config import SchedulerConfig
from litgen.engine.engine import Engine
from litgen.engine.proposer import NgramProposer
from litgen.engine.request import Request
from litgen.engine.scheduler import Scheduler
from litgen.executor.base import Capabilities
from litgen.executor.io import ModelOutput
from litgen.model.kv_cache import RecurrentStateSpec, SlidingWindowSpec
from litgen.ops.batch import PAGE_SIZE, READ, SPAN, WRITE, GatedDeltaSpec

LONGEST = 5 * PAGE_SIZE


@st.composite
def configs(draw):
    groups = {}
    if window := draw(st.sampled_from([0, 1, 40])):
        groups[SlidingWindowSpec(1, 8, window)] = draw(st.integers(13, 30))
    if states := draw(st.sampled_from([0, 5, 12])):
        groups[RecurrentStateSpec(GatedDeltaSpec(1, 1, 8, 8, 4))] = states
    return SchedulerConfig(
        num_pages=draw(st.integers(5, 20)),
        max_batch_size=draw(st.integers(1, 8)),
        max_batch_tokens=draw(st.sampled_from([3, 40, 256])),
        draft_token_budget=draw(st.sampled_from([0, 12])),
        num_micro_batches=draw(st.integers(1, 4)),
        prefix_cache=draw(st.booleans()),
        async_scheduling=draw(st.booleans()),
        is_preallocated=draw(st.booleans()),
        cache_groups=groups,
        longrope_threshold=draw(st.sampled_from([0, 64, 70])),
    )


def next_token(text):
    return text[-3] if len(text) > 3 and len(text) % 11 else sum(text) % 5


class RecordingExecutor:
    """Knows a sequence only as a model does, through its page tables and states, and checks that they agree."""

    model = SimpleNamespace(module=torch.nn.Identity())

    def __init__(self, config):
        self.config = config
        self.capabilities = Capabilities(
            max_batch_tokens=config.max_batch_tokens,
            num_micro_batches=config.num_micro_batches,
            async_scheduling=config.async_scheduling,
        )
        self.window = next((spec.window for spec in config.cache_groups if isinstance(spec, SlidingWindowSpec)), 0)
        self.in_flight = deque()
        self.slots = {}  # by group, page and offset: the rotary offset, and the text up to that token
        self.states = {}

    def rebuild_if_changed(self, *, thorough):
        return False

    def invalidate(self):
        pass

    def collect(self):
        return self.in_flight.popleft()

    def submit(self, model_input):
        metadata = model_input.metadata
        unread = self.in_flight[0].sampled_token_ids if self.in_flight else []
        tokens = [unread[~token] if token < 0 else token for token in model_input.token_ids.tolist()]
        assert len(tokens) <= self.config.max_batch_tokens
        assert len(set(metadata.page_table_offsets)) <= self.config.max_batch_size
        positions = metadata.positions.tolist()
        offsets = metadata.page_table_offsets.tolist()
        tables = metadata.page_tables.tolist()

        def slot(group, row, position):
            return group, tables[offsets[row] + position // PAGE_SIZE][group], position % PAGE_SIZE

        groups = range(metadata.page_tables.shape[1])
        records = []
        for row, (token, position) in enumerate(zip(tokens, positions, strict=True)):
            rope_offset = int(metadata.rope_indices[row]) - position
            before = self.slots[slot(0, row, position - 1)][1] if position else ()
            records.append((rope_offset, (*before, token)))
            assert len(before) == position
            assert rope_offset or not 0 < self.config.longrope_threshold <= position
            for group in groups:
                self.slots[slot(group, row, position)] = records[row]

        # All of a step's writes come before any of its reads.
        firsts = np.flatnonzero(np.diff(offsets, prepend=-1)).tolist()
        for first, end in zip(firsts, [*firsts[1:], len(tokens)], strict=True):
            rope_offset, text = records[end - 1]
            for group in groups:
                oldest = max(0, positions[first] - self.window + 1) if group else 0
                for position in range(oldest, len(text)):
                    assert self.slots[slot(group, first, position)] == (rope_offset, text[: position + 1])
        self._carry_states(metadata.states.tolist(), records)
        rows = metadata.logits_indices[model_input.sampling.rows]
        self.in_flight.append(ModelOutput([next_token(records[row][1]) for row in rows]))

    def _carry_states(self, states, records):
        """Sequences run side by side, so none may touch a slot that another writes."""
        writers = {}
        firsts = [row for row, state in enumerate(states) if state[SPAN]]
        for first in firsts:
            rope_offset, text = records[first]
            assert self.states.get(states[first][READ], (rope_offset, ())) == (rope_offset, text[:-1])
            for row in range(first, first + states[first][SPAN]):
                if states[row][WRITE] >= 0:
                    assert writers.setdefault(states[row][WRITE], first) == first
                    self.states[states[row][WRITE]] = records[row]
        assert all(writers.get(states[first][READ], first) == first for first in firsts)


def open_engine(config):
    return Engine(RecordingExecutor(config), config)


def step(engine):
    engine.step()
    full = engine.scheduler.kv_cache.full
    assert full.page_tables.keys() == set(engine.scheduler.running)
    assert Counter(chain.from_iterable(full.page_tables.values())) == full.pool.ref_counts


@settings(max_examples=150)
@given(configs(), st.integers(0, 1000))
def test_no_page_is_leaked_or_wrongly_shared_and_no_request_starves(config, seed):
    draw = random.Random(seed)
    engine = open_engine(config)
    requests = []
    cancelled = set()
    openings = [[draw.randrange(5) for _ in range(LONGEST)] for _ in range(2)]

    def new_request():
        prompt = [*draw.choice(openings)[: draw.randrange(100)], draw.randrange(5)]
        return Request(prompt, min(LONGEST, len(prompt) + draw.randint(1, 70)))

    for _ in range(40):
        if draw.random() < 0.25:
            call = [new_request() for _ in range(draw.choice([1, 1, 3]))]
            engine.submit(call)
            requests += call
        if requests and draw.random() < 0.05:
            cancelled.add(draw.choice(requests))
            engine.cancel(cancelled)
        step(engine)
    for _ in range(2 * LONGEST * len(requests)):
        if all(request.done for request in requests):
            break
        step(engine)
    for request in requests:
        assert request in cancelled or (request.error, request.num_tokens) == (None, request.max_length)
        for position in range(request.num_prompt_tokens, request.num_tokens):
            assert request.token_ids[position] == next_token(request.token_ids[:position])
    for manager in engine.scheduler.kv_cache.managers:
        assert manager.pool.num_free == manager.pool.num_pages


def test_micro_batches_share_out_streams_and_a_long_prompt():
    config = SchedulerConfig(num_pages=200, max_batch_size=32, max_batch_tokens=2048, num_micro_batches=4)
    scheduler = Scheduler(config, NgramProposer())
    scheduler.waiting.append(Request(list(range(1024)), 1025))
    assert all(scheduler.schedule() for _ in range(4))

    engine = open_engine(config)
    engine.submit([Request([stream] * 8, 100) for stream in range(32)])
    for _ in range(20):
        step(engine)
    assert [len(output.sampled_token_ids) for output in engine.executor.in_flight] == [8, 8, 8]


@pytest.mark.parametrize("async_scheduling", [False, True])
@pytest.mark.parametrize(
    ("count", "length", "is_one_call", "pages"),
    [(2, 1500, False, 400), (6, 600, False, 400), (40, 10, True, 400), (40, 100, True, 18), (40, 900, True, 400)],
    ids=["long prompts", "a queue of them", "a full batch", "a full cache", "many long samples"],
)
def test_a_short_request_starts_within_two_steps(count, length, is_one_call, pages, async_scheduling):
    config = SchedulerConfig(num_pages=pages, max_batch_size=8, max_batch_tokens=64, async_scheduling=async_scheduling)
    engine = open_engine(config)
    earlier = [Request([index] * length, length + 200) for index in range(count)]
    for call in [earlier] if is_one_call else [[request] for request in earlier]:
        engine.submit(call)
    for _ in range(8 if pages < 100 else 3):
        step(engine)
    engine.submit([short := Request([1, 2, 3], 10)])
    for _ in range(2 + async_scheduling):
        step(engine)
    assert short.num_tokens > short.num_prompt_tokens


def test_a_stream_of_short_requests_does_not_starve_a_long_one():
    engine = open_engine(SchedulerConfig(num_pages=400, max_batch_size=8, max_batch_tokens=64))
    long = [Request([index] * 640, 641) for index in range(2)]
    engine.submit(long)
    for index in range(45):
        for _ in range(3):
            engine.submit([Request([index % 5] * 30, 31)])
        step(engine)
    assert all(request.done for request in long)


def test_a_shorter_prompt_waits_for_a_prefix_that_is_being_read():
    scheduler = Scheduler(SchedulerConfig(num_pages=400, max_batch_size=8, max_batch_tokens=64), NgramProposer())
    scheduler.waiting.append(Request([1] * 2000, 2001))
    scheduler.schedule()
    scheduler.waiting.append(second := Request([1] * 320 + [2], 400))
    entries = [entry for _ in range(6) for entry in scheduler.schedule()]
    assert [entry.token_ids for entry in entries if entry.request is second] == [[2]]
