"""The server's Prometheus metrics."""

import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import NamedTuple

from prometheus_client import CollectorRegistry, Counter, Histogram
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from litgen.generate.llm import LLM

SNAPSHOT_SECONDS = 5  # rates are taken over one to two of these intervals


class _Snapshot(NamedTuple):
    time: float
    num_tokens: int
    busy_seconds: list[float]  # of each stage


class Metrics:
    """Counts what the engine's thread reports, and reads the engine's own statistics when it is scraped."""

    def __init__(self, num_unfinished: Callable[[], int]) -> None:
        self._num_unfinished = num_unfinished
        self._llm: LLM | None = None
        self._num_tokens = 0
        self._snapshots: deque[_Snapshot] = deque(maxlen=2)
        self.registry = CollectorRegistry()
        self.registry.register(self)
        self._tokens = Counter("litgen_generated_tokens", "Tokens generated.", registry=self.registry)
        self._time_to_first_token = Histogram(
            "litgen_time_to_first_token_seconds", "From arrival.", registry=self.registry
        )

    def record_first_token(self, seconds: float) -> None:
        self._time_to_first_token.observe(seconds)

    def record_tokens(self, num_tokens: int) -> None:
        self._tokens.inc(num_tokens)
        self._num_tokens += num_tokens

    def snapshot_if_due(self, llm: LLM) -> None:
        """Note the totals from which later rates are measured."""
        now = time.perf_counter()
        if self._snapshots and now - self._snapshots[-1].time < SNAPSHOT_SECONDS:
            return
        busy_seconds = [stage.busy_seconds for stage in llm.stats().stages]
        self._snapshots.append(_Snapshot(now, self._num_tokens, busy_seconds))
        self._llm = llm

    def collect(self) -> Iterator[Metric]:
        """Yield the gauges. Prometheus's registry calls this."""
        if self._llm is None:
            return
        stats = self._llm.stats()
        earlier = self._snapshots[0]
        seconds = time.perf_counter() - earlier.time
        num_waiting = max(self._num_unfinished() - stats.num_running, 0)
        tokens_per_second = (self._num_tokens - earlier.num_tokens) / seconds
        yield GaugeMetricFamily("litgen_running_sequences", "In the batch.", stats.num_running)
        yield GaugeMetricFamily("litgen_waiting_sequences", "In the queue.", num_waiting)
        yield GaugeMetricFamily("litgen_cache_use_ratio", "Pages held by requests.", stats.cache_usage)
        yield GaugeMetricFamily("litgen_tokens_per_second", "Lately.", tokens_per_second)

        busy_ratios = GaugeMetricFamily("litgen_stage_busy_ratio", "Lately.", labels=["stage"])
        busy_totals = CounterMetricFamily("litgen_stage_busy_seconds", "In all.", labels=["stage"])
        for stage, earlier_busy_seconds in zip(stats.stages, earlier.busy_seconds, strict=False):
            busy_ratios.add_metric([stage.name], max(stage.busy_seconds - earlier_busy_seconds, 0) / seconds)
            busy_totals.add_metric([stage.name], stage.busy_seconds)
        yield busy_ratios
        yield busy_totals
