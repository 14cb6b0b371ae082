"""Keep an answer to a grammar, through llguidance."""

import copy
import json
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Collection, Sequence
from functools import cached_property
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

import numpy as np

from litgen.errors import LitgenError, SchemaError, needs_extra
from litgen.fork import call_after_fork
from litgen.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

_NUM_CACHED = 16  # compiled grammars
# Seconds of CPU. Grammars that need more than the first wait for each other, and not in front of the quick ones.
_QUICK_SECONDS = 0.1
_MAX_SECONDS = 10.0
_NUM_QUICK_AT_ONCE = 4


def _compiles_within(grammar: str, cpu_seconds: float) -> bool:
    """Try a grammar in a process of its own. One that would crash this process is an error."""
    command = [sys.executable, "-P", str(Path(__file__).with_name("grammar_trial.py")), str(cpu_seconds)]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))}
    try:
        trial = subprocess.run(command, input=grammar.encode(), capture_output=True, env=environment)
    except OSError as error:
        raise LitgenError(f"Cannot start a process to check the json_schema: {error}") from None
    if trial.returncode == -signal.SIGPROF:
        return False
    if trial.returncode < 0:
        raise LitgenError("The json_schema is not supported: it is too deep or too large to compile.")
    if trial.returncode:
        raise LitgenError(f"Cannot check the json_schema: {trial.stderr.decode(errors='replace')[-200:]}")
    return True


class GrammarMatcher:
    """Track one answer's place in a grammar. `allowed` is the mask of the tokens that may come next."""

    def __init__(self, matcher: "LLMatcher", end_ids: Sequence[int]) -> None:
        self._matcher = matcher
        self._end_ids = list(end_ids)
        self._compute_allowed()

    def _compute_allowed(self) -> None:
        self.allowed = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8) > 0  # by token
        if self._matcher.is_error():
            raise SchemaError(f"The schema cannot be followed: {self._matcher.get_error().splitlines()[0]}")
        if not self._matcher.is_accepting():  # an end token that is also ordinary text would cut the answer short
            self.allowed[self._end_ids] = False
            if not self.allowed.any():
                raise SchemaError("The schema cannot be followed: no token that the model has can come next.")

    def copy(self) -> "GrammarMatcher":
        matcher = copy.copy(self)  # `allowed` can be shared, since each step replaces it
        matcher._matcher = self._matcher.deep_copy()
        return matcher

    def advance(self, token: int) -> bool:
        """Take a token, and say whether nothing can follow it."""
        self._matcher.consume_token(token)
        if self._matcher.is_stopped() and not self._matcher.is_error():
            return True
        self._compute_allowed()
        return False


class Grammars:
    """Compile grammars for one tokenizer, and cache the last few. It is safe to use from several threads."""

    def __init__(self, tokenizer: Tokenizer, end_ids: Collection[int]) -> None:
        self._tokenizer = tokenizer
        self._end_ids = [token for token in end_ids if token < tokenizer.vocab_size]
        self._compiled: dict[str, GrammarMatcher] = {}  # each at its start; the last used comes last
        self._create_locks()
        # A forked child would inherit them held, by threads that it does not have.
        call_after_fork(self, type(self)._create_locks)

    def _create_locks(self) -> None:
        self._cache_lock = threading.Lock()
        self._quick_slots = threading.Semaphore(_NUM_QUICK_AT_ONCE)
        self._slow_slot = threading.Lock()

    @cached_property
    def _library(self) -> ModuleType:
        with needs_extra("structured", "A JSON schema"):
            import llguidance
        return llguidance

    @cached_property
    def _vocabulary(self) -> "LLTokenizer":
        try:
            return self._library.LLTokenizer(self._tokenizer.to_json(), eos_token=self._end_ids or None)
        except ValueError as error:
            raise LitgenError(f"JSON schemas are not supported with this tokenizer: {error}") from None

    def token_bytes(self, token: int) -> bytes:
        """Return a token's bytes, even if they are part of a character."""
        return self._vocabulary.decode_bytes([token])

    def tag(self, text: str) -> str:
        """Spell a tag such as `<tool_call>` for a rule: as a token of its own if it is one, else as text."""
        token = self._tokenizer.token_to_id(text)
        if token is not None and self._vocabulary.is_special_token(token):
            return f"<[{token}]>"
        return json.dumps(text)

    def new_matcher(self, grammar: str) -> GrammarMatcher:
        """Start an answer. A new grammar is compiled on the caller's thread, without holding the GIL."""
        matcher = self._compiled.get(grammar) or self._try_and_compile(grammar)
        self._remember(grammar, matcher)
        return matcher.copy()

    def _remember(self, grammar: str, matcher: GrammarMatcher) -> None:
        with self._cache_lock:
            self._compiled.pop(grammar, None)
            self._compiled[grammar] = matcher
            if len(self._compiled) > _NUM_CACHED:
                del self._compiled[next(iter(self._compiled))]

    def _try_and_compile(self, grammar: str) -> GrammarMatcher:
        self._library  # noqa: B018  # for its error, which says what to install
        for slot, cpu_seconds in ((self._quick_slots, _QUICK_SECONDS), (self._slow_slot, _MAX_SECONDS)):
            with slot:
                matcher = self._compiled.get(grammar)
                if matcher:  # another request compiled it during the wait
                    return matcher
                if _compiles_within(grammar, cpu_seconds):
                    matcher = self._compile(grammar)
                    self._remember(grammar, matcher)
                    return matcher
        raise LitgenError(f"The json_schema is not supported: it takes more than {_MAX_SECONDS:g} seconds to compile.")

    def _compile(self, grammar: str) -> GrammarMatcher:
        matcher = self._library.LLMatcher(self._vocabulary, grammar, log_level=0)
        if matcher.is_error():
            raise LitgenError(f"The json_schema is not supported: {matcher.get_error().splitlines()[0]:.500}")
        return GrammarMatcher(matcher, self._end_ids)
