"""Tokens to text as they arrive, in whole characters, up to a stop string."""

from collections.abc import Callable, Sequence
from os.path import commonprefix

_CONTEXT = 4  # tokens decoded again before new ones, because a token's spacing and bytes depend on those before it
_INCOMPLETE = "\ufffd"


class TextStream:
    def __init__(self, decode: Callable[[list[int]], str], prompt: Sequence[int], stop: Sequence[str]) -> None:
        self.pieces: list[str] = []  # final: they only grow, and join to the text
        self._decode, self._stop = decode, stop
        self._window = list(prompt[-_CONTEXT:])
        self._taken: str | None = None  # the part of the window's text that is not new
        self._held = ""  # might be the start of a stop string

    def push(self, token: int) -> bool:
        """Add a token, and say whether it completed a stop string."""
        if self._taken is None:
            self._restart_window()
        self._window.append(token)
        text = self._decode(self._window)
        stopped = self._take(text.rstrip(_INCOMPLETE))
        if not text.endswith(_INCOMPLETE) and len(self._window) > 2 * _CONTEXT:
            self._restart_window()
        return stopped

    def finish(self) -> bool:
        """Deliver what was held back: half a character, or half a stop string. Says whether that completed one."""
        stopped = self._taken is not None and self._take(self._decode(self._window))
        self._deliver(len(self._held))
        return stopped

    def _restart_window(self) -> None:
        # Prefer a window that starts on a character and has some text, or a byte-fallback decoder garbles what follows.
        self._taken = ""
        for length in range(1, len(self._window) + 1):
            self._taken = self._decode(self._window[-length:])
            if self._taken.strip() and _INCOMPLETE not in self._taken:
                self._window = self._window[-length:]
                return
        if len(self._window) > 16 * _CONTEXT:
            self._window = self._window[-_CONTEXT:]
            self._taken = self._decode(self._window)

    def _take(self, text: str) -> bool:
        assert self._taken is not None
        if self._taken.startswith(text):
            return False
        self._held += text[len(commonprefix([self._taken, text])) :]  # noqa: RUF071  # text, not paths
        self._taken = text
        if matches := [(start + len(stop), start) for stop in self._stop if (start := self._held.find(stop)) >= 0]:
            self._held = self._held[: min(matches)[1]]  # the first to be completed, however the text was tokenised
            self._deliver(len(self._held))
            return True
        starts = (i for i in range(len(self._held)) if any(stop.startswith(self._held[i:]) for stop in self._stop))
        self._deliver(next(starts, len(self._held)))
        return False

    def _deliver(self, count: int) -> None:
        if count:
            self.pieces.append(self._held[:count])
            self._held = self._held[count:]
