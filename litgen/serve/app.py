"""The routes.

A request goes from JSON to a model of `protocol`, through `parsing` to a `ParsedRequest`, and through
`AdmissionControl` to the `AsyncEngine`. A `ResponseBuilder` then turns its generations into the response.
"""

import time
from collections.abc import Callable

from fastapi import FastAPI, Request
from fastapi.responses import Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException

from litgen.serve.admission import AdmissionControl
from litgen.serve.async_engine import AsyncEngine
from litgen.serve.bodies import error_response, json_response, read_json
from litgen.serve.errors import ApiError
from litgen.serve.parsing import ParsedRequest, parse_chat, parse_completion
from litgen.serve.protocol import ChatCompletionRequest, CompletionRequest
from litgen.serve.response import ResponseBuilder
from litgen.validation import JsonObject


def build_app(engine: AsyncEngine, *, served_name: str, max_queue: int) -> FastAPI:
    """Build the application. It checks no key: wrap it in `AuthMiddleware`."""
    app = FastAPI(openapi_url=None)
    admission = AdmissionControl(engine, max_queue)
    start_time = int(time.time())

    async def respond(connection: Request, parse: Callable[[], ParsedRequest]) -> Response:
        request, stream = await admission.submit(parse)
        return await ResponseBuilder(request, stream, llm=engine.llm, connection=connection).build()

    def model_cards() -> dict[str, JsonObject]:
        llm = engine.llm
        shared = {"object": "model", "created": start_time, "owned_by": "litgen", "max_model_len": llm.max_seq_length}
        return {name: {"id": name, **shared} for name in (served_name, *llm.adapters)}

    @app.exception_handler(ApiError)
    async def handle_api_error(_: Request, error: ApiError) -> Response:
        return error_response(error)

    @app.exception_handler(HTTPException)
    async def handle_unknown_route(_: Request, error: HTTPException) -> Response:
        return error_response(ApiError(error.detail, status=error.status_code))

    @app.post("/v1/completions")
    async def completions(connection: Request) -> Response:
        llm = engine.llm
        body = await read_json(connection)
        return await respond(connection, lambda: parse_completion(CompletionRequest.from_json(body), llm, served_name))

    @app.post("/v1/chat/completions")
    async def chat_completions(connection: Request) -> Response:
        llm = engine.llm
        body = await read_json(connection)
        return await respond(connection, lambda: parse_chat(ChatCompletionRequest.from_json(body), llm, served_name))

    @app.get("/v1/models")
    async def list_models() -> Response:
        return json_response({"object": "list", "data": list(model_cards().values())})

    @app.get("/v1/models/{name:path}")
    async def retrieve_model(name: str) -> Response:
        cards = model_cards()
        if name not in cards:
            raise ApiError(f"There is no model {name!r:.80}.", "model", 404)
        return json_response(cards[name])

    @app.get("/health")
    async def health() -> Response:
        if engine.is_healthy():
            return json_response({"status": "ok"})
        return json_response({"status": "unavailable"}, 503)

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(engine.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    return app
