"""The bodies of OpenAI's requests, as pydantic models. Each field is honoured, or refused by name.

These checks need no model. The ranges of sampling options are left to `SamplingParams`.
"""

from typing import Annotated, Any, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from litgen.errors import LitgenError
from litgen.serve.errors import ApiError
from litgen.validation import JsonObject, check_schema, whole_float_to_int, without_nulls

THINKING_SWITCH = "enable_thinking"
_MAX_LOGPROBS = 20

# Bookkeeping that clients send, and that cannot change an answer.
_IGNORED_FIELDS = (
    "user",
    "metadata",
    "store",
    "service_tier",
    "safety_identifier",
    "prompt_cache_key",
    "include_obfuscation",
)
# Unsupported fields, each with the value that asks for nothing.
_NEUTRAL_VALUES = {"logit_bias": {}, "suffix": "", "modalities": ["text"]}

_WholeNumber = Annotated[int, BeforeValidator(whole_float_to_int)]


class _Body(BaseModel):
    """A JSON object in a request. Nothing is coerced, null means unset, and an unknown field is an error."""

    model_config = ConfigDict(strict=True, extra="forbid", frozen=True)

    @classmethod
    def from_json(cls, body: JsonObject) -> Self:
        """Validate a decoded body, and raise an `ApiError` that names the first bad field."""
        try:
            return cls.model_validate(body)
        except ValidationError as error:
            raise _to_api_error(error, body) from None

    @model_validator(mode="before")
    @classmethod
    def _drop_unset_and_ignored(cls, body: object) -> object:
        if not isinstance(body, dict):
            return body
        return {name: value for name, value in without_nulls(body).items() if name not in _IGNORED_FIELDS}


class StreamOptions(_Body):
    include_usage: bool = False


class ResponseFormat(_Body):
    type: str | None = None
    json_schema: JsonObject | None = None  # holds the schema itself under "schema"

    @model_validator(mode="after")
    def _check_schema_is_used(self) -> Self:
        if self.json_schema is not None and self.type != "json_schema":
            raise _unsupported("response_format.json_schema")
        return self

    def answer_schema(self) -> JsonObject | None:
        """Return the JSON schema that the answer must follow, or `None` for free text."""
        if self.type == "text":
            return None
        if self.type == "json_object":
            return {"type": "object"}
        try:
            return check_schema((self.json_schema or {}).get("schema"))
        except LitgenError as error:
            message = f"response_format must be text, json_object, or json_schema with a schema. {error}"
            raise ApiError(message, "response_format") from None


class GenerationRequest(_Body):
    """The fields that completions and chat completions share."""

    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    response_format: ResponseFormat = ResponseFormat(type="text")

    max_tokens: _WholeNumber | None = None
    max_completion_tokens: _WholeNumber | None = None
    n: _WholeNumber = 1
    temperature: float | None = None
    top_k: _WholeNumber | None = None
    top_p: float | None = None
    min_p: float | None = None
    stop: str | list[str] | None = None
    seed: _WholeNumber | None = None
    ignore_eos: bool = False
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None

    best_of: _WholeNumber | None = None
    logit_bias: JsonObject | None = None
    suffix: str | None = None
    modalities: list[str] | None = None

    @model_validator(mode="after")
    def _check_token_limits_agree(self) -> Self:
        if len({self.max_tokens, self.max_completion_tokens} - {None}) > 1:
            raise ApiError("max_tokens and max_completion_tokens differ. Give one.", "max_tokens")
        return self

    @model_validator(mode="after")
    def _check_unsupported_fields(self) -> Self:
        for name, neutral in (_NEUTRAL_VALUES | {"best_of": self.n}).items():
            if getattr(self, name) not in (None, neutral):
                raise _unsupported(name)
        return self


class CompletionRequest(GenerationRequest):
    """The body of `/v1/completions`."""

    prompt: str | list[Any] | None = None  # text or token ids, or a list of those
    echo: bool = False
    logprobs: int | None = None

    @field_validator("logprobs")
    @classmethod
    def _check_logprobs(cls, count: int, info: ValidationInfo) -> int:
        return _checked_num_logprobs(count, info)


class ChatCompletionRequest(GenerationRequest):
    """The body of `/v1/chat/completions`.

    Messages and tools stay plain JSON, since a chat template may read any key of theirs, and in their order.
    """

    messages: list[Any] = []
    tools: list[Any] = []
    tool_choice: str | JsonObject = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: JsonObject = {}
    logprobs: bool = False
    top_logprobs: int = 0

    @field_validator("top_logprobs")
    @classmethod
    def _check_top_logprobs(cls, count: int, info: ValidationInfo) -> int:
        return _checked_num_logprobs(count, info)

    @field_validator("chat_template_kwargs")
    @classmethod
    def _check_template_variables(cls, variables: JsonObject) -> JsonObject:
        if any(name != THINKING_SWITCH or not isinstance(value, bool) for name, value in variables.items()):
            raise ApiError(f"chat_template_kwargs takes only {THINKING_SWITCH}, true or false.", "chat_template_kwargs")
        return variables

    @model_validator(mode="after")
    def _check_logprobs_are_on(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise ApiError("top_logprobs needs logprobs to be true.", "top_logprobs")
        return self


def _checked_num_logprobs(count: int, info: ValidationInfo) -> int:
    if not 0 <= count <= _MAX_LOGPROBS:
        raise ApiError(f"{info.field_name} must be from 0 to {_MAX_LOGPROBS}.", info.field_name)
    return count


def _unsupported(param: str) -> ApiError:
    return ApiError(f"{param} is not supported.", param)


def _to_api_error(error: ValidationError, body: JsonObject) -> ApiError:
    """Restate pydantic's first complaint as an error in OpenAI's shape."""
    first = error.errors()[0]
    cause = first.get("ctx", {}).get("error")
    if isinstance(cause, ApiError):  # from one of the validators above
        return cause

    # The location goes on past the field, into list indices and the members of a union.
    path = []
    value: object = body
    for key in first["loc"]:
        if not isinstance(value, dict) or key not in value:
            break
        path.append(str(key)[:80])
        value = value[key]
    param = ".".join(path)

    if first["type"] == "extra_forbidden":
        return _unsupported(param)
    return ApiError(f"{param or 'The body'} cannot be {value!r:.60}.", param or None)
