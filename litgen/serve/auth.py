"""Decide who may call the server."""

import ipaddress
import secrets
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from litgen.serve.bodies import error_response
from litgen.serve.errors import ApiError


def is_loopback(host: str | None) -> bool:
    """Tell whether a host name or address can only mean this machine."""
    if host == "localhost":
        return True
    try:
        return ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


class AuthMiddleware:
    """Checks the API key, and keeps web pages from reaching a local or keyless server through the user's browser."""

    def __init__(self, app: ASGIApp, *, api_key: str | None, is_local: bool) -> None:
        self._app = app
        self._api_key = api_key
        self._is_local = is_local

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        handler = self._app
        if scope["type"] == "http":
            try:
                self._check(scope["path"], Headers(scope=scope))
            except ApiError as error:
                handler = error_response(error)
        await handler(scope, receive, send)

    def _check(self, path: str, headers: Headers) -> None:
        host = headers.get("host", "")
        try:
            names_other_host = not is_loopback(urlsplit(f"//{host}").hostname)
            is_cross_origin = "origin" in headers and urlsplit(headers["origin"]).netloc != host
        except ValueError:  # a header that cannot be parsed is not trusted
            names_other_host = True
            is_cross_origin = True
        if headers.get("sec-fetch-site") == "cross-site":
            is_cross_origin = True

        if self._is_local and names_other_host:
            raise ApiError("This server answers only to localhost as its Host.", status=403)
        if is_cross_origin and (self._is_local or not self._api_key):
            raise ApiError("Cross-origin requests are refused.", status=403)
        if self._api_key and path != "/health":
            given = headers.get("authorization", "").encode("latin-1")
            if not secrets.compare_digest(given, f"Bearer {self._api_key}".encode()):
                raise ApiError("The API key is missing or wrong.", status=401)
