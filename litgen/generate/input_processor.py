"""From what a caller passes to requests that the engine can trust."""

import json
import numbers
import reprlib
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from litgen.engine.logits_processor import LogitsProcessor
from litgen.engine.lora_registry import LoRARegistry
from litgen.engine.request import Request
from litgen.errors import LitgenError
from litgen.options import SamplingParams
from litgen.source import Source
from litgen.text.defaults import TokenBans, end_ids, generation_defaults
from litgen.text.detokenizer import IncrementalDetokenizer
from litgen.text.grammar import Grammars
from litgen.text.schema import json_rule
from litgen.text.template import Message, continues_final_message, is_conversation
from litgen.text.tokenizer import Tokenizer, check_size

Prompt = str | Sequence[int]
Conversation = Sequence[Message]

_CHARACTERS_PER_TOKEN = 64  # far more than text needs; past it, a prompt is refused without being tokenised


def to_list(value: Any) -> Any:
    """Turn a tensor or an array into a list, and leave anything else."""
    return value.tolist() if hasattr(value, "tolist") else value


def is_token_list(value: Any) -> bool:
    return isinstance(value, Sequence) and bool(value) and isinstance(value[0], numbers.Number)


class InputProcessor:
    def __init__(self, tokenizer: Tokenizer, source: Source, embedding_rows: int, max_seq_length: int) -> None:
        self._tokenizer = tokenizer
        self._embedding_rows = embedding_rows
        self._max_seq_length = max_seq_length
        self._end_ids = end_ids(source, tokenizer.eos_id)
        self._defaults, self._bans = generation_defaults(source, self._end_ids, max_seq_length)
        self.grammars = Grammars(tokenizer, self._end_ids)
        self._max_characters = _CHARACTERS_PER_TOKEN * max(max_seq_length, 1024)

    def make_requests(
        self,
        prompt: Prompt | Conversation,
        params: SamplingParams | None,
        loras: LoRARegistry,
        *,
        grammar: str | None = None,
        starts_answer: bool = False,
    ) -> list[Request]:
        """Make a request for each sample.

        `starts_answer` says that token ids are a conversation which asks for a new message. Such a message is a text
        of its own, so it loses the dummy space that a continuation keeps.
        """
        if not isinstance(params, SamplingParams | None):
            raise LitgenError(f"Sampling options must be a SamplingParams, not {type(params).__name__}.")
        params = params or SamplingParams()
        if params.json_schema is not None:
            grammar = f"start: {json_rule(json.loads(str(params.json_schema)))}"
        params, bans = self._with_defaults(params, has_grammar=grammar is not None)

        given = to_list(prompt)
        tokens = self._token_ids(given)
        if is_conversation(given):
            starts_answer = not continues_final_message(given)
        max_length = self._max_length(len(tokens), params.max_new_tokens)
        seed = secrets.token_hex(16) if params.seed is None else params.seed
        ends = frozenset() if params.ignore_eos else self._end_ids
        lora_id = loras.id_of(params.adapter)
        matcher = None if grammar is None else self.grammars.new_matcher(grammar)

        requests = []
        for sample in range(params.num_samples):
            processor = LogitsProcessor(
                params, bans, len(tokens), ends, min(self._tokenizer.vocab_size, self._embedding_rows)
            )
            request = Request(
                token_ids=list(tokens),
                max_length=max_length,
                params=params,
                seed=f"{seed}/{sample}",
                end_ids=ends,
                detokenizer=IncrementalDetokenizer(self._tokenizer, () if starts_answer else tokens, params.stop),
                lora_id=lora_id,
                grammar_matcher=matcher and matcher.copy(),
                logits_processor=processor if processor.is_active(len(tokens)) else None,
            )
            requests.append(request)
        return requests

    def encode_chat(self, messages: Conversation, variables: Mapping[str, Any]) -> list[int]:
        return self._tokenizer.encode_chat(messages, max_characters=self._max_characters, **variables)

    def _with_defaults(self, given: SamplingParams, *, has_grammar: bool) -> tuple[SamplingParams, TokenBans]:
        """Add the checkpoint's settings to a caller's."""
        params = given.over(self._defaults)
        if given.min_new_tokens and params.max_new_tokens is not None and given.min_new_tokens > params.max_new_tokens:
            raise LitgenError(
                f"min_new_tokens is {given.min_new_tokens}, more than max_new_tokens, which is {params.max_new_tokens}."
            )
        if not has_grammar:
            return replace(params, stop=given.stop or self._defaults.stop), self._bans
        for name in ("ignore_eos", "stop", "min_new_tokens"):
            if getattr(given, name):
                raise LitgenError(f"{name} cannot be combined with a schema, which says when the answer ends.")
        # The checkpoint's stop strings and bans could cut the answer short, or bar the token that would close it.
        return replace(params, min_new_tokens=None), TokenBans()

    def _max_length(self, prompt_length: int, max_new_tokens: int | None) -> int:
        context = self._max_seq_length
        if prompt_length > context or (prompt_length == context and max_new_tokens != 0):
            raise LitgenError(
                f"The prompt has {prompt_length} tokens, "
                f"which leaves no room for an answer in the context of {context}."
            )
        return context if max_new_tokens is None else min(context, prompt_length + max_new_tokens)

    def _token_ids(self, prompt: Any) -> list[int]:
        if isinstance(prompt, str):
            check_size(prompt, self._max_characters)
            tokens = self._tokenizer.encode(prompt)
        elif is_conversation(prompt):
            tokens = self.encode_chat(prompt, {})
        elif isinstance(prompt, list | tuple | range) and all(
            type(token) is int or (isinstance(token, numbers.Integral) and not isinstance(token, bool))
            for token in prompt
        ):
            tokens = list(map(int, prompt))
        else:
            raise LitgenError(f"A prompt is a string or a list of token ids, not {reprlib.repr(prompt):.60}.")
        if not tokens:
            raise LitgenError("The prompt is empty. The model needs at least one token to continue from.")
        for token in (min(tokens), max(tokens)):
            if not 0 <= token < self._embedding_rows:
                raise LitgenError(f"Token id {token} is outside the model's vocabulary of {self._embedding_rows}.")
        return tokens
