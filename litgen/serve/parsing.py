"""Turn a validated request body into what the engine takes: prompts, sampling options and a grammar."""

import json
from dataclasses import dataclass, replace
from typing import Any

from litgen.errors import LitgenError
from litgen.generate.input_processor import Prompt, is_token_list
from litgen.generate.llm import LLM
from litgen.options import SamplingParams
from litgen.serve.errors import ApiError
from litgen.serve.protocol import THINKING_SWITCH, ChatCompletionRequest, CompletionRequest, GenerationRequest
from litgen.serve.tools import THINK_START, Tools, start_rules
from litgen.text.schema import json_rule
from litgen.text.template import continues_final_message
from litgen.validation import without_nulls

_MAX_CHOICES = 128
_MAX_STOPS = 16
_MAX_STOP_CHARACTERS = 1000
_DEFAULT_COMPLETION_TOKENS = 16  # OpenAI's

# A request's field, and the field of `SamplingParams` that it sets.
_SAMPLING_FIELDS = {
    "max_tokens": "max_new_tokens",
    "max_completion_tokens": "max_new_tokens",
    "n": "num_samples",
    "temperature": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "stop": "stop",
    "seed": "seed",
    "ignore_eos": "ignore_eos",
    "repetition_penalty": "repetition_penalty",
    "presence_penalty": "presence_penalty",
    "frequency_penalty": "frequency_penalty",
}


@dataclass(frozen=True, kw_only=True)
class ParsedRequest:
    """A request from any endpoint, ready for the engine."""

    model: str
    prompts: list[Prompt]
    params: SamplingParams
    grammar: str | None  # in llguidance's dialect of Lark
    stream: bool
    include_usage: bool
    is_chat: bool = False
    echo: bool = False
    tools: Tools | None = None
    starts_answer: bool = False  # the prompt opens an assistant's turn
    starts_thinking: bool = False  # the template has opened a `<think>`

    def __post_init__(self) -> None:
        if len(self.prompts) * self.params.num_samples > _MAX_CHOICES:
            raise ApiError(f"n times the number of prompts may be at most {_MAX_CHOICES}.", "n")


def parse_completion(request: CompletionRequest, llm: LLM, served_name: str) -> ParsedRequest:
    """Prepare a request to continue one prompt or several."""
    defaults = SamplingParams(
        adapter=_adapter_name(request, llm, served_name),
        max_new_tokens=_DEFAULT_COMPLETION_TOKENS,
        logprobs=request.logprobs,
        prompt_logprobs=request.logprobs if request.echo else None,
    )
    params = _sampling_params(request, defaults)
    prompts = _prompts(request.prompt)

    grammar = None
    schema = request.response_format.answer_schema()
    if schema is not None:
        grammar = f"start: {json_rule(schema)}"

    return ParsedRequest(
        model=params.adapter or served_name,
        prompts=prompts,
        params=params,
        grammar=grammar,
        stream=request.stream,
        include_usage=request.stream_options.include_usage,
        echo=request.echo,
    )


def parse_chat(request: ChatCompletionRequest, llm: LLM, served_name: str) -> ParsedRequest:
    """Prepare a request to answer a conversation, which goes through the chat template here."""
    defaults = SamplingParams(
        adapter=_adapter_name(request, llm, served_name),
        logprobs=request.top_logprobs if request.logprobs else None,
    )
    params = _sampling_params(request, defaults)
    tools = Tools.from_request(request, llm.tokenizer)

    messages = [_for_template(message) for message in request.messages]
    variables = dict(request.chat_template_kwargs)
    if tools:
        variables["tools"] = tools.definitions
    prompt = llm.encode_chat(messages, **variables)

    starts_thinking = llm.tokenizer.decode(prompt[-16:]).rstrip().endswith(THINK_START)
    wants_thinking = variables.get(THINKING_SWITCH, starts_thinking)
    template = llm.tokenizer.template.select(with_tools=tools is not None)
    if wants_thinking != starts_thinking and THINKING_SWITCH not in str(template):
        raise ApiError(f"This model's chat template has no {THINKING_SWITCH}.", "chat_template_kwargs")

    grammar = None
    answer_rules = _answer_rules(request, tools, llm)
    if answer_rules:
        start = start_rules(llm.grammars, starts_thinking=starts_thinking, may_think=wants_thinking)
        grammar = f"{start}\n{answer_rules}"

    return ParsedRequest(
        model=params.adapter or served_name,
        prompts=[prompt],
        params=params,
        grammar=grammar,
        stream=request.stream,
        include_usage=request.stream_options.include_usage,
        is_chat=True,
        tools=tools,
        starts_answer=not continues_final_message(messages),
        starts_thinking=starts_thinking,
    )


def _adapter_name(request: GenerationRequest, llm: LLM, served_name: str) -> str | None:
    """Return the adapter that the request names as its model, or `None` for the base model."""
    if request.model in (None, served_name):
        return None
    if request.model not in llm.adapters:
        raise ApiError(f"There is no model {request.model!r:.80}. /v1/models lists them.", "model", 404)
    return request.model


def _sampling_params(request: GenerationRequest, defaults: SamplingParams) -> SamplingParams:
    """Apply the request's sampling fields one at a time, so that an error names its field."""
    params = defaults
    for field, option in _SAMPLING_FIELDS.items():
        if field not in request.model_fields_set:
            continue
        try:
            params = replace(params, **{option: getattr(request, field)})
        except LitgenError as error:
            raise ApiError(f"{field}: {error}", field) from None
    if len(params.stop) > _MAX_STOPS or any(len(text) > _MAX_STOP_CHARACTERS for text in params.stop):
        raise ApiError(f"stop takes at most {_MAX_STOPS} strings of at most {_MAX_STOP_CHARACTERS} characters.", "stop")
    return params


def _is_prompt(value: object) -> bool:
    return isinstance(value, str) or is_token_list(value)


def _prompts(given: str | list[Any] | None) -> list[Prompt]:
    """Return the `prompt` field as a list of prompts."""
    if given is not None and _is_prompt(given):
        return [given]
    if not given or not all(_is_prompt(prompt) for prompt in given):
        raise ApiError("prompt must be text or token ids, or a list of those.", "prompt")
    return list(given)


def _for_template(message: Any) -> Any:
    """Rewrite a message as templates expect it: `system` for `developer`, and a call's arguments as an object."""
    if not isinstance(message, dict):
        return message  # the template's own checks refuse it
    message = without_nulls(message)
    if message.get("role") == "developer":
        message["role"] = "system"
    try:
        for call in message.get("tool_calls", ()):
            function = call["function"]
            function["arguments"] = json.loads(function["arguments"] or "{}")
    except (LookupError, TypeError, ValueError):
        raise ApiError("Each of tool_calls needs a function whose arguments are JSON text.", "messages") from None
    return message


def _answer_rules(request: ChatCompletionRequest, tools: Tools | None, llm: LLM) -> str | None:
    """Return the grammar rules that define `answer`, or `None` if the answer is free text."""
    schema = request.response_format.answer_schema()
    if tools and schema is not None:
        raise ApiError("response_format cannot be combined with tools, unless tool_choice is none.", "response_format")
    if schema is not None:
        return f"answer: {json_rule(schema)}"
    if tools and tools.required:
        return tools.answer_rules(llm.grammars)
    return None
