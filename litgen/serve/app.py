"""The routes."""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from fastapi import FastAPI, Request
from fastapi.responses import Response, StreamingResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException

from litgen.errors import LitgenError, SchemaError
from litgen.generate.llm import LLM
from litgen.serve.choices import Choice
from litgen.serve.driver import Driver, Watch
from litgen.serve.errors import ApiError
from litgen.serve.fields import Job, chat_job, completion_job
from litgen.serve.guards import Guard, read_body
from litgen.serve.wire import as_event, as_json
from litgen.text.template import continues_final_message

Parser = Callable[[dict[str, Any], LLM, str], Job]


def _start(parse: Parser, body: dict[str, Any], llm: LLM, name: str) -> tuple[Job, list[Choice]]:
    try:
        messages = body.get("messages", [])  # parsing takes each field out of the body
        job = parse(body, llm, name)
        starts_answer = job.is_chat and not continues_final_message(messages)
        generations = llm.start_all(job.prompts, job.params, grammar=job.grammar, starts_answer=starts_answer)
    except RecursionError:
        raise ApiError("The request is nested too deeply.") from None
    except LitgenError as error:
        raise error if isinstance(error, ApiError) else ApiError(str(error)) from None
    return job, [Choice(index, generation, job, llm) for index, generation in enumerate(generations)]


class Answer:
    def __init__(self, job: Job, choices: list[Choice], watch: Watch, request: Request) -> None:
        self._job, self._choices, self._watch = job, choices, watch
        kind = ("chat.completion" + ".chunk" * job.stream) if job.is_chat else "text_completion"
        name = f"{'chatcmpl' if job.is_chat else 'cmpl'}-{secrets.token_hex(12)}"
        self._head = {"id": name, "object": kind, "created": int(time.time()), "model": job.model}
        self._listener = asyncio.create_task(self._cancel_on_disconnect(request))

    async def _cancel_on_disconnect(self, request: Request) -> None:
        try:
            while (await request.receive())["type"] != "http.disconnect":
                pass
        finally:
            self._watch.cancel()

    def _usage(self) -> dict[str, int]:
        generations = self._watch.generations
        given = sum(generation.prompt_length for generation in generations[:: self._job.params.num_samples])
        made = sum(generation.token_count for generation in generations)
        return {"prompt_tokens": given, "completion_tokens": made, "total_tokens": given + made}

    async def _updates(self) -> list[dict[str, Any]]:
        await self._watch.moved.wait()
        self._watch.moved.clear()

        def collect() -> list[dict[str, Any]]:
            return [update for choice in self._choices if (update := choice.update())]

        try:  # spelling out many log-probabilities takes long enough to hold others up
            return collect() if self._job.params.logprobs is None else await asyncio.to_thread(collect)
        except LitgenError as error:
            has_left = self._listener.done()
            status = 400 if has_left or isinstance(error, SchemaError) else 500
            raise self._watch.failure or ApiError(str(error), status=status) from None

    async def whole(self) -> Response:
        try:
            return as_json(self._head | {"choices": await self._updates(), "usage": self._usage()})
        finally:
            self._listener.cancel()

    async def events(self) -> AsyncIterator[str]:
        try:
            while not all(choice.is_finished for choice in self._choices):
                if updates := await self._updates():
                    yield "".join(as_event(self._head | {"choices": [update]}) for update in updates)
            if self._job.with_usage:
                yield as_event(self._head | {"choices": [], "usage": self._usage()})
            yield "data: [DONE]\n\n"
        except ApiError as error:
            yield as_event(error.body)
        finally:
            self._listener.cancel()


def build_app(driver: Driver, name: str, max_queue: int, api_key: str | None, is_local: bool) -> Any:
    app, started = FastAPI(openapi_url=None), int(time.time())
    starting: set[int] = set()  # requests that are being tokenised, or whose grammars are being compiled

    @app.exception_handler(ApiError)
    async def refused(_: Request, error: ApiError) -> Response:
        return error.response()

    @app.exception_handler(HTTPException)
    async def not_a_route(_: Request, error: HTTPException) -> Response:
        return ApiError(error.detail, status=error.status_code).response()

    async def answer(request: Request, parse: Parser) -> Response:
        llm, body = driver.llm, await read_body(request)
        most = llm.engine.limits.sequences + max_queue
        full = ApiError(f"The queue is full, at {max_queue} sequences. Try again later.", status=429)
        if driver.backlog + len(starting) >= most:
            raise full
        starting.add(id(request))
        # A thread of its own, since slow grammars would fill a shared pool. The queue's limit bounds the threads.
        executor = ThreadPoolExecutor(1, thread_name_prefix="litgen-request")
        try:
            job, choices = await asyncio.wrap_future(executor.submit(_start, parse, body, llm, name))
        finally:
            executor.shutdown(wait=False)
            starting.remove(id(request))
        watch = Watch([choice.generation for choice in choices], job.stream, asyncio.get_running_loop())
        if driver.backlog + len(choices) > most:
            watch.cancel()
            raise full if len(choices) <= most else ApiError(f"n times the prompts may be at most {most} here.", "n")
        driver.watch(watch)
        reply = Answer(job, choices, watch, request)
        return StreamingResponse(reply.events(), media_type="text/event-stream") if job.stream else await reply.whole()

    @app.post("/v1/completions")
    async def completions(request: Request) -> Response:
        return await answer(request, completion_job)

    @app.post("/v1/chat/completions")
    async def chat(request: Request) -> Response:
        return await answer(request, chat_job)

    def cards() -> dict[str, Any]:
        facts = {
            "object": "model",
            "created": started,
            "owned_by": "litgen",
            "max_model_len": driver.llm.max_seq_length,
        }
        return {model: {"id": model, **facts} for model in (name, *driver.llm.adapters)}

    @app.get("/v1/models")
    async def models() -> Response:
        return as_json({"object": "list", "data": list(cards().values())})

    @app.get("/v1/models/{model:path}")
    async def model(model: str) -> Response:
        if model not in cards():
            raise ApiError(f"There is no model {model!r:.80}.", "model", 404)
        return as_json(cards()[model])

    @app.get("/health")
    async def health() -> Response:
        return as_json({"status": "ok"}) if driver.problem is None else as_json({"status": "unavailable"}, 503)

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(driver.registry), media_type=CONTENT_TYPE_LATEST)

    return Guard(app, api_key, is_local)
