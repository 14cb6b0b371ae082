"""Who may call, and how much they may send."""

import ipaddress
import json
import secrets
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

from fastapi import Request
from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect

from litgen.serve.errors import ApiError
from litgen.serve.wire import without_nulls

MOST_BODY_BYTES = 8 << 20


def is_loopback(host: str | None) -> bool:
    with suppress(ValueError):
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    return False


class Guard:
    """ASGI middleware. On loopback, a web page could otherwise reach the server through the user's browser."""

    def __init__(self, app: Any, api_key: str | None, is_local: bool) -> None:
        self._app, self._key, self._is_local = app, api_key, is_local

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        refusal = self._refusal(scope["path"], Headers(scope=scope)) if scope["type"] == "http" else None
        await (self._app if refusal is None else refusal.response())(scope, receive, send)

    def _refusal(self, path: str, headers: Headers) -> ApiError | None:
        host = headers.get("host", "")
        try:
            is_foreign = not is_loopback(urlsplit(f"//{host}").hostname)
            crosses = "origin" in headers and urlsplit(headers["origin"]).netloc != host
        except ValueError:
            is_foreign = crosses = True
        if self._is_local and is_foreign:
            return ApiError("This server answers only to localhost as its Host.", status=403)
        if (self._is_local or not self._key) and (crosses or headers.get("sec-fetch-site") == "cross-site"):
            return ApiError("Cross-origin requests are refused.", status=403)
        given = headers.get("authorization", "").encode("latin-1")
        if self._key and path != "/health" and not secrets.compare_digest(given, f"Bearer {self._key}".encode()):
            return ApiError("The API key is missing or wrong.", status=401)
        return None


async def read_body(request: Request) -> dict[str, Any]:
    too_large = ApiError(f"The body is larger than the limit of {MOST_BODY_BYTES} bytes.", status=413)
    if int(request.headers.get("content-length", 0)) > MOST_BODY_BYTES:
        raise too_large
    data = bytearray()
    try:
        async for piece in request.stream():
            data += piece
            if len(data) > MOST_BODY_BYTES:
                raise too_large
    except ClientDisconnect:
        raise ApiError("The body was cut short.") from None
    try:
        body = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise ApiError(f"The body is not JSON ({error}).") from None
    if not isinstance(body, dict):
        raise ApiError("The body must be a JSON object.")
    return without_nulls(body)
