"""Text and conversations to token ids, and ids back to text."""

import os
import re
import secrets
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

import tokenizers

from litgen.errors import LitgenError
from litgen.source import Source, tokenizer_source
from litgen.text.messages import Message, clean_messages, plain_data
from litgen.text.template import ChatTemplate
from litgen.text.tokenizer_loading import load_tokenizer


def _map_strings(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, Mapping):
        return {_map_strings(key, change): _map_strings(item, change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_map_strings(item, change) for item in value]
    return change(value) if isinstance(value, str) else value


def _encode(tokenizer: tokenizers.Tokenizer, text: str, add_special_tokens: bool) -> list[int]:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise LitgenError(f"The text is not valid Unicode at character {error.start}.") from None
    return tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids


class Tokenizer:
    """Text to token ids and back, as transformers reads the checkpoint's files."""

    def __init__(
        self,
        checkpoint: str | os.PathLike[str] | Source,
        *,
        chat_template: str | os.PathLike[str] | None = None,
        revision: str | None = None,
    ) -> None:
        self.source = source = tokenizer_source(checkpoint, revision)
        self.template = ChatTemplate(source, chat_template)

        self._tokenizer, self.named_tokens = load_tokenizer(source)
        self._splits_special_tokens = bool(source.settings("tokenizer_config.json").get("split_special_tokens"))
        self.bos_id = self.token_to_id(self.named_tokens.get("bos_token", ""))
        self.eos_id = self.token_to_id(self.named_tokens.get("eos_token", ""))
        self._added: dict[int, Any] = self._tokenizer.get_added_tokens_decoder()
        self.vocab_size: int = max(self._tokenizer.get_vocab_size(False), max(self._added, default=0) + 1)

    def token_to_id(self, token: str) -> int | None:
        return self._tokenizer.token_to_id(token) if token else None

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        if not isinstance(text, str):
            raise LitgenError(f"Only a string can be encoded, not {type(text).__name__}.")
        return _encode(self._encoder, text, add_special_tokens)

    def token_spans(self, text: str) -> list[tuple[int, int]]:
        """Return the start and end in `text` of each token that `encode` gives. One that it adds has (0, 0)."""
        return self._encoder.encode(text).offsets

    @property
    def _encoder(self) -> tokenizers.Tokenizer:
        if self._splits_special_tokens:  # set here, since a copy or a pickle of the backend forgets it
            self._tokenizer.encode_special_tokens = True
        return self._tokenizer

    def decode(self, token_ids: Iterable[int], *, skip_special_tokens: bool = True) -> str:
        return self._tokenizer.decode([int(token) for token in token_ids], skip_special_tokens=skip_special_tokens)

    def token_text(self, token: int) -> str:
        """One token, with the space before it that some decoders drop at the start of a text."""
        both, alone = (self.decode(ids, skip_special_tokens=False) for ids in ([self._anchor, token], [self._anchor]))
        return both.removeprefix(alone)

    @cached_property
    def _anchor(self) -> int:
        return self.encode("a", add_special_tokens=False)[-1]

    def to_json(self) -> str:
        return self._tokenizer.to_str()

    def encode_chat(
        self, messages: Sequence[Message], *, max_characters: int | None = None, **variables: Any
    ) -> list[int]:
        """The prompt that asks for the assistant's next turn. A special token spelt out in a message stays text."""
        mark = secrets.token_hex(16)
        hidden: list[str] = []

        def hide(found: re.Match[str]) -> str:
            hidden.append(found[0])
            return f"{mark}{len(hidden) - 1}{mark}"

        messages, variables = _map_strings(
            [clean_messages(messages), plain_data(variables)], lambda text: self._special_pattern.sub(hide, text)
        )
        text = self.template.render(messages, self.named_tokens | variables)
        check_size(text, max_characters)
        add_special_tokens = not self.template.writes_special_tokens

        def restore(text: str) -> str:
            return re.sub(rf"{mark}(\d+){mark}", lambda found: hidden[int(found[1])], text)

        if not hidden or self._splits_special_tokens:
            return self.encode(restore(text), add_special_tokens=add_special_tokens)
        # The special tokens that are left are the template's own. Only they get the aliases that mean a special token.
        tokenizer, aliases, originals = self._aliased
        text = self._special_pattern.sub(lambda found: aliases[found[0]], text)
        return [originals.get(token, token) for token in _encode(tokenizer, restore(text), add_special_tokens)]

    @cached_property
    def _special(self) -> dict[int, Any]:
        return {index: token for index, token in self._added.items() if token.special}

    @cached_property
    def _special_pattern(self) -> re.Pattern[str]:
        longest_first = sorted((token.content for token in self._special.values()), key=len, reverse=True)
        return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")

    @cached_property
    def _aliased(self) -> tuple[tokenizers.Tokenizer, dict[str, str], dict[int, int]]:
        """A copy that reads special tokens as text, a random alias for each, and the id that each alias stands for."""
        copy: Any = tokenizers.Tokenizer.from_str(self._tokenizer.to_str())
        copy.encode_special_tokens = True
        aliases = {token.content: secrets.token_hex(16) for token in self._special.values()}
        copy.add_tokens([
            tokenizers.AddedToken(aliases[t.content], lstrip=t.lstrip, rstrip=t.rstrip, normalized=t.normalized)
            for t in self._special.values()
        ])  # fmt: skip
        return copy, aliases, {copy.token_to_id(aliases[t.content]): index for index, t in self._special.items()}


def check_size(text: str, max_characters: int | None) -> None:
    if max_characters is not None and len(text) > max_characters:
        raise LitgenError(f"The prompt has {len(text)} characters, and the limit for this context is {max_characters}.")
