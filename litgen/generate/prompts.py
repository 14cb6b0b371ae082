"""From what a caller passes to requests that the engine can trust."""

import json
import numbers
import secrets
from collections.abc import Sequence
from typing import Any

from litgen.engine.adapters import Adapters
from litgen.engine.request import Request
from litgen.errors import LitgenError
from litgen.options import SamplingParams
from litgen.source import Source
from litgen.text.defaults import end_ids, sampling_defaults
from litgen.text.grammar import Grammars, json_rule
from litgen.text.stream import TextStream
from litgen.text.template import Message, is_conversation
from litgen.text.tokenizer import Tokenizer, check_size

Prompt = str | Sequence[int]
Conversation = Sequence[Message]

_CHARACTERS_PER_TOKEN = 64  # far more than text needs; past it, a prompt is refused without being tokenised


def plain(value: Any) -> Any:
    """Tensors and arrays as lists."""
    return value.tolist() if hasattr(value, "tolist") else value


def is_token_list(value: Any) -> bool:
    return isinstance(value, Sequence) and bool(value) and isinstance(value[0], numbers.Number)


class RequestMaker:
    def __init__(self, tokenizer: Tokenizer, source: Source, embedding_rows: int, max_seq_length: int) -> None:
        self._tokenizer, self._embedding_rows, self._max_seq_length = tokenizer, embedding_rows, max_seq_length
        self._defaults, self._end_ids = sampling_defaults(source), end_ids(source, tokenizer.eos_id)
        self.grammars = Grammars(tokenizer, self._end_ids)
        self.most_characters = _CHARACTERS_PER_TOKEN * max(max_seq_length, 1024)

    def make(
        self,
        prompt: Prompt | Conversation,
        params: SamplingParams | None,
        adapters: Adapters,
        grammar: str | None = None,
        *,
        starts_answer: bool = False,
    ) -> list[Request]:
        """A request for each sample."""
        if not isinstance(params, SamplingParams | None):
            raise LitgenError(f"Sampling options must be a SamplingParams, not {type(params).__name__}.")
        params = (params or SamplingParams()).over(self._defaults)
        tokens, context = self._token_ids(plain(prompt)), self._max_seq_length
        if len(tokens) > context or (len(tokens) == context and params.max_new_tokens != 0):
            raise LitgenError(
                f"The prompt has {len(tokens)} tokens, which leaves no room for an answer in the context of {context}."
            )
        length = context if params.max_new_tokens is None else min(context, len(tokens) + params.max_new_tokens)
        seed = secrets.token_hex(16) if params.seed is None else params.seed
        ends = frozenset() if params.ignore_eos else self._end_ids
        decode, slot = self._tokenizer.decode, adapters.slot_of(params.adapter)
        if params.json_schema is not None:
            grammar = f"start: {json_rule(json.loads(str(params.json_schema)))}"
        for name in ("ignore_eos", "stop") if grammar is not None else ():
            if getattr(params, name):
                raise LitgenError(f"{name} cannot be combined with a schema, which says when the answer ends.")
        guide, requests = None if grammar is None else self.grammars.guide(grammar), []
        for sample in range(params.num_samples):
            text, own = TextStream(decode, tokens, params.stop), guide and guide.copy()
            requests.append(Request(list(tokens), length, params, f"{seed}/{sample}", ends, text, slot, own))
        return requests

    def _token_ids(self, prompt: Any) -> list[int]:
        if isinstance(prompt, str):
            check_size(prompt, self.most_characters)
            tokens = self._tokenizer.encode(prompt)
        elif is_conversation(prompt):
            tokens = self._tokenizer.encode_chat(prompt, max_characters=self.most_characters)
        elif isinstance(prompt, list | tuple | range) and all(
            type(token) is int or (isinstance(token, numbers.Integral) and not isinstance(token, bool))
            for token in prompt
        ):
            tokens = list(map(int, prompt))
        else:
            raise LitgenError(f"A prompt is a string or a list of token ids, not {prompt!r:.60}.")
        if not tokens:
            raise LitgenError("The prompt is empty. The model needs at least one token to continue from.")
        for token in (min(tokens), max(tokens)):
            if not 0 <= token < self._embedding_rows:
                raise LitgenError(f"Token id {token} is outside the model's vocabulary of {self._embedding_rows}.")
        return tokens
