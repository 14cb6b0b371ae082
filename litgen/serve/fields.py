"""From a request's fields to what the engine takes. Each is honoured, or refused by name."""

import json
from dataclasses import dataclass, field, replace
from typing import Any

from litgen.errors import LitgenError
from litgen.generate.input_processor import is_token_list
from litgen.generate.llm import LLM
from litgen.options import SamplingParams
from litgen.serve.errors import ApiError
from litgen.serve.tools import Tools, start_rules
from litgen.serve.wire import without_nulls
from litgen.text.schema import json_rule
from litgen.validation import check_schema

MOST_CHOICES, MOST_LOGPROBS, MOST_STOPS = 128, 20, 16
_SAMPLING = {
    "max_tokens": "max_new_tokens", "max_completion_tokens": "max_new_tokens", "n": "num_samples",
    **{name: name for name in ("temperature", "top_k", "top_p", "min_p", "stop", "seed", "ignore_eos")},
    **{f"{kind}_penalty": f"{kind}_penalty" for kind in ("repetition", "presence", "frequency")},
}  # fmt: skip
_WITHOUT_EFFECT = (
    "user",
    "metadata",
    "store",
    "service_tier",
    "safety_identifier",
    "prompt_cache_key",
    "include_obfuscation",
)
_ONLY_AS = {"logit_bias": {}, "suffix": "", "modalities": ["text"]}
_THINKING_SWITCH = "enable_thinking"


@dataclass
class Job:
    model: str
    is_chat: bool
    params: SamplingParams
    stream: bool
    with_usage: bool
    prompts: list[Any] = field(default_factory=list)
    echo: bool = False
    grammar: str | None = None
    tools: Tools | None = None
    starts_thinking: bool = False  # the template has opened a `<think>`


def _take(body: dict[str, Any], name: str, kind: Any, default: Any = None) -> Any:
    value = body.pop(name, default)
    if value is not default and (not isinstance(value, kind) or isinstance(value, bool) != (kind is bool)):
        raise ApiError(f"{name} cannot be {value!r:.60}.", name)
    return value


def _with(params: SamplingParams, name: str, **changes: Any) -> SamplingParams:
    try:
        return replace(params, **changes)
    except LitgenError as error:
        raise ApiError(f"{name}: {error}", name) from None


def _top_logprobs(body: dict[str, Any], name: str) -> int | None:
    if (count := _take(body, name, int)) is not None and not 0 <= count <= MOST_LOGPROBS:
        raise ApiError(f"{name} must be from 0 to {MOST_LOGPROBS}.", name)
    return count


def _common(body: dict[str, Any], llm: LLM, served_name: str, is_chat: bool) -> Job:
    model = _take(body, "model", str, served_name)
    if model != served_name and model not in llm.adapters:
        raise ApiError(f"There is no model {model!r:.80}. /v1/models lists them.", "model", 404)
    params = SamplingParams(max_new_tokens=None if is_chat else 16, adapter=None if model == served_name else model)
    if "max_tokens" in body and body.get("max_completion_tokens", body["max_tokens"]) != body["max_tokens"]:
        raise ApiError("max_tokens and max_completion_tokens differ. Give one.", "max_tokens")
    for name in filter(body.__contains__, _SAMPLING):
        params = _with(params, name, **{_SAMPLING[name]: body.pop(name)})
    if len(params.stop) > MOST_STOPS or any(len(text) > 1000 for text in params.stop):
        raise ApiError(f"stop takes at most {MOST_STOPS} strings of at most 1000 characters.", "stop")
    for name, neutral in (_ONLY_AS | {"best_of": params.num_samples}).items():
        if body.pop(name, neutral) != neutral:
            raise ApiError(f"{name} is not supported.", name)
    streaming = without_nulls(_take(body, "stream_options", dict, {}))
    with_usage = _take(streaming, "include_usage", bool, False)
    _refuse_rest(streaming, "stream_options.")
    return Job(model, is_chat, params, _take(body, "stream", bool, False), with_usage)


def _schema(body: dict[str, Any]) -> dict[str, Any] | None:
    wanted = without_nulls(_take(body, "response_format", dict, {"type": "text"}))
    kind = wanted.pop("type", None)
    described = _take(wanted, "json_schema", dict, {}) if kind == "json_schema" else {}
    _refuse_rest(wanted, "response_format.")
    if kind in ("text", "json_object"):
        return None if kind == "text" else {"type": "object"}
    try:
        return check_schema(described.get("schema"))
    except LitgenError as error:
        message = f"response_format must be text, json_object, or json_schema with a schema. {error}"
        raise ApiError(message, "response_format") from None


def _refuse_rest(fields: dict[str, Any], within: str = "") -> None:
    if unknown := [within + name[:80] for name in fields if name not in _WITHOUT_EFFECT]:
        raise ApiError(f"{unknown[0]} is not supported.", unknown[0])


def _finished(job: Job, body: dict[str, Any]) -> Job:
    _refuse_rest(body)
    if len(job.prompts) * job.params.num_samples > MOST_CHOICES:
        raise ApiError(f"n times the number of prompts may be at most {MOST_CHOICES}.", "n")
    return job


def completion_job(body: dict[str, Any], llm: LLM, served_name: str) -> Job:
    job, prompt = _common(body, llm, served_name, False), _take(body, "prompt", str | list)
    job.prompts = [prompt] if isinstance(prompt, str) or is_token_list(prompt) else prompt
    job.echo = _take(body, "echo", bool, False)
    if not job.prompts or not all(isinstance(prompt, str) or is_token_list(prompt) for prompt in job.prompts):
        raise ApiError("prompt must be text or token ids, or a list of those.", "prompt")
    top, schema = _top_logprobs(body, "logprobs"), _schema(body)
    job.params = replace(job.params, logprobs=top, prompt_logprobs=top if job.echo else None)
    job.grammar = None if schema is None else f"start: {json_rule(schema)}"
    return _finished(job, body)


def _for_template(message: Any) -> Any:
    """Templates know `system` and take a call's arguments as an object."""
    if not isinstance(message, dict):
        return message
    message = without_nulls(message)
    if message.get("role") == "developer":
        message["role"] = "system"
    try:
        for call in message.get("tool_calls", ()):
            call["function"]["arguments"] = json.loads(call["function"]["arguments"] or "{}")
    except (LookupError, TypeError, ValueError):
        raise ApiError("Each of tool_calls needs a function whose arguments are JSON text.", "messages") from None
    return message


def chat_job(body: dict[str, Any], llm: LLM, served_name: str) -> Job:
    job, schema = _common(body, llm, served_name, True), _schema(body)
    top, wanted = _top_logprobs(body, "top_logprobs"), _take(body, "logprobs", bool, False)
    if top and not wanted:
        raise ApiError("top_logprobs needs logprobs to be true.", "top_logprobs")
    job.params = replace(job.params, logprobs=top or 0 if wanted else None)
    tools, choice = _take(body, "tools", list, []), _take(body, "tool_choice", str | dict, "auto")
    job.tools = Tools.offered(tools, choice, _take(body, "parallel_tool_calls", bool, True), llm.tokenizer)
    variables = _take(body, "chat_template_kwargs", dict, {})
    if any(name != _THINKING_SWITCH or not isinstance(value, bool) for name, value in variables.items()):
        raise ApiError(f"chat_template_kwargs takes only {_THINKING_SWITCH}, true or false.", "chat_template_kwargs")
    messages = list(map(_for_template, _take(body, "messages", list, [])))
    job.prompts = [llm.encode_chat(messages, **variables, **{"tools": job.tools.listed} if job.tools else {})]
    job.starts_thinking = llm.tokenizer.decode(job.prompts[0][-16:]).rstrip().endswith("<think>")
    has_switch = _THINKING_SWITCH in str(llm.tokenizer.template.select(with_tools=bool(job.tools)))
    if not has_switch and variables.get(_THINKING_SWITCH, job.starts_thinking) != job.starts_thinking:
        raise ApiError(f"This model's chat template has no {_THINKING_SWITCH}.", "chat_template_kwargs")
    if job.tools and schema is not None:
        raise ApiError("response_format cannot be combined with tools, unless tool_choice is none.", "response_format")
    answer = f"answer: {json_rule(schema)}" if schema is not None else job.tools and job.tools.rules(llm.grammars)
    if answer:
        start = start_rules(llm.grammars, opened=job.starts_thinking, thinks=variables.get(_THINKING_SWITCH, False))
        job.grammar = f"{start}\n{answer}"
    return _finished(job, body)
