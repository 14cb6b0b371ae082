"""Read JSON from an HTTP request, and write it to a response."""

import json

from fastapi import Request
from fastapi.responses import Response
from starlette.requests import ClientDisconnect

from litgen.serve.errors import ApiError
from litgen.validation import JsonObject

_MAX_BODY_BYTES = 8 << 20


async def read_json(request: Request) -> JsonObject:
    """Read a body that is a JSON object, and never hold more of it than the limit."""
    _check_size(int(request.headers.get("content-length", 0)))
    data = bytearray()
    try:
        async for piece in request.stream():
            data += piece
            _check_size(len(data))
    except ClientDisconnect:
        raise ApiError("The body was cut short.") from None
    try:
        body = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise ApiError(f"The body is not JSON ({error}).") from None
    if not isinstance(body, dict):
        raise ApiError("The body must be a JSON object.")
    return body


def json_response(body: JsonObject, status: int = 200) -> Response:
    """Respond with JSON that is all ASCII. FastAPI's own class would fail on a lone surrogate."""
    return Response(json.dumps(body), status, media_type="application/json")


def error_response(error: ApiError) -> Response:
    return json_response(error.to_json(), error.status)


def _check_size(num_bytes: int) -> None:
    if num_bytes > _MAX_BODY_BYTES:
        raise ApiError(f"The body is larger than the limit of {_MAX_BODY_BYTES} bytes.", status=413)
