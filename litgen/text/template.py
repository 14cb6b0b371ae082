"""Chat templates: which one a checkpoint asks for, and the variables that it is rendered with."""

import os
from collections.abc import Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

from litgen.errors import LitgenError
from litgen.source import Source, read_text
from litgen.source.file_names import TEMPLATE_FOLDER
from litgen.text.messages import (
    Message,
    clean_messages,
    continues_final_message,
    conversation,
    ends_with_prefill,
    is_conversation,
)
from litgen.text.rendering import render_conversation

if TYPE_CHECKING:
    from jinja2 import Template

__all__ = ["ChatTemplate", "Message", "clean_messages", "continues_final_message", "conversation", "is_conversation"]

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


@lru_cache(maxsize=16)
def _compiled(text: str) -> "Template":
    from litgen.text.sandbox import compile_template  # a raw prompt does without importing Jinja

    return compile_template(text)


def _templates_in_settings(source: Source, file: str) -> dict[str, str]:
    stored = source.settings(file).get("chat_template")
    if not stored:
        return {}
    if isinstance(stored, str):
        return {"default": stored}
    if isinstance(stored, list) and all(isinstance(entry, dict) for entry in stored):
        stored = {entry.get("name"): entry.get("template") for entry in stored}
    if not isinstance(stored, dict) or not all(isinstance(text, str) for text in (*stored, *stored.values())):
        raise LitgenError(f"chat_template in {file} of {source.name} must be text, or a list of names and templates.")
    return stored


def _stored_templates(source: Source) -> dict[str, str]:
    """Read a checkpoint's templates by name. Any template file supersedes all those in the JSON files."""
    templates = {}
    if "chat_template.jinja" in source:
        templates["default"] = read_text(source.path("chat_template.jinja"))
    for file in source.text_files():
        if file.startswith(f"{TEMPLATE_FOLDER}/"):
            templates[Path(file).stem] = read_text(source.path(file))
    return (
        templates
        or _templates_in_settings(source, "tokenizer_config.json")
        or _templates_in_settings(source, "chat_template.json")  # where a multimodal model's processor kept it
    )


def _given_template(source: Source, given: str | os.PathLike[str]) -> str:
    """Read the `chat_template` option: Jinja, a file, or the name of one of the checkpoint's templates."""
    if isinstance(given, str) and ("{{" in given or "{%" in given):
        return given
    path = Path(given).expanduser()
    if isinstance(given, str) and not os.path.isfile(path):
        stored = _stored_templates(source)
        if given in stored:
            return stored[given]
    return read_text(path)


class ChatTemplate:
    """A given template, else a fine-tune's prompt style, else the checkpoint's own templates."""

    def __init__(self, source: Source, given: str | os.PathLike[str] | None) -> None:
        self._where = source.name
        self._style: str | None = None
        self.named: dict[str, str] = {}
        if given is not None:
            self.named["default"] = _given_template(source, given)
        elif "prompt_style.yaml" in source:
            self._style = str(source.settings("prompt_style.yaml").get("class_path"))
            if self._style in _STYLES:
                self.named["default"] = _STYLES[self._style]
        else:
            self.named = _stored_templates(source)

    def __bool__(self) -> bool:
        """Whether the checkpoint wants its prompts styled, even in a style that we do not know."""
        return bool(any(self.named.values()) or self._style)

    @property
    def text(self) -> str | None:
        """The default template."""
        return self.named.get("default")

    def select(self, *, with_tools: bool) -> str | None:
        """Get the template for a request. The one named `tool_use` is for those that offer tools."""
        if with_tools and "tool_use" in self.named:
            return self.named["tool_use"]
        return self.text

    @property
    def writes_special_tokens(self) -> bool:
        """Chat templates spell out the start token; prompt styles leave it to the tokenizer."""
        return self._style is None

    def _required(self, *, with_tools: bool) -> str:
        text = self.select(with_tools=with_tools)
        if text:
            return text
        if self._style:
            raise LitgenError(
                f"{self._where} was tuned with the prompt style {self._style}, which litgen does not know. "
                "Give its format as chat_template, or style the prompt yourself and use --prompt_style raw."
            )
        if self:
            names = ", ".join(sorted(self.named))
            raise LitgenError(f"{self._where} has no default chat template. Set chat_template to one of {names}.")
        raise LitgenError(f"{self._where} has no chat template. Give one as chat_template, or use a raw prompt.")

    def check(self) -> None:
        """Raise an error unless there is a default template that compiles."""
        _compiled(self._required(with_tools=False))

    def render(self, messages: Sequence[Message], variables: Mapping[str, object]) -> str:
        """Render cleaned messages, up to where the model goes on."""
        text = self._required(with_tools=variables.get("tools") is not None)
        template = _compiled(text)
        for role in {message["role"] for message in messages} - set(_ROLES):
            if not any(f"{quote}{role}{quote}" in text for quote in "'\""):
                raise LitgenError(f"The role {role!r} is unknown to the chat template. Use one of {', '.join(_ROLES)}.")

        context = {"tools": None, "documents": None, **variables}
        prefill_by_default = ends_with_prefill(messages) and "add_generation_prompt" not in context
        prefill = bool(context.pop("continue_final_message", prefill_by_default))
        if context.setdefault("add_generation_prompt", not prefill) and prefill:
            raise LitgenError("continue_final_message and add_generation_prompt cannot both be true.")

        def run(messages: Sequence[Message]) -> str:
            try:
                return template.render(context, messages=messages)
            except Exception as error:  # a template is a program, and can fail as any other
                raise LitgenError(f"The chat template failed: {error}") from None

        return render_conversation(run, messages, prefill=prefill, check_lost="content" in text)
