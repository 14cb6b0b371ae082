"""Keep an answer to a grammar, through llguidance."""

import json
from collections.abc import Collection
from functools import cached_property
from typing import Any

import numpy as np

from litgen.errors import LitgenError, SchemaError, needs_extra
from litgen.text.tokenizer import Tokenizer

# Fixed spacing, because a small model that may choose can pad for ever.
_SPACING = {"item_separator": ", ", "key_separator": ": ", "whitespace_flexible": False}


def _check_exact(digits: str) -> None:
    if abs(int(digits)) > 2**53:  # llguidance would round it
        raise LitgenError(f"The json_schema is not supported: {digits:.30} is larger than 2**53.")


def json_rule(schema: dict[str, Any]) -> str:
    """The right side of a rule, in llguidance's dialect of Lark."""
    text = json.dumps(schema | {"x-guidance": _SPACING})
    json.loads(text, parse_int=_check_exact)
    return f"%json {text}"


class Guide:
    """One answer's place in a grammar."""

    def __init__(self, matcher: Any) -> None:
        self._matcher = matcher
        self._look_ahead()

    def _look_ahead(self) -> None:
        self.allowed = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8) > 0  # by token
        if self._matcher.is_error():
            raise SchemaError(f"The schema cannot be followed: {self._matcher.get_error().splitlines()[0]}")

    def copy(self) -> "Guide":
        return Guide(self._matcher.deep_copy())

    def advance(self, token: int) -> bool:
        """Take a token, and say whether nothing can follow it."""
        self._matcher.consume_token(token)
        if self._matcher.is_stopped() and not self._matcher.is_error():
            return True
        self._look_ahead()
        return False


class Grammars:
    def __init__(self, tokenizer: Tokenizer, end_ids: Collection[int]) -> None:
        self._tokenizer, self._end_ids = tokenizer, [token for token in end_ids if token < tokenizer.vocab_size]

    @cached_property
    def _library(self) -> Any:
        with needs_extra("structured", "A JSON schema"):
            import llguidance
        return llguidance

    @cached_property
    def _vocabulary(self) -> Any:
        try:
            return self._library.LLTokenizer(self._tokenizer.to_json(), eos_token=self._end_ids or None)
        except ValueError as error:
            raise LitgenError(f"JSON schemas are not supported with this tokenizer: {error}") from None

    def token_bytes(self, token: int) -> bytes:
        """What a token stands for, even if that is part of a character."""
        return self._vocabulary.decode_bytes([token])

    def tag(self, text: str) -> str:
        """A tag such as `<tool_call>` in a rule: as a token of its own if it is one, else as text."""
        token = self._tokenizer.token_to_id(text)
        return f"<[{token}]>" if token is not None and self._vocabulary.is_special_token(token) else json.dumps(text)

    def guide(self, grammar: str) -> Guide:
        matcher = self._library.LLMatcher(self._vocabulary, grammar, log_level=0)
        if matcher.is_error():
            raise LitgenError(f"The json_schema is not supported: {matcher.get_error().splitlines()[0]}")
        return Guide(matcher)
