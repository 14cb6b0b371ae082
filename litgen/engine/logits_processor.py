"""Penalties and bans, which edit a request's logits before a token is drawn.

The edit is a function of the tokens before the draw, so a draft or a preemption cannot change it.
"""

from collections.abc import Collection, Sequence

import numpy as np
from numpy.typing import NDArray

from litgen.executor.io import LogitEdits
from litgen.options import SamplingParams
from litgen.text.defaults import TokenBans

TokenIds = NDArray[np.int64]

_NO_TOKENS: TokenIds = np.empty(0, np.int64)


def _as_array(tokens: Collection[int]) -> TokenIds:
    return np.fromiter(tokens, np.int64, len(tokens))


def _tokens_repeating_an_ngram(history: TokenIds, size: int) -> TokenIds:
    """Return the tokens that would complete an n-gram which the history already has."""
    ends = np.arange(size - 1, len(history))  # of each n-gram
    for back in range(1, min(size, len(history) + 1)):
        ends = ends[history[ends - back] == history[-back]]
    return history[ends]


class LogitsProcessor:
    """Work out one request's penalties and bans."""

    def __init__(
        self, params: SamplingParams, bans: TokenBans, prompt_length: int, end_ids: Collection[int], vocab_size: int
    ) -> None:
        self._vocab_size = vocab_size
        self._repetition_penalty = params.repetition_penalty or 1.0
        self._presence_penalty = params.presence_penalty or 0.0
        self._frequency_penalty = params.frequency_penalty or 0.0
        self._bans = bans
        self._prompt_length = prompt_length
        self._end_ids = end_ids
        self._min_length = bans.min_length
        if params.min_new_tokens is not None:
            self._min_length = prompt_length + params.min_new_tokens
        self._tokens = _NO_TOKENS  # the request's, so that each is converted only once

        has_penalties = self._repetition_penalty != 1 or self._presence_penalty or self._frequency_penalty
        self.needs_history = bool(has_penalties or bans.no_repeat_ngram_size or bans.bad_words)

    def is_active(self, position: int) -> bool:
        """Say whether the logits for the token at this position may need an edit."""
        if self.needs_history or self._bans.suppress_tokens or position < self._min_length:
            return True
        return position == self._prompt_length and bool(self._bans.begin_suppress_tokens)

    def edits(self, position: int, token_ids: list[int], draft: Sequence[int]) -> LogitEdits:
        """Work out the edits to the logits of the token at `position`.

        Args:
            position: That of the token to be drawn.
            token_ids: The request's prompt and output so far. They are read only if `needs_history` is set.
            draft: The guessed tokens between those and `position`.
        """
        edits = LogitEdits()
        history = self._history(token_ids, draft) if self.needs_history else _NO_TOKENS
        if self._repetition_penalty != 1:
            is_repeated = np.zeros(self._vocab_size, bool)
            is_repeated[history[history < self._vocab_size]] = True
            edits.repetition_penalty = self._repetition_penalty
            edits.repeated_ids = np.flatnonzero(is_repeated)
        output = history[self._prompt_length :]
        if len(output) and (self._presence_penalty or self._frequency_penalty):
            edits.penalised_ids, counts = np.unique(output, return_counts=True)
            edits.penalties = self._presence_penalty + self._frequency_penalty * counts.astype(np.float32)
        banned = self._banned_tokens(history, position)
        banned = np.unique(banned[banned < self._vocab_size])
        if 0 < len(banned) < self._vocab_size:  # something has to be drawn
            edits.banned_ids = banned
        return edits

    def _history(self, tokens: list[int], draft: Sequence[int]) -> TokenIds:
        self._tokens = np.concatenate([self._tokens, _as_array(tokens[len(self._tokens) :])])
        return np.concatenate([self._tokens, _as_array(draft)])

    def _banned_tokens(self, history: TokenIds, position: int) -> TokenIds:
        bans = self._bans
        banned = list(bans.suppress_tokens)
        if position == self._prompt_length:
            banned += bans.begin_suppress_tokens
        if position < self._min_length:
            banned += self._end_ids
        for length, last_tokens in bans.bad_words.items():
            banned += last_tokens.get(tuple(history[-length:].tolist()), ())
        if not bans.no_repeat_ngram_size:
            return _as_array(banned)
        return np.concatenate([_as_array(banned), _tokens_repeating_an_ngram(history, bans.no_repeat_ngram_size)])
