"""Guess the next tokens from an earlier place where the text read the same."""

_MATCHES = (2, 3, 5, 10)  # lengths of matching endings to look for
_FIRST_BELIEFS = (0.3, 0.5, 0.7, 0.9)  # how often a match of each length foretells the next token
_LEARNING_RATE = 0.1
_WORTH_A_ROW = 0.35  # the least chance of acceptance that pays for checking a token


class Drafter:
    """Learns how far to trust each length of match from every guess, also from those that were too weak to check."""

    def __init__(self) -> None:
        self._text = ""  # a character for each token, so that `str.rfind` does the searching
        self._beliefs = list(_FIRST_BELIEFS)
        self._guess: list[tuple[int, int]] = []  # each token with the kind of match behind it

    def propose(self, tokens: list[int], most: int) -> list[int]:
        self._learn(tokens[len(self._text) :])
        kind, follows = self._longest_match()
        draft: list[int] = []
        chance, period = 1.0, len(tokens) - follows
        while follows and len(draft) < most:
            stronger = sum(length <= _MATCHES[kind] + len(draft) for length in _MATCHES) - 1
            token = tokens[follows + len(draft) % period]
            self._guess.append((token, stronger))
            chance *= self._beliefs[stronger]
            if chance < _WORTH_A_ROW:
                break
            draft.append(token)
        return draft

    def _learn(self, new: list[int]) -> None:
        self._text += "".join(chr(token & 0xFFFFF) for token in new)
        for (guessed, kind), token in zip(self._guess, new, strict=False):
            self._beliefs[kind] += _LEARNING_RATE * ((guessed == token) - self._beliefs[kind])
            if guessed != token:
                break
        self._guess = []

    def _longest_match(self) -> tuple[int, int]:
        """Its index in `_MATCHES`, and the position that follows it: 0 if there is no match."""
        best = (0, 0)
        for kind, length in enumerate(_MATCHES):
            start = self._text.rfind(self._text[-length:], 0, len(self._text) - 1)
            if start < 0:
                break
            best = kind, start + length
        return best
