"""A worker holds one loaded model, in its own process and environment, and answers calls as lines of JSON."""

import json
import os
import sys
import time
from collections.abc import Callable
from typing import Any


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def mean_seconds(work: Callable[[], object]) -> float:
    """Of as many calls as take a fifth of a second."""
    calls, start = 0, time.perf_counter()
    while (spent := time.perf_counter() - start) < 0.2:
        work()
        calls += 1
    return spent / calls


def serve(contender: Callable[..., Any]) -> None:
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # libraries print
    loaded = contender(**json.loads(sys.argv[1]))
    for line in sys.stdin:
        name, arguments = json.loads(line)
        print(json.dumps(getattr(loaded, name)(**arguments)), file=replies, flush=True)


class SteppedEngine:
    """The timings of an engine that batches continuously, driven one step at a time."""

    def submit(self, prompts: list[list[int]], new_tokens: int) -> None:
        """Add a greedy request for exactly `new_tokens` tokens after each prompt."""
        raise NotImplementedError

    def step(self) -> list[int]:
        """Run one step, and return how many tokens each submitted request has so far."""
        raise NotImplementedError

    def _run_until(self, num_tokens: int) -> int:
        """Step until every request has this many tokens, and return their total."""
        while min(counts := self.step()) < num_tokens:
            pass
        return sum(counts)

    def decode(self, prompts: list[list[int]], new_tokens: int) -> float:
        self.submit(prompts, new_tokens + 1)
        before = self._run_until(1)
        start = time.perf_counter()
        after = self._run_until(new_tokens + 1)
        return (after - before) / (time.perf_counter() - start)

    def complete(self, prompts: list[list[int]], new_tokens: int) -> float:
        start = time.perf_counter()
        self.submit(prompts, new_tokens)
        self._run_until(new_tokens)
        return time.perf_counter() - start
