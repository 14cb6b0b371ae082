"""Load the model and run the engine on a thread of their own, and wake the handlers whose requests have output."""

import asyncio
import logging
import threading
import time
from collections.abc import Callable

from litgen.errors import LitgenError
from litgen.generate.completion import Generation
from litgen.generate.llm import LLM
from litgen.options import SamplingParams
from litgen.serve.errors import ApiError
from litgen.serve.metrics import SNAPSHOT_SECONDS, Metrics

_logger = logging.getLogger("litgen")


class RequestStream:
    """One HTTP request's generations. Create it on the event loop that will wait for it."""

    def __init__(self, generations: list[Generation], *, wakes_on_tokens: bool) -> None:
        self.generations = generations
        self.wakes_on_tokens = wakes_on_tokens  # or else only when all are done
        self.loop = asyncio.get_running_loop()
        self.has_output = asyncio.Event()
        self.arrival_time = time.perf_counter()
        self.num_tokens_seen = 0
        self.failure: ApiError | None = None  # why the server cancelled it, if it did

    async def wait(self) -> None:
        """Wait until there is output that is new since the last call."""
        await self.has_output.wait()
        self.has_output.clear()

    def cancel(self) -> None:
        for generation in self.generations:
            generation.cancel()


class AsyncEngine:
    """Serves an `LLM` to an event loop.

    Args:
        open_llm: Loads the model. It is called on the engine's thread, so that the server answers meanwhile.
        on_load_failure: Called if that fails, with the error left in `load_error`.
    """

    def __init__(self, open_llm: Callable[[], LLM], on_load_failure: Callable[[], None]) -> None:
        self.load_error: BaseException | None = None
        self.metrics = Metrics(self.num_unfinished)
        self._open_llm = open_llm
        self._on_load_failure = on_load_failure
        self._llm: LLM | None = None
        self._has_failed = False  # a step raised an error, and no request has had a token since
        self._streams: set[RequestStream] = set()  # both threads change it, so each iterates over a copy
        self._has_work = threading.Event()
        self._is_stopping = False
        self._thread = threading.Thread(target=self._run, name="litgen-engine", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        """Stop after the present step and close the model. A load that is under way is not waited for."""
        self._is_stopping = True
        self._has_work.set()
        if self._llm is not None:
            self._thread.join()

    @property
    def llm(self) -> LLM:
        if self._llm is None:
            raise ApiError("The model is still loading.", status=503)
        return self._llm

    def is_healthy(self) -> bool:
        """Tell whether the model has loaded, its workers are alive and its steps succeed."""
        try:
            self.llm.check_health()
        except LitgenError:
            return False
        return not self._has_failed

    def num_unfinished(self) -> int:
        """Count the sequences that are running or waiting."""
        return sum(not generation.done for stream in list(self._streams) for generation in stream.generations)

    def add(self, stream: RequestStream) -> None:
        """Run the engine until the stream's generations, which are already queued, are done."""
        self._streams.add(stream)
        self._has_work.set()

    def fail_all(self, failure: ApiError) -> None:
        """Cancel every request, and give its client this error."""
        for stream in list(self._streams):
            stream.failure = failure
            stream.cancel()

    def _run(self) -> None:
        try:
            llm = self._open_llm()
            _warm_up(llm)
        except BaseException as error:
            self.load_error = error
            self._on_load_failure()
            return
        with llm:
            self._llm = llm
            while not self._is_stopping:
                self._has_work.wait(SNAPSHOT_SECONDS)  # rates must fall to zero while it is idle
                self._has_work.clear()
                self._run_until_idle(llm)

    def _run_until_idle(self, llm: LLM) -> None:
        def publish_and_check_idle() -> bool:
            self._publish_outputs()
            return self._is_stopping or not self._streams

        try:
            llm.run_until(publish_and_check_idle)
        except Exception as error:
            _logger.error("The engine failed: %s", error, exc_info=not isinstance(error, LitgenError))
            self._has_failed = True
            self.fail_all(ApiError(f"The engine failed: {error}", status=500))
            self._publish_outputs()

    def _publish_outputs(self) -> None:
        """Wake the handlers that have something to send, and forget finished requests. It runs between steps."""
        ready = []
        for stream in list(self._streams):
            done = all(generation.done for generation in stream.generations)
            num_new_tokens = self._count_new_tokens(stream)
            if num_new_tokens and stream.failure is None:
                self._has_failed = False
            if done:
                self._streams.remove(stream)
            if done or (num_new_tokens and stream.wakes_on_tokens):
                ready.append(stream)
        if ready and not ready[0].loop.is_closed():
            ready[0].loop.call_soon_threadsafe(_wake, ready)  # one call for all, since each costs a system call
        self.metrics.snapshot_if_due(self.llm)

    def _count_new_tokens(self, stream: RequestStream) -> int:
        num_tokens = sum(generation.token_count for generation in stream.generations)
        num_new_tokens = num_tokens - stream.num_tokens_seen
        if num_new_tokens:
            if stream.num_tokens_seen == 0:
                self.metrics.record_first_token(time.perf_counter() - stream.arrival_time)
            self.metrics.record_tokens(num_new_tokens)
            stream.num_tokens_seen = num_tokens
        return num_new_tokens


def _warm_up(llm: LLM) -> None:
    """Generate a little, with and without an adapter, so that the first request does not wait for compilation."""
    for adapter in (None, *llm.adapters[:1]):
        llm.generate([0], SamplingParams(max_new_tokens=3, ignore_eos=True, adapter=adapter))


def _wake(streams: list[RequestStream]) -> None:
    for stream in streams:
        stream.has_output.set()
