"""Errors in OpenAI's shape."""

from litgen.errors import LitgenError
from litgen.validation import JsonObject

_TYPE_BY_STATUS = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class ApiError(LitgenError):
    """An error to send to the client. `param` names the request's field that is at fault."""

    def __init__(self, message: str, param: str | None = None, status: int = 400) -> None:
        super().__init__(message)
        self.param = param
        self.status = status

    def to_json(self) -> JsonObject:
        if self.status >= 500:
            error_type = "server_error"
        else:
            error_type = _TYPE_BY_STATUS.get(self.status, "invalid_request_error")
        code = None
        if self.status == 404 and self.param == "model":
            code = "model_not_found"
        return {"error": {"message": str(self), "type": error_type, "param": self.param, "code": code}}
