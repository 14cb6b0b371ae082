"""Refusals, in the shape of OpenAI's errors."""

from typing import Any

from fastapi.responses import Response

from litgen.errors import LitgenError
from litgen.serve.wire import as_json

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class ApiError(LitgenError):
    def __init__(self, message: str, param: str | None = None, status: int = 400) -> None:
        super().__init__(message)
        self.param, self.status = param, status

    @property
    def body(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, "invalid_request_error" if self.status < 500 else "server_error")
        code = "model_not_found" if (self.status, self.param) == (404, "model") else None
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": code}}

    def response(self) -> Response:
        return as_json(self.body, self.status)
