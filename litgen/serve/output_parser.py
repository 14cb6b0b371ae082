"""Sort an answer's text into reasoning, content and tool calls, alike however it is cut into pieces."""

import json
import re
import secrets
from dataclasses import dataclass, field
from enum import Enum, auto

from litgen.serve.tools import CALL_END, CALL_START, THINK_END, THINK_START, Tools
from litgen.validation import JsonObject

# The text up to the closing tag. A tag inside a JSON string does not count.
_CALL_BODY = re.compile(r'(?:[^"]|"(?:[^"\\]|\\.)*+")*?(?=</tool_call>)', re.DOTALL)


@dataclass
class DeltaMessage:
    """What a piece of text adds to the assistant's message."""

    reasoning_content: str = ""
    content: str = ""
    tool_calls: list[JsonObject] = field(default_factory=list)

    def to_json(self) -> JsonObject:
        """Return the fields that are not empty."""
        return {name: value for name, value in vars(self).items() if value}


class _State(Enum):
    START = auto()  # it may yet open with `<think>`
    REASONING = auto()
    CONTENT = auto()
    TOOL_CALL = auto()
    AFTER_TAG = auto()  # in the blank lines after a closing tag


class ToolAndReasoningParser:
    """An incremental parser for one answer. It holds back text for as long as that may be part of a tag or a call."""

    def __init__(self, tools: Tools | None, *, starts_thinking: bool) -> None:
        self.num_calls = 0
        self._tools = tools
        self._buffer = ""
        self._state = _State.REASONING if starts_thinking else _State.START

    def feed(self, text: str, *, is_last: bool) -> DeltaMessage:
        """Take the next piece of text, and return what it adds to the message."""
        self._buffer += text
        delta = DeltaMessage()
        while True:
            state = self._state
            match state:
                case _State.START:
                    self._read_start(is_last)
                case _State.REASONING:
                    delta.reasoning_content += self._read_until(THINK_END, _State.AFTER_TAG, is_last)
                case _State.CONTENT:
                    delta.content += self._read_content(is_last)
                case _State.TOOL_CALL:
                    self._read_call(delta, is_last)
                case _State.AFTER_TAG:
                    self._skip_whitespace()
            if self._state is state:  # it needs more text
                return delta

    def _read_start(self, is_last: bool) -> None:
        text = self._buffer.lstrip()
        if text.startswith(THINK_START):
            self._buffer = text.removeprefix(THINK_START)
            self._state = _State.REASONING
        elif is_last or not THINK_START.startswith(text):
            self._state = _State.CONTENT

    def _read_content(self, is_last: bool) -> str:
        if self._tools:
            return self._read_until(CALL_START, _State.TOOL_CALL, is_last)
        return self._take(len(self._buffer))

    def _read_until(self, tag: str, next_state: _State, is_last: bool) -> str:
        """Take the text before `tag`, and enter `next_state` if the tag has come."""
        before, found, after = self._buffer.partition(tag)
        if found:
            self._buffer = after
            self._state = next_state
            return before
        num_held = 0 if is_last else _partial_tag_length(self._buffer, tag)
        return self._take(len(self._buffer) - num_held)

    def _read_call(self, delta: DeltaMessage, is_last: bool) -> None:
        """Take a call once it is whole. One that is not valid becomes content."""
        closed = _CALL_BODY.match(self._buffer)
        if closed:
            body = closed[0]
            text = self._take(len(body) + len(CALL_END))
        elif is_last:
            body = text = self._take(len(self._buffer))
        else:
            return
        self._state = _State.AFTER_TAG

        function = _parse_function(body)
        if function is None:
            delta.content += CALL_START + text
        elif self.num_calls == 0 or (self._tools and self._tools.parallel):
            call_id = f"call_{secrets.token_hex(12)}"
            delta.tool_calls.append({"index": self.num_calls, "id": call_id, "type": "function", "function": function})
            self.num_calls += 1

    def _skip_whitespace(self) -> None:
        self._buffer = self._buffer.lstrip()
        if self._buffer:
            self._state = _State.CONTENT

    def _take(self, num_characters: int) -> str:
        text = self._buffer[:num_characters]
        self._buffer = self._buffer[num_characters:]
        return text


def _partial_tag_length(text: str, tag: str) -> int:
    """Return the length of the longest start of `tag` that `text` ends with."""
    for length in range(len(tag), 0, -1):
        if text.endswith(tag[:length]):
            return length
    return 0


def _parse_function(text: str) -> dict[str, str] | None:
    """Return a call's name and arguments in OpenAI's shape, or `None` if the text is not a call."""
    try:
        call = json.loads(text)
        return {"name": call["name"].strip(), "arguments": json.dumps(call.get("arguments", {}), ensure_ascii=False)}
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return None
