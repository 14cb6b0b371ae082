"""Build the response to a running request, whole or as a stream of events."""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator

from fastapi import Request
from fastapi.responses import Response, StreamingResponse

from litgen.errors import LitgenError, SchemaError
from litgen.generate.llm import LLM
from litgen.serve import sse
from litgen.serve.async_engine import RequestStream
from litgen.serve.bodies import json_response
from litgen.serve.choices import ChoiceBuilder
from litgen.serve.errors import ApiError
from litgen.serve.parsing import ParsedRequest
from litgen.validation import JsonObject


class ResponseBuilder:
    """Follows one request's generations, and cancels them if its client disconnects."""

    def __init__(self, request: ParsedRequest, stream: RequestStream, *, llm: LLM, connection: Request) -> None:
        self._request = request
        self._stream = stream
        self._choices = [
            ChoiceBuilder(generation, index=index, request=request, llm=llm)
            for index, generation in enumerate(stream.generations)
        ]
        self._header = _header(request)
        self._disconnect_listener = asyncio.create_task(self._cancel_on_disconnect(connection))

    async def build(self) -> Response:
        """Return a streaming response at once, or else the whole response when it is done."""
        if self._request.stream:
            return StreamingResponse(self._events(), media_type=sse.MEDIA_TYPE)
        try:
            choices = await self._next_updates()
            return json_response(self._header | {"choices": choices, "usage": self._usage()})
        finally:
            self._disconnect_listener.cancel()

    async def _events(self) -> AsyncIterator[str]:
        try:
            while not all(choice.is_finished for choice in self._choices):
                updates = await self._next_updates()
                if updates:
                    yield "".join(sse.event(self._header | {"choices": [update]}) for update in updates)
            if self._request.include_usage:
                yield sse.event(self._header | {"choices": [], "usage": self._usage()})
            yield sse.DONE
        except ApiError as error:
            yield sse.event(error.to_json())
        finally:
            self._disconnect_listener.cancel()

    async def _next_updates(self) -> list[JsonObject]:
        """Wait for the engine, and return an update for each choice that has one."""
        await self._stream.wait()
        try:
            if self._request.params.logprobs is None:
                return self._updates()
            return await asyncio.to_thread(self._updates)  # formatting many log-probabilities would hold others up
        except LitgenError as error:
            raise self._to_api_error(error) from None

    def _updates(self) -> list[JsonObject]:
        updates = [choice.update() for choice in self._choices]
        return [update for update in updates if update is not None]

    def _to_api_error(self, error: LitgenError) -> ApiError:
        if self._stream.failure is not None:
            return self._stream.failure
        has_disconnected = self._disconnect_listener.done()
        if has_disconnected or isinstance(error, SchemaError):
            return ApiError(str(error))
        return ApiError(str(error), status=500)

    def _usage(self) -> dict[str, int]:
        generations = self._stream.generations
        one_per_prompt = generations[:: self._request.params.num_samples]
        prompt_tokens = sum(generation.prompt_length for generation in one_per_prompt)
        completion_tokens = sum(generation.token_count for generation in generations)
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
        }

    async def _cancel_on_disconnect(self, connection: Request) -> None:
        try:
            while (await connection.receive())["type"] != "http.disconnect":
                pass
        finally:
            self._stream.cancel()


def _header(request: ParsedRequest) -> JsonObject:
    """Return the fields that open a response, and each event of a streamed one."""
    if request.is_chat:
        id_prefix = "chatcmpl"
        object_type = "chat.completion.chunk" if request.stream else "chat.completion"
    else:
        id_prefix = "cmpl"
        object_type = "text_completion"
    return {
        "id": f"{id_prefix}-{secrets.token_hex(12)}",
        "object": object_type,
        "created": int(time.time()),
        "model": request.model,
    }
