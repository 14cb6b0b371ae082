"""The thread that loads the model and runs the engine, and wakes the handlers whose requests have moved on."""

import asyncio
import logging
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from prometheus_client import CollectorRegistry, Counter, Histogram
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from litgen.errors import LitgenError
from litgen.generate.completion import Generation
from litgen.generate.llm import LLM
from litgen.options import SamplingParams
from litgen.serve.errors import ApiError

_RATE_SECONDS = 5  # the span over which rates are taken


@dataclass(eq=False)
class Watch:
    """One HTTP request's generations."""

    generations: list[Generation]
    streams: bool
    loop: asyncio.AbstractEventLoop
    moved: asyncio.Event = field(default_factory=asyncio.Event)
    since: float = field(default_factory=time.perf_counter)
    tokens: int = 0
    failure: ApiError | None = None

    def cancel(self) -> None:
        for generation in self.generations:
            generation.cancel()


class Driver:
    def __init__(self, open_llm: Callable[[], LLM], give_up: Callable[[], None]) -> None:
        self._llm: LLM | None = None
        self._problem: str | None = "The model is still loading."
        self.load_error: BaseException | None = None
        self._watches: set[Watch] = set()
        self._work, self._stopping = threading.Event(), False
        self.registry = CollectorRegistry()
        self.registry.register(self)
        self._tokens = Counter("litgen_generated_tokens", "Tokens generated.", registry=self.registry)
        self._first = Histogram("litgen_time_to_first_token_seconds", "From arrival.", registry=self.registry)
        self._marks: list[tuple[float, int, list[float]]] = []  # the time, tokens and busy seconds, a span apart
        self._token_count = 0
        self._thread = threading.Thread(target=self._run, args=(open_llm, give_up), name="litgen-driver", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        self._stopping = True
        self._work.set()
        if self._llm is not None:  # a load that is under way is not waited for
            self._thread.join()

    @property
    def llm(self) -> LLM:
        if self._llm is None:
            raise ApiError(str(self._problem), status=503)
        return self._llm

    @property
    def problem(self) -> str | None:
        """Why it cannot serve, if it cannot."""
        try:
            if self._llm is not None and self._llm.parallel is not None:
                self._llm.parallel.workers.check()
        except LitgenError as error:
            return str(error)
        return self._problem

    @property
    def backlog(self) -> int:
        return sum(not generation.done for watch in list(self._watches) for generation in watch.generations)

    def watch(self, watch: Watch) -> None:
        self._watches.add(watch)
        self._work.set()

    def fail_all(self, failure: ApiError) -> None:
        for watch in list(self._watches):
            watch.failure = failure
            watch.cancel()

    def _run(self, open_llm: Callable[[], LLM], give_up: Callable[[], None]) -> None:
        try:
            llm = open_llm()
            for adapter in (None, *llm.adapters[:1]):
                llm.generate([0], SamplingParams(max_new_tokens=3, ignore_eos=True, adapter=adapter))
        except BaseException as error:
            self.load_error = error
            give_up()
            return
        with llm:
            self._llm, self._problem = llm, None
            while not self._stopping:
                self._work.wait(_RATE_SECONDS)
                self._work.clear()
                self._drain(llm)

    def _drain(self, llm: LLM) -> None:
        try:
            llm.engine.run_until(self._is_idle)
            llm.engine.cancel([])  # takes back the pages of any that were cancelled during the last step
        except Exception as error:
            logging.getLogger("litgen").error(
                "The engine failed: %s", error, exc_info=not isinstance(error, LitgenError)
            )
            self._problem = f"The engine failed: {error}"
            self.fail_all(ApiError(self._problem, status=500))
            self._is_idle()

    def _is_idle(self) -> bool:
        """Called between steps."""
        now, woken = time.perf_counter(), []
        for watch in list(self._watches):
            done = all(generation.done for generation in watch.generations)
            if new := sum(generation.token_count for generation in watch.generations) - watch.tokens:
                if not watch.tokens:
                    self._first.observe(now - watch.since)
                self._tokens.inc(new)
                watch.tokens, self._token_count = watch.tokens + new, self._token_count + new
                self._problem = self._problem if watch.failure else None
            if done:
                self._watches.remove(watch)
            if done or (new and watch.streams):
                woken.append(watch)
        if woken and not woken[0].loop.is_closed():
            woken[0].loop.call_soon_threadsafe(lambda: list(map(asyncio.Event.set, (watch.moved for watch in woken))))
        if not self._marks or now - self._marks[-1][0] >= _RATE_SECONDS:
            self._marks = [*self._marks[-1:], (now, self._token_count, list(self.llm.engine.pipeline.busy_seconds))]
        return self._stopping or not self._watches

    def collect(self) -> Iterator[Metric]:
        """For Prometheus."""
        if self._llm is None or not self._marks:
            return
        scheduler, pipeline = self._llm.engine.scheduler, self._llm.engine.pipeline
        (then, tokens, busy_then), running = self._marks[0], len(scheduler.running)
        seconds, pages = time.perf_counter() - then, scheduler.pages
        yield GaugeMetricFamily("litgen_running_sequences", "In the batch.", running)
        yield GaugeMetricFamily("litgen_waiting_sequences", "In the queue.", max(self.backlog - running, 0))
        yield GaugeMetricFamily("litgen_cache_use_ratio", "Pages held by requests.", 1 - pages.available / pages.count)
        yield GaugeMetricFamily("litgen_tokens_per_second", "Lately.", (self._token_count - tokens) / seconds)
        shares = GaugeMetricFamily("litgen_stage_busy_ratio", "Lately.", labels=["stage"])
        totals = CounterMetricFamily("litgen_stage_busy_seconds", "In all.", labels=["stage"])
        for stage, busy, before in zip(pipeline.stages, pipeline.busy_seconds, busy_then, strict=False):
            shares.add_metric([stage.name], max(busy - before, 0) / seconds)
            totals.add_metric([stage.name], busy)
        yield from (shares, totals)
