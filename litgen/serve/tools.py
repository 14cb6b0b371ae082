"""The tools that a request offers, and the grammars for `<tool_call>` JSON and `<think>` text."""

import json
import re
from dataclasses import dataclass

from litgen.errors import LitgenError
from litgen.serve.errors import ApiError
from litgen.serve.protocol import ChatCompletionRequest
from litgen.text.grammar import Grammars
from litgen.text.schema import json_rule
from litgen.text.tokenizer import Tokenizer
from litgen.validation import JsonObject, check_schema

CALL_START = "<tool_call>"
CALL_END = "</tool_call>"
THINK_START = "<think>"
THINK_END = "</think>"

_MAX_TOOLS = 128
_JSON_CALL = re.compile(r"""<tool_call>[^<]{0,80}\{\s*\\?["'](name|arguments)""")  # others put XML in the same tags
_ANY_TEXT = r"/(.|\n)*/"


def start_rules(grammars: Grammars, *, starts_thinking: bool, may_think: bool) -> str:
    """Return the grammar rules that lead from `start`, through any reasoning, to `answer`.

    Args:
        grammars: Spells tags for this tokenizer.
        starts_thinking: The prompt has opened a `<think>`, which must be closed first.
        may_think: The model may open one itself.
    """
    if starts_thinking:
        start = "start: thought answer"
    elif may_think:
        start = f"start: ({grammars.tag(THINK_START)} thought)? answer"
    else:
        return "start: answer"

    end = grammars.tag(THINK_END)
    if end.startswith('"'):  # the tag is plain text, not a token of its own
        return f'{start}\nthought: reasoning "\\n\\n"\nreasoning[suffix={end}]: {_ANY_TEXT}'
    return f'{start}\nthought: {_ANY_TEXT} {end} "\\n\\n"'


@dataclass(frozen=True, kw_only=True)
class Tools:
    """The functions that an answer may call."""

    definitions: list[JsonObject]  # the request's `tools`, for the chat template
    required: list[JsonObject]  # functions of which the answer must call one; empty if it is free not to
    parallel: bool  # the answer may hold several calls

    @classmethod
    def from_request(cls, request: ChatCompletionRequest, tokenizer: Tokenizer) -> "Tools | None":
        """Check a request's tools against the chat template. Return `None` if the answer is to call none."""
        choice = request.tool_choice
        if choice == "none" or (choice == "auto" and not request.tools):
            return None
        if not _has_json_calls(tokenizer):
            raise ApiError("tools need a chat template with the <tool_call> JSON convention.", "tools")

        functions = _checked_functions(request.tools)
        if choice == "auto":
            if any(function.get("strict") for function in functions):
                raise ApiError("strict tools need tool_choice to be required or to name one.", "tools")
            required = []
        else:
            required = _required_functions(functions, choice)
        names_one = isinstance(choice, dict)
        return cls(definitions=request.tools, required=required, parallel=request.parallel_tool_calls and not names_one)

    def answer_rules(self, grammars: Grammars) -> str:
        """Return the grammar rules that make `answer` a call of one of the required functions."""
        if self.parallel:
            rules = ['answer: call ("\\n" call)*']
        else:
            rules = ["answer: call"]
        alternatives = " | ".join(f"function_{index}" for index in range(len(self.required)))
        rules.append(f'call: {grammars.tag(CALL_START)} "\\n" ({alternatives}) "\\n" {grammars.tag(CALL_END)}')

        for index, function in enumerate(self.required):
            opening = '{"name": ' + json.dumps(function["name"]) + ', "arguments": '
            parameters = function.get("parameters") or {"additionalProperties": False}
            rules.append(f'function_{index}: {json.dumps(opening)} arguments_{index} "}}"')
            rules.append(f"arguments_{index}: {json_rule({'type': 'object'} | parameters)}")
        return "\n".join(rules)


def _has_json_calls(tokenizer: Tokenizer) -> bool:
    """Tell whether the template writes calls as JSON in `<tool_call>` tags, and decoding keeps those tags."""
    template = tokenizer.template.select(with_tools=True) or ""
    if not _JSON_CALL.search(template):
        return False
    return CALL_START in tokenizer.decode(tokenizer.encode(CALL_START))


def _checked_functions(tools: list[JsonObject]) -> list[JsonObject]:
    """Return each tool's function. Parameters that came as JSON text are decoded in place."""
    try:
        functions = [tool["function"] for tool in tools if tool["type"] == "function"]
        for function in functions:
            if function.get("parameters"):
                function["parameters"] = check_schema(function["parameters"])
        names = {function["name"].strip() for function in functions}
    except (LookupError, TypeError, AttributeError, LitgenError) as error:
        raise ApiError(f"Each of tools must be a function with a name and a schema: {error}", "tools") from None
    if len(names) < len(tools) or len(tools) > _MAX_TOOLS:
        raise ApiError(f"tools must be at most {_MAX_TOOLS} functions with different names.", "tools")
    return functions


def _required_functions(functions: list[JsonObject], choice: str | JsonObject) -> list[JsonObject]:
    """Return the functions that a `tool_choice` other than none or auto leaves to choose from."""
    required = []
    if choice == "required":
        required = functions
    elif isinstance(choice, dict) and isinstance(choice.get("function"), dict):
        required = [function for function in functions if function["name"] == choice["function"].get("name")]
    if not required:
        raise ApiError("tool_choice must be none, auto, required or one of the tools.", "tool_choice")
    return required
