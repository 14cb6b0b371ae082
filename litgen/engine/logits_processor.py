"""Penalties and bans, which edit a request's logits before a token is drawn.

The edit is a function of the tokens before the draw, so a draft or a preemption cannot change it.
"""

import copy
from collections.abc import Collection, Sequence

import numpy as np
from numpy.typing import NDArray

from litgen.executor.io import LogitEdits, Penalties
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


class _PenaltyTable:
    """The distinct tokens that a request penalises. It is updated a token at a time, however long the request is."""

    def __init__(self, presence: float, frequency: float) -> None:
        self._presence = np.float32(presence)
        self._frequency = np.float32(frequency)
        self._penalty_by_count = [0.0]
        self._index_of: dict[int, int] = {}  # by token
        self._output_counts: list[int] = []
        self._token_ids = np.empty(64, np.int32)  # these two have room to grow
        self._penalties = np.empty(64, np.float32)

    def add(self, token_id: int, *, is_output: bool) -> None:
        index = self._index_of.get(token_id)
        if index is None:
            index = self._append(token_id)
        count = self._output_counts[index] + 1 if is_output else 0  # the prompt comes first
        self._output_counts[index] = count
        if count == len(self._penalty_by_count):
            self._penalty_by_count.append(float(self._presence + self._frequency * np.float32(count)))
        self._penalties[index] = self._penalty_by_count[count]

    def _append(self, token_id: int) -> int:
        index = len(self._output_counts)
        if index == len(self._token_ids):
            self._token_ids = np.tile(self._token_ids, 2)
            self._penalties = np.tile(self._penalties, 2)
        self._index_of[token_id] = index
        self._output_counts.append(0)
        self._token_ids[index] = token_id
        return index

    def copy(self) -> "_PenaltyTable":
        other = copy.copy(self)
        other._index_of = self._index_of.copy()
        other._output_counts = self._output_counts.copy()
        other._token_ids = self._token_ids.copy()
        other._penalties = self._penalties.copy()
        return other

    def as_edits(self, repetition_penalty: float) -> LogitEdits:
        size = len(self._output_counts)
        if not size:
            return LogitEdits()
        return LogitEdits(Penalties(self._token_ids[:size], repetition_penalty, self._penalties[:size]))


class LogitsProcessor:
    """Work out one request's penalties and bans."""

    def __init__(
        self, params: SamplingParams, bans: TokenBans, prompt_length: int, end_ids: Collection[int], vocab_size: int
    ) -> None:
        self._vocab_size = vocab_size
        self._repetition_penalty = params.repetition_penalty or 1.0
        self._bans = bans
        self._prompt_length = prompt_length
        self._end_ids = end_ids
        self._min_length = bans.min_length
        if params.min_new_tokens is not None:
            self._min_length = prompt_length + params.min_new_tokens

        self._penalties = None
        if self._repetition_penalty != 1 or params.presence_penalty or params.frequency_penalty:
            self._penalties = _PenaltyTable(params.presence_penalty or 0.0, params.frequency_penalty or 0.0)
        # Only the repetition penalty counts the prompt's tokens.
        self._num_tokens_counted = prompt_length if self._repetition_penalty == 1 else 0
        self._tokens = _NO_TOKENS  # the request's, so that each is converted only once

        self._bans_need_history = bool(bans.no_repeat_ngram_size or bans.bad_words)
        self.needs_history = self._penalties is not None or self._bans_need_history

    def is_active(self, position: int) -> bool:
        """Say whether the logits for the token at this position may need an edit."""
        return self.needs_history or self._may_ban(position)

    def _may_ban(self, position: int) -> bool:
        if self._bans_need_history or self._bans.suppress_tokens or position < self._min_length:
            return True
        return position == self._prompt_length and bool(self._bans.begin_suppress_tokens)

    def edits(self, position: int, token_ids: list[int], draft: Sequence[int]) -> LogitEdits:
        """Work out the edits to the logits of the token at `position`.

        Args:
            position: That of the token to be drawn.
            token_ids: The request's prompt and output so far. They are read only if `needs_history` is set.
            draft: The guessed tokens between those and `position`.
        """
        edits = self._penalty_edits(token_ids, draft)
        if self._may_ban(position):
            history = self._history(token_ids, draft) if self._bans_need_history else _NO_TOKENS
            banned = self._banned_tokens(history, position)
            banned = np.unique(banned[banned < self._vocab_size])
            if 0 < len(banned) < self._vocab_size:  # something has to be drawn
                edits.banned_ids = banned
        return edits

    def _penalty_edits(self, token_ids: list[int], draft: Sequence[int]) -> LogitEdits:
        table = self._penalties
        if table is None:
            return LogitEdits()
        for position in range(self._num_tokens_counted, len(token_ids)):
            if token_ids[position] < self._vocab_size:  # a prompt may have tokens that cannot be drawn
                table.add(token_ids[position], is_output=position >= self._prompt_length)
        self._num_tokens_counted = len(token_ids)
        if draft:
            table = table.copy()  # the draft may yet be rejected
            for token_id in draft:
                if token_id < self._vocab_size:
                    table.add(token_id, is_output=True)
        return table.as_edits(self._repetition_penalty)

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
