"""Chat templates: which one a checkpoint asks for, and rendering it in Jinja's sandbox."""

import json
import os
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

from litgen.errors import LitgenError
from litgen.source import Source, read_text

Message = Mapping[str, Any]

_ROLES = ("system", "user", "assistant", "tool")
_ONE_TURN = (
    "{% set turns = messages | rejectattr('role', 'eq', 'system') | list %}"
    "{% if turns | length != 1 %}{{ raise_exception('this prompt style takes one instruction, not a dialogue') }}"
    "{% endif %}{{ messages | selectattr('role', 'eq', 'system') | map(attribute='content') | join"
)
# The wording is Stanford Alpaca's, which such fine-tunes were trained on.
_ALPACA = _ONE_TURN + (
    " or 'Below is an instruction that describes a task. Write a response that appropriately completes the request."
    "\n\n' }}{{ '### Instruction:\n' + turns[0].content + '\n\n### Response:\n' }}"
)
_STYLES = {"litgpt.prompts.Alpaca": _ALPACA, "litgpt.prompts.Default": _ONE_TURN + " }}{{ turns[0].content }}"}


def _raise_exception(message: str) -> NoReturn:
    raise LitgenError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _compile(text: str) -> Any:
    from jinja2 import ext, sandbox

    class Generation(ext.Extension):
        """`{% generation %}` marks the assistant's text for training, and changes nothing here."""

        tags = {"generation"}  # noqa: RUF012

        def parse(self, parser: Any) -> Any:
            next(parser.stream)
            return parser.parse_statements(("name:endgeneration",), drop_needle=True)

    environment = sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[ext.loopcontrols, Generation]
    )
    environment.filters["tojson"] = _to_json
    environment.globals.update(
        raise_exception=_raise_exception, strftime_now=lambda form: datetime.now().strftime(form)
    )
    return environment.from_string(text)


class ChatTemplate:
    """A given template, else a fine-tune's prompt style, else the checkpoint's own template."""

    def __init__(self, source: Source, given: str | os.PathLike[str] | None) -> None:
        self._where, self.text, self._style = source.name, None, None
        if given is not None:
            is_text = isinstance(given, str) and ("{{" in given or "{%" in given)
            self.text = str(given) if is_text else read_text(Path(given).expanduser())
        elif "prompt_style.yaml" in source:
            self._style = str(source.settings("prompt_style.yaml").get("class_path"))
            self.text = _STYLES.get(self._style)
        elif "chat_template.jinja" in source:
            self.text = read_text(source.path("chat_template.jinja"))
        else:
            stored = source.settings("tokenizer_config.json").get("chat_template")
            if isinstance(stored, list):
                stored = {entry["name"]: entry["template"] for entry in stored}.get("default")
            self.text = stored

    def __bool__(self) -> bool:
        """Whether the checkpoint wants its prompts styled, even in a style that we do not know."""
        return bool(self.text or self._style)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_compiled"}

    @property
    def writes_special_tokens(self) -> bool:
        """Chat templates spell out the start token; prompt styles leave it to the tokenizer."""
        return self._style is None

    @cached_property
    def _compiled(self) -> Any:
        try:
            return _compile(self.text or "")
        except Exception as error:  # Jinja's own, or Python's for what Jinja makes of it
            raise LitgenError(f"The chat template cannot be compiled: {error}") from None

    def check(self) -> None:
        if self._style and not self.text:
            raise LitgenError(
                f"{self._where} was tuned with the prompt style {self._style}, which litgen does not know. "
                "Give its format as chat_template, or style the prompt yourself and use --prompt_style raw."
            )
        if not self.text:
            raise LitgenError(f"{self._where} has no chat template. Give one as chat_template, or use a raw prompt.")
        self._compiled  # noqa: B018  # for its errors

    def render(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> str:
        self.check()
        for role in {message["role"] for message in messages} - set(_ROLES):
            if not any(f"{quote}{role}{quote}" in str(self.text) for quote in "'\""):
                raise LitgenError(f"The role {role!r} is unknown to the chat template. Use one of {', '.join(_ROLES)}.")
        try:
            return self._compiled.render(
                {"tools": None, "documents": None, **variables}, messages=messages, add_generation_prompt=True
            )
        except Exception as error:  # a template is a program, and can fail as any other
            raise LitgenError(f"The chat template failed: {error}") from None


def clean_messages(messages: Any) -> list[dict[str, Any]]:
    """Check a conversation, and join content that is given as a list of text parts."""
    if not isinstance(messages, list | tuple) or not messages:
        raise LitgenError("A conversation is a list of messages, each with a role and content.")
    cleaned = []
    for number, message in enumerate(messages):
        if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
            raise LitgenError(f"Message {number} must have a role and content.")
        content = message.get("content")
        if isinstance(content, list) and all(
            isinstance(p, Mapping) and isinstance(p.get("text"), str) for p in content
        ):
            content = "".join(part["text"] for part in content)
        if not isinstance(content, str) and not (content is None and message.get("tool_calls")):
            raise LitgenError(f"The content of message {number} must be text.")
        cleaned.append({**message, "content": content})
    return cleaned


def is_conversation(value: Any) -> bool:
    return isinstance(value, list | tuple) and bool(value) and isinstance(value[0], Mapping)


def conversation(prompt: str, system: str | None) -> list[Message]:
    return [*([] if system is None else [{"role": "system", "content": system}]), {"role": "user", "content": prompt}]


def continues_final_message(messages: Sequence[Message]) -> bool:
    """Whether the answer carries on the last message, which is so if that is the assistant's text and calls no tool."""
    final = messages[-1]
    return final.get("role") == "assistant" and bool(final.get("content")) and not final.get("tool_calls")
