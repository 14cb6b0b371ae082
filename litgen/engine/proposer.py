"""Draft tokens for speculative decoding. The model checks a draft in one step, so a bad one changes no output."""

from typing import Protocol

from litgen.engine.request import Request

_MATCH_LENGTHS = (2, 3, 5, 10)  # of the endings to look for
_INITIAL_ACCEPTANCE_RATES = (0.3, 0.5, 0.7, 0.9)  # how often a match of each length foretells the next token
_LEARNING_RATE = 0.1
_MIN_ACCEPTANCE = 0.35  # the least chance of acceptance that pays for checking a token


class Proposer(Protocol):
    def propose(self, request: Request, max_tokens: int) -> list[int]:
        """Guess up to `max_tokens` of the tokens that follow the request's."""

    def free(self, request: Request) -> None:
        """Forget a request that has left the batch."""


class NgramProposer:
    """Guesses that the text goes on as it did where it last read the same."""

    def __init__(self) -> None:
        self._histories: dict[Request, _History] = {}

    def propose(self, request: Request, max_tokens: int) -> list[int]:
        if request not in self._histories:
            self._histories[request] = _History()
        return self._histories[request].propose(request.token_ids, max_tokens)

    def free(self, request: Request) -> None:
        self._histories.pop(request, None)


class _History:
    """Learns how far to trust each length of match from every guess, also from those that were too weak to check."""

    def __init__(self) -> None:
        self._text = ""  # a character for each token, so that `str.rfind` does the searching
        self._acceptance_rates = list(_INITIAL_ACCEPTANCE_RATES)
        self._last_guess: list[tuple[int, int]] = []  # each token, with the index of its match's length

    def propose(self, token_ids: list[int], max_tokens: int) -> list[int]:
        self._learn(token_ids[len(self._text) :])
        match_length, match_end = self._longest_match()
        period = len(token_ids) - match_end
        draft: list[int] = []
        chance = 1.0
        while match_length and len(draft) < max_tokens:
            # Each accepted token would make the match one longer.
            length_index = sum(length <= match_length + len(draft) for length in _MATCH_LENGTHS) - 1
            token_id = token_ids[match_end + len(draft) % period]
            self._last_guess.append((token_id, length_index))
            chance *= self._acceptance_rates[length_index]
            if chance < _MIN_ACCEPTANCE:
                break
            draft.append(token_id)
        return draft

    def _learn(self, new_token_ids: list[int]) -> None:
        self._text += "".join(chr(token_id & 0xFFFFF) for token_id in new_token_ids)
        for (guessed, length_index), actual in zip(self._last_guess, new_token_ids, strict=False):
            error = (guessed == actual) - self._acceptance_rates[length_index]
            self._acceptance_rates[length_index] += _LEARNING_RATE * error
            if guessed != actual:
                break
        self._last_guess = []

    def _longest_match(self) -> tuple[int, int]:
        """Return the length and the end of the latest, longest earlier copy of the text's ending, or zeros."""
        best = (0, 0)
        for length in _MATCH_LENGTHS:
            start = self._text.rfind(self._text[-length:], 0, len(self._text) - 1)
            if start < 0:
                break
            best = (length, start + length)
        return best
