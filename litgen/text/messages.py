"""Conversations: checking them, and normalising them as transformers does before a template sees them."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from litgen.errors import LitgenError

Message = Mapping[str, Any]

MAX_DEPTH = 64  # room for the deepest schema inside a tool, and far from the limit on recursion
_REASONING_NAMES = ("reasoning_content", "thinking", "reasoning")  # the first that is set counts


def _fields(value: object) -> Message | None:
    """Get the fields of a mapping, a dataclass or a Pydantic model, such as a message from OpenAI's client."""
    if isinstance(value, Mapping):
        return value
    if isinstance(value, type):
        return None
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if hasattr(value, "model_dump"):
        return value.model_dump()
    return None


def plain_data(value: object, depth: int = 0) -> Any:
    """Copy a value into JSON's types, so that a template cannot reach the methods of a caller's object."""
    if depth > MAX_DEPTH:
        raise LitgenError(f"A message or template variable is nested too deeply: the limit is {MAX_DEPTH} levels.")
    if isinstance(value, str):
        return str.__str__(value)
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, int):
        return int(value)
    if isinstance(value, float):
        return float(value)
    if isinstance(value, list | tuple):
        return [plain_data(item, depth + 1) for item in value]
    fields = _fields(value)
    if fields is not None:
        return {plain_data(name, depth + 1): plain_data(item, depth + 1) for name, item in fields.items()}
    if hasattr(value, "tolist"):  # NumPy's scalars and arrays, as pandas gives them
        return plain_data(value.tolist(), depth + 1)
    raise LitgenError(f"A chat template takes only JSON data, not a {type(value).__name__}.")


def _is_text_part(part: object) -> bool:
    return isinstance(part, dict) and isinstance(part.get("text"), str)


def _clean_message(given: object, number: int) -> dict[str, Any]:
    fields = plain_data(given)
    if not isinstance(fields, dict) or not isinstance(fields.get("role"), str):
        raise LitgenError(f"Message {number} must have a role and content.")
    # Templates test whether a key is there, and would print `None` or index an empty list of calls.
    message = {name: value for name, value in fields.items() if value is not None}
    if not message.get("tool_calls"):
        message.pop("tool_calls", None)

    content = message.get("content")
    may_be_absent = message["role"] == "assistant" or "tool_calls" in message
    if isinstance(content, list) and all(map(_is_text_part, content)):
        message["content"] = "\n".join(part["text"] for part in content)
    elif not isinstance(content, str) and not (content is None and may_be_absent):
        raise LitgenError(f"The content of message {number} must be text.")

    reasonings = [message[name] for name in _REASONING_NAMES if name in message]
    if reasonings:
        message["reasoning_content"] = reasonings[0]
        message.setdefault("thinking", reasonings[0])
    return message


def clean_messages(messages: object) -> list[dict[str, Any]]:
    """Check a conversation, drop its empty fields, join text parts and give reasoning the names that templates read."""
    if not isinstance(messages, list | tuple) or not messages:
        raise LitgenError("A conversation is a list of messages, each with a role and content.")
    return [_clean_message(message, number) for number, message in enumerate(messages)]


def ends_with_prefill(messages: Sequence[Message]) -> bool:
    """Whether the last message starts the assistant's answer. A lone greeting and a tool call are whole turns."""
    final = _fields(messages[-1]) or {}
    return len(messages) > 1 and final.get("role") == "assistant" and not final.get("tool_calls")


def continues_final_message(messages: Sequence[Message]) -> bool:
    """Whether the answer carries on from text in the last message."""
    final = _fields(messages[-1]) or {}
    return ends_with_prefill(messages) and bool(final.get("content"))


def is_conversation(value: object) -> bool:
    return isinstance(value, list | tuple) and bool(value) and _fields(value[0]) is not None


def conversation(prompt: str, system: str | None) -> list[Message]:
    messages: list[Message] = [{"role": "user", "content": prompt}]
    if system is not None:
        messages.insert(0, {"role": "system", "content": system})
    return messages
