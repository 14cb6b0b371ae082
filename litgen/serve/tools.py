"""`<tool_call>` JSON and `<think>` text: their grammars, and telling them from content."""

import json
import re
import secrets
from dataclasses import dataclass
from typing import Any

from litgen.errors import LitgenError
from litgen.serve.errors import ApiError
from litgen.text.grammar import Grammars
from litgen.text.schema import json_rule
from litgen.text.tokenizer import Tokenizer
from litgen.validation import check_schema

MOST_TOOLS = 128
_CALL, _END_CALL, _THINK, _END_THINK = "<tool_call>", "</tool_call>", "<think>", "</think>"
_SHOWS_JSON = re.compile(r"""<tool_call>[^<]{0,80}\{\s*\\?["'](name|arguments)""")  # others put XML in the same tags
_WHOLE_CALL = re.compile(r'(?:[^"]|"(?:[^"\\]|\\.)*+")*?(?=</tool_call>)', re.DOTALL)  # a tag in a string is text


def start_rules(grammars: Grammars, *, opened: bool, thinks: bool) -> str:
    """Rules that lead to `answer`: after a thought if the template has `opened` one, or the request `thinks`."""
    if not (opened or thinks):
        return "start: answer"
    end, anything = grammars.tag(_END_THINK), r"/(.|\n)*/"
    start = "start: thought answer" if opened else f"start: ({grammars.tag(_THINK)} thought)? answer"
    if end.startswith('"'):
        return f'{start}\nthought: musing "\\n\\n"\nmusing[suffix={end}]: {anything}'
    return f'{start}\nthought: {anything} {end} "\\n\\n"'


@dataclass(frozen=True)
class Tools:
    listed: list[dict[str, Any]]
    forced: list[dict[str, Any]]  # functions, of which the answer must call one
    several: bool

    @classmethod
    def offered(cls, tools: list[Any], choice: Any, parallel: bool, tokenizer: Tokenizer) -> "Tools | None":
        if choice == "none" or (choice == "auto" and not tools):
            return None
        is_json = _SHOWS_JSON.search(tokenizer.template.select(with_tools=True) or "")
        if not is_json or _CALL not in tokenizer.decode(tokenizer.encode(_CALL)):
            raise ApiError("tools need a chat template with the <tool_call> JSON convention.", "tools")
        try:
            functions = [tool["function"] for tool in tools if tool["type"] == "function"]
            for function in (function for function in functions if function.get("parameters")):
                function["parameters"] = check_schema(function["parameters"])
            names = {function["name"].strip() for function in functions}
        except (LookupError, TypeError, AttributeError, LitgenError) as error:
            raise ApiError(f"Each of tools must be a function with a name and a schema: {error}", "tools") from None
        if len(names) < len(tools) or len(tools) > MOST_TOOLS:
            raise ApiError(f"tools must be at most {MOST_TOOLS} functions with different names.", "tools")
        named = choice.get("function") if isinstance(choice, dict) else None
        forced = [
            f for f in functions if choice == "required" or (isinstance(named, dict) and f["name"] == named.get("name"))
        ]
        if not forced and choice != "auto":
            raise ApiError("tool_choice must be none, auto, required or one of the tools.", "tool_choice")
        if not forced and any(function.get("strict") for function in functions):
            raise ApiError("strict tools need tool_choice to be required or to name one.", "tools")
        return cls(tools, forced, parallel and named is None)

    def rules(self, grammars: Grammars) -> str | None:
        if not self.forced:
            return None
        rules = ["answer: call" + ' ("\\n" call)*' * self.several]
        kinds = " | ".join(f"function_{index}" for index in range(len(self.forced)))
        rules.append(f'call: {grammars.tag(_CALL)} "\\n" ({kinds}) "\\n" {grammars.tag(_END_CALL)}')
        for index, function in enumerate(self.forced):
            opening = json.dumps('{"name": ' + json.dumps(function["name"]) + ', "arguments": ')
            schema = {"type": "object"} | (function.get("parameters") or {"additionalProperties": False})
            rules += [f'function_{index}: {opening} arguments_{index} "}}"', f"arguments_{index}: {json_rule(schema)}"]
        return "\n".join(rules)


class Splitter:
    """Sorts an answer's text into reasoning, content and calls, alike however it is cut into pieces."""

    def __init__(self, tools: Tools | None, starts_thinking: bool) -> None:
        self._tools, self._held, self.calls = tools, "", 0
        self._state = "reasoning_content" if starts_thinking else "opening"

    def feed(self, text: str, *, last: bool) -> dict[str, Any]:
        """The fields that this text adds to the message."""
        self._held += text
        added: dict[str, Any] = {}
        while self._advance(added, last):
            pass
        return {name: value for name, value in added.items() if value}

    def _advance(self, added: dict[str, Any], last: bool) -> bool:
        held, state = self._held, self._state
        if state == "opening":
            if held.lstrip().startswith(_THINK):
                self._held, self._state = held.lstrip().removeprefix(_THINK), "reasoning_content"
            elif last or not _THINK.startswith(held.lstrip()):
                self._state = "content"
            return self._state != state
        if state == "gap":  # the blank lines after a closing tag
            self._held = held.lstrip()
            self._state = "content" if self._held else state
            return self._state != state
        if state == "call":  # held back until it is whole
            whole = _WHOLE_CALL.match(held)
            if whole or last:
                end = whole.end() + len(_END_CALL) if whole else len(held)
                if not self._add_call(whole[0] if whole else held, added):
                    added["content"] = added.get("content", "") + _CALL + held[:end]
                self._held, self._state = held[end:], "gap"
            return self._state != state
        tag = _END_THINK if state == "reasoning_content" else _CALL if self._tools else None
        before, found, self._held = held.partition(tag) if tag else (held, "", "")
        if tag and not found and not last:  # hold back what may be the start of the tag
            kept = next((n for n in range(len(tag), 0, -1) if held.endswith(tag[:n])), 0)
            before, self._held = held[: len(held) - kept], held[len(held) - kept :]
        added[state] = added.get(state, "") + before
        if found:
            self._state = "call" if state == "content" else "gap"
        return bool(found)

    def _add_call(self, text: str, added: dict[str, Any]) -> bool:
        try:
            call = json.loads(text)
            function = {
                "name": call["name"].strip(),
                "arguments": json.dumps(call.get("arguments", {}), ensure_ascii=False),
            }
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            return False
        if not self.calls or (self._tools and self._tools.several):
            entry = {
                "index": self.calls,
                "id": f"call_{secrets.token_hex(12)}",
                "type": "function",
                "function": function,
            }
            added.setdefault("tool_calls", []).append(entry)
            self.calls += 1
        return True
