"""Render a conversation so that its text reaches the prompt.

Some templates read a message's content as a string, some as a list of typed parts, and some differ by role. Given the
wrong form, many print nothing. So the conversation is first rendered with a marker in place of each text, and the form
that keeps the most markers is used.
"""

import json
import logging
import re
import secrets
from collections.abc import Callable, Iterator, Sequence
from functools import cache

from litgen.errors import LitgenError
from litgen.text.messages import Message

Render = Callable[[Sequence[Message]], str]


def _new_marker() -> str:
    """Make a string that no conversation holds. It is digits, which survive filters such as `upper`."""
    return f"{secrets.randbelow(10**20):020}"


def _with_parts(messages: Sequence[Message], roles: set[str]) -> list[Message]:
    """Give the messages of `roles` their text as one typed part."""
    converted = []
    for message in messages:
        if message["role"] in roles and "content" in message:
            message = {**message, "content": [{"type": "text", "text": message["content"]}]}
        converted.append(message)
    return converted


def _roles_to_try(roles: list[str]) -> Iterator[set[str]]:
    yield set()
    yield set(roles)
    for role in roles:
        yield set(roles) - {role}
        yield {role}


def _choose_form(render: Render, messages: Sequence[Message]) -> tuple[set[str], set[int]]:
    """Find the roles that need typed parts, and the indices of the messages whose text is lost even so."""
    marker = _new_marker()
    with_text = {index for index, message in enumerate(messages) if message.get("content")}
    probe = list(messages)
    for index in with_text:
        probe[index] = {**messages[index], "content": f"{marker}{index}{marker}"}
    # After `"text": "`, the template has printed the list of parts and not read it.
    printed = re.compile(rf"""(text["']: ["'])?{marker}(\d+?){marker}""")

    best_roles: set[str] = set()
    best_lost = with_text
    for roles in _roles_to_try(sorted({message["role"] for message in messages})):
        try:
            prompt = render(_with_parts(probe, roles))
        except LitgenError:
            continue
        kept = {int(index) for in_list, index in printed.findall(prompt) if not (in_list and roles)}
        lost = with_text - kept
        if not lost or len(lost) < len(best_lost):
            best_roles = roles
            best_lost = lost
        if not lost:
            break
    return best_roles, best_lost


@cache
def _warn_of_dropped(role: str) -> None:
    logging.getLogger("litgen").warning(f"The chat template leaves a message with the role {role!r} out of the prompt.")


def _report_lost(messages: Sequence[Message], lost: set[int], prompt: str) -> None:
    """Refuse a prompt that lacks the question. Templates drop other messages by design, which gets a notice."""
    from_user = [index for index, message in enumerate(messages) if message["role"] == "user"]
    for index in sorted(lost):
        if messages[index]["content"].strip() in prompt:
            continue
        if from_user and index == from_user[-1]:
            raise LitgenError(
                f"The chat template leaves message {index}, the user's last, out of the prompt. "
                "Change the conversation, or give another chat_template."
            )
        _warn_of_dropped(messages[index]["role"])


def _render_prefill(render: Render, messages: Sequence[Message], roles: set[str]) -> str:
    """Render up to the end of the last message's text, without the tokens that close its turn."""
    marker = _new_marker()
    final = {**messages[-1], "content": f"{messages[-1].get('content', '')}{marker} "}
    prompt, found, rest = render(_with_parts([*messages[:-1], final], roles)).rpartition(marker)
    if not found:
        raise LitgenError("The chat template leaves out the last assistant message, so it cannot be continued.")
    template_trims = not rest.startswith(" ")
    if template_trims:
        return prompt.rstrip()
    return prompt


def _render(render: Render, messages: Sequence[Message], prefill: bool) -> tuple[str, set[int]]:
    roles, lost = _choose_form(render, messages)
    if prefill:
        return _render_prefill(render, messages, roles), lost
    return render(_with_parts(messages, roles)), lost


def _with_arguments_as_text(call: object) -> object:
    function = call.get("function") if isinstance(call, dict) else None
    if not isinstance(call, dict) or not isinstance(function, dict) or not isinstance(function.get("arguments"), dict):
        return call
    return call | {"function": function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False)}}


def _variants(messages: Sequence[Message]) -> Iterator[Sequence[Message]]:
    """Yield the conversation as it is, and then as templates need it that fail on a tool call in that form."""
    yield messages
    filled = [{"content": "", **message} for message in messages]
    if filled != messages:
        yield filled
    if any(isinstance(message.get("tool_calls"), list) for message in messages):
        for message in filled:
            if isinstance(message.get("tool_calls"), list):
                message["tool_calls"] = [_with_arguments_as_text(call) for call in message["tool_calls"]]
        yield filled


def render_conversation(render: Render, messages: Sequence[Message], *, prefill: bool, check_lost: bool) -> str:
    """Render cleaned messages in the form that the template reads.

    Args:
        render: Runs the template on a list of messages.
        messages: The conversation, as `clean_messages` returns it.
        prefill: Whether to leave the last message open, for the model to continue.
        check_lost: Whether to report text that does not reach the prompt.
    """
    errors = []
    for variant in _variants(messages):
        try:
            prompt, lost = _render(render, variant, prefill)
        except LitgenError as error:
            errors.append(error)
            continue
        if check_lost:
            _report_lost(messages, lost, prompt)
        return prompt
    raise errors[0]
