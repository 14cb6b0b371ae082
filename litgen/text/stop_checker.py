"""Find stop strings in a growing text, and hold back what may be the start of one."""

from collections.abc import Sequence


class StopChecker:
    """Cut one completion's text at its first stop string.

    Special tokens are not in the text. A stop string sees those that it spells out in full, and no others.
    """

    def __init__(self, stop: Sequence[str]) -> None:
        self._stop = stop
        self._held = ""
        self._special_tokens: list[tuple[int, str]] = []  # each with its offset from the start of the held text

    def add_special_token(self, spelling: str, num_tentative: int) -> None:
        """Note a special token that follows the text so far and `num_tentative` more characters."""
        if spelling and any(spelling in stop for stop in self._stop):
            self._special_tokens.append((len(self._held) + num_tentative, spelling))

    def feed(self, settled: str, tentative: str, *, is_last: bool) -> tuple[str, bool]:
        """Take more text.

        Args:
            settled: New text that will not change.
            tentative: What follows it if the completion ends here. It is searched but not kept.
            is_last: No more will come, so nothing is held back.

        Returns:
            The text that can be delivered, and whether a stop string was found.
        """
        if not self._stop:
            return settled, False
        self._held += settled
        text = self._held + tentative
        found = (self._find(stop, text) for stop in self._stop)
        matches = [match for match in found if match]
        if matches:
            _, start = min(matches)  # the first to be completed, however the text was tokenised
            return text[:start], True

        count = len(self._held)
        if not is_last:
            count = min(self._partial_match_start(stop) for stop in self._stop)
        piece = self._held[:count]
        self._held = self._held[count:]
        self._special_tokens = [(at - count, spelling) for at, spelling in self._special_tokens if at >= count]
        return piece, False

    def _find(self, stop: str, text: str) -> tuple[int, int] | None:
        """Return where in the text the first match ends and starts."""
        spelt, offsets = self._with_special_tokens(stop, text)
        start = spelt.find(stop)
        if start < 0:
            return None
        return offsets[start + len(stop)], offsets[start]

    def _partial_match_start(self, stop: str) -> int:
        """Return where the held text begins to look like the start of `stop`, or else its length."""
        spelt, offsets = self._with_special_tokens(stop, self._held)
        start = spelt.find(stop[0])
        while start >= 0 and not stop.startswith(spelt[start:]):
            start = spelt.find(stop[0], start + 1)
        return len(self._held) if start < 0 else offsets[start]

    def _with_special_tokens(self, stop: str, text: str) -> tuple[str, Sequence[int]]:
        """Return the text as `stop` sees it, and the offset in `text` of each of its characters and of its end."""
        if not self._special_tokens:
            return text, range(len(text) + 1)
        offsets = list(range(len(text) + 1))
        spelt = text
        for at, spelling in reversed(self._special_tokens):
            if spelling in stop and at <= len(text):
                spelt = spelt[:at] + spelling + spelt[at:]
                offsets[at:at] = [at] * len(spelling)
        return spelt, offsets
