"""Tokens to text as they arrive, in whole characters, up to a stop string.

The pieces join to what the tokenizer decodes from the same tokens, so text is held back while a later token can
still change it.
"""

import codecs
from collections.abc import Sequence
from functools import lru_cache
from itertools import islice, takewhile

from litgen.text.stop_checker import StopChecker
from litgen.text.tokenizer import Tokenizer

_CONTEXT = 4  # tokens decoded again before new ones: enough for a token's spacing and a character's bytes
_REPLACEMENT = "\ufffd"


@lru_cache(maxsize=4)
def _byte_tokens(tokenizer: Tokenizer) -> dict[int, int]:
    """Map each byte-fallback token, such as `<0x0A>`, to its byte."""
    tokens = {tokenizer.token_to_id(f"<0x{byte:02X}>"): byte for byte in range(256)}
    return {token: byte for token, byte in tokens.items() if token is not None}


def _common_length(first: str, second: str) -> int:
    """Return how many leading characters two texts share."""
    if second.startswith(first):
        return len(first)
    return next((index for index, (a, b) in enumerate(zip(first, second, strict=False)) if a != b), len(second))


class IncrementalDetokenizer:
    """Decode one completion, a token at a time.

    Args:
        tokenizer: Decodes the tokens.
        prompt: The tokens that the text continues. With none it is a text of its own, without a dummy leading space.
        stop: Strings that end the text.
        skip_special_tokens: Leave special tokens out of the text.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt: Sequence[int] = (),
        stop: Sequence[str] = (),
        *,
        skip_special_tokens: bool = True,
    ) -> None:
        self.pieces: list[str] = []  # final: they only grow, and join to the text
        self.offsets: list[int] = []  # where each token starts in the text, before a stop string cuts it
        self._tokenizer = tokenizer
        self._skip_special_tokens = skip_special_tokens
        self._byte_tokens = _byte_tokens(tokenizer)
        self._stop_checker = StopChecker(stop)
        self._window = self._prompt_context(prompt)
        self._read = self._decode(self._window)  # the start of the window's text, which is not new
        self._unsettled = ""  # the rest of it, which the next token may change
        self._num_settled = 0  # characters of the completion before those
        self._next_offset = 0  # the end of the last whole character

    def push(self, token: int) -> bool:
        """Add a token, and say whether it completed a stop string."""
        text = self._decode([*self._window, token])
        new = text[_common_length(self._read, text) :]
        if new == self._unsettled and self._is_skipped(token):
            self.offsets.append(self._next_offset)
            spelling = self._tokenizer.decode([token], skip_special_tokens=False)
            self._stop_checker.add_special_token(spelling, len(self._whole_unsettled))
            return self._release("")

        self._window.append(token)
        if token in self._byte_tokens:
            # One bad byte makes a byte-fallback decoder replace the whole run, so none of it is final until it ends.
            self.offsets.append(self._next_offset)
            self._unsettled = new
            return self._release("")

        if len(new) > len(self._unsettled) and new.startswith(self._unsettled):
            self._next_offset = self._num_settled + len(self._unsettled)  # the token continues no earlier character
        self.offsets.append(self._next_offset)
        settled = new.removesuffix(_REPLACEMENT)
        self._unsettled = new[len(settled) :]
        if settled:
            if len(self._window) > 2 * _CONTEXT:
                del self._window[:-_CONTEXT]
                text = self._decode(self._window)
            self._read = text.removesuffix(self._unsettled)
        return self._release(settled)

    def finish(self) -> bool:
        """Deliver what was held back, and say whether that completed a stop string."""
        rest = self._unsettled
        self._unsettled = ""
        return self._release(rest, is_last=True)

    @property
    def _whole_unsettled(self) -> str:
        """The unsettled text, unless it ends inside a character."""
        return "" if self._unsettled.endswith(_REPLACEMENT) else self._unsettled

    def _release(self, settled: str, *, is_last: bool = False) -> bool:
        tentative = self._whole_unsettled
        self._num_settled += len(settled)
        self._next_offset = max(self._next_offset, self._num_settled + len(tentative))
        piece, stopped = self._stop_checker.feed(settled, tentative, is_last=is_last)
        if piece:
            self.pieces.append(piece)
        return stopped

    def _decode(self, tokens: list[int]) -> str:
        return self._tokenizer.decode(tokens, skip_special_tokens=self._skip_special_tokens)

    def _is_skipped(self, token: int) -> bool:
        # Twice, because a decoder may drop a lone space at the start of a text.
        return not self._decode([token, token])

    def _prompt_context(self, prompt: Sequence[int]) -> list[int]:
        """Choose the tokens to decode the first new ones after."""
        visible = (token for token in reversed(prompt) if not self._is_skipped(token))
        last_first = list(islice(visible, _CONTEXT))
        run = list(takewhile(self._byte_tokens.__contains__, last_first))[::-1]
        if not run:
            return last_first[::-1]
        # A run of bytes that is cut anywhere else garbles what follows. So a plain letter stands in for the prompt's
        # whole characters, and only the bytes of an unfinished one are kept.
        characters = codecs.getincrementaldecoder("utf-8")("ignore")
        characters.decode(bytes(self._byte_tokens[token] for token in run))
        unfinished, _ = characters.getstate()
        return self._tokenizer.encode("a", add_special_tokens=False) + run[len(run) - len(unfinished) :]
