"""Parse requests off the event loop and queue them, for as long as the queue has room."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from litgen.errors import LitgenError
from litgen.generate.completion import Generation
from litgen.generate.llm import LLM
from litgen.serve.async_engine import AsyncEngine, RequestStream
from litgen.serve.errors import ApiError
from litgen.serve.parsing import ParsedRequest


class AdmissionControl:
    """Lets at most `max_queue` sequences wait beyond a full batch. Only the event loop's thread may call it."""

    def __init__(self, engine: AsyncEngine, max_queue: int) -> None:
        self._engine = engine
        self._max_queue = max_queue
        self._num_parsing = 0  # requests that are being tokenised, or whose grammars are being compiled

    async def submit(self, parse: Callable[[], ParsedRequest]) -> tuple[ParsedRequest, RequestStream]:
        """Call `parse` on another thread, and hand the request that it returns to the engine."""
        llm = self._engine.llm
        capacity = llm.max_batch_size + self._max_queue
        if self._engine.num_unfinished() + self._num_parsing >= capacity:
            raise self._queue_is_full()

        # A thread of its own, since slow grammars would fill a shared pool. The queue's limit bounds the threads.
        thread = ThreadPoolExecutor(1, thread_name_prefix="litgen-request")
        self._num_parsing += 1
        try:
            request, generations = await asyncio.wrap_future(thread.submit(_parse_and_start, parse, llm))
        finally:
            thread.shutdown(wait=False)
            self._num_parsing -= 1

        stream = RequestStream(generations, wakes_on_tokens=request.stream)
        if self._engine.num_unfinished() + len(generations) > capacity:
            stream.cancel()
            if len(generations) > capacity:  # trying again would not help
                raise ApiError(f"n times the prompts may be at most {capacity} here.", "n")
            raise self._queue_is_full()
        self._engine.add(stream)
        return request, stream

    def _queue_is_full(self) -> ApiError:
        return ApiError(f"The queue is full, at {self._max_queue} sequences. Try again later.", status=429)


def _parse_and_start(parse: Callable[[], ParsedRequest], llm: LLM) -> tuple[ParsedRequest, list[Generation]]:
    try:
        request = parse()
        generations = llm.start_all(
            request.prompts, request.params, grammar=request.grammar, starts_answer=request.starts_answer
        )
    except RecursionError:
        raise ApiError("The request is nested too deeply.") from None
    except ApiError:
        raise
    except LitgenError as error:
        raise ApiError(str(error)) from None
    return request, generations
