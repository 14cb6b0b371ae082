"""Text and conversations to token ids, and ids back to text."""

import os
import re
import secrets
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import cast

import tokenizers

from litgen.errors import LitgenError
from litgen.source import Source, tokenizer_source
from litgen.text.messages import Message, clean_messages, plain_data
from litgen.text.template import ChatTemplate
from litgen.text.tokenizer_loading import load_tokenizer


def _map_strings[Data](value: Data, change: Callable[[str], str]) -> Data:
    """Copy JSON data with every string changed, keys included."""
    if isinstance(value, Mapping):
        return cast(Data, {_map_strings(key, change): _map_strings(item, change) for key, item in value.items()})
    if isinstance(value, list | tuple):
        return cast(Data, [_map_strings(item, change) for item in value])
    if isinstance(value, str):
        return cast(Data, change(value))
    return value


def _encode(tokenizer: tokenizers.Tokenizer, text: str, add_special_tokens: bool) -> list[int]:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise LitgenError(f"The text is not valid Unicode at character {error.start}.") from None
    return tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids


class Tokenizer:
    """Turn text and conversations into token ids and back, with the ids that transformers gives.

    Args:
        checkpoint: A Hub id, a path or a URL. Its weights are not fetched.
        chat_template: Replaces the checkpoint's default template. It is Jinja, a file of Jinja, or the name of another
            of the checkpoint's templates.
        revision: A branch, tag or commit on the Hub.

    Attributes:
        vocab_size: One more than the highest token id. A model's embedding may have more rows.
        bos_id: The id of the start token, or None.
        eos_id: The id of the end token, or None.
        named_tokens: The special tokens' text by name, such as `eos_token`.
        template: The chat templates. It is false if there is none, and `template.text` is the default one's Jinja.
        source: The files that it was read from.

    Example:
        >>> tokenizer = Tokenizer("HuggingFaceTB/SmolLM2-135M-Instruct")
        >>> tokenizer.decode(tokenizer.encode("Llamas eat"))
        'Llamas eat'
        >>> ids = tokenizer.encode_chat([{"role": "user", "content": "What do llamas eat?"}])
        >>> tokenizer.decode(ids, skip_special_tokens=False).endswith("<|im_start|>assistant\\n")
        True
    """

    def __init__(
        self,
        checkpoint: str | os.PathLike[str] | Source,
        *,
        chat_template: str | os.PathLike[str] | None = None,
        revision: str | None = None,
    ) -> None:
        source = tokenizer_source(checkpoint, revision)
        self.source = source
        self.template = ChatTemplate(source, chat_template)

        self._tokenizer, self.named_tokens = load_tokenizer(source)
        self._splits_special_tokens = bool(source.settings("tokenizer_config.json").get("split_special_tokens"))
        self.bos_id = self.token_to_id(self.named_tokens.get("bos_token", ""))
        self.eos_id = self.token_to_id(self.named_tokens.get("eos_token", ""))
        self._added: dict[int, tokenizers.AddedToken] = self._tokenizer.get_added_tokens_decoder()
        self.vocab_size: int = max(self._tokenizer.get_vocab_size(False), max(self._added, default=0) + 1)

    def token_to_id(self, token: str) -> int | None:
        """Return the id of a token as the vocabulary spells it, or None if there is no such token."""
        return self._tokenizer.token_to_id(token) if token else None

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        """Return a text's token ids. `add_special_tokens` adds those that the model expects, such as a start token."""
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
        """Return the text of token ids, which may be in a list or a tensor of one dimension."""
        return self._tokenizer.decode([int(token) for token in token_ids], skip_special_tokens=skip_special_tokens)

    def token_text(self, token: int) -> str:
        """Return one token's text, with the space before it that some decoders drop at the start of a text."""
        both = self.decode([self._anchor, token], skip_special_tokens=False)
        alone = self.decode([self._anchor], skip_special_tokens=False)
        return both.removeprefix(alone)

    @cached_property
    def _anchor(self) -> int:
        return self.encode("a", add_special_tokens=False)[-1]

    def to_json(self) -> str:
        """Return the tokenizer as the contents of a `tokenizer.json`."""
        return self._tokenizer.to_str()

    def encode_chat(
        self, messages: Sequence[Message], *, max_characters: int | None = None, **variables: object
    ) -> list[int]:
        """Return the token ids of the prompt that asks for the assistant's next turn.

        A special token that is spelt out in a message stays text.

        Args:
            messages: The conversation, as dicts with a `role` and `content`. If the last is the assistant's, the
                prompt ends inside it, for the model to continue.
            max_characters: Refuse a longer prompt before it is encoded.
            **variables: Passed to the chat template, such as `tools` or `enable_thinking`.
        """
        mark = secrets.token_hex(16)
        hidden: list[str] = []

        def hide(found: re.Match[str]) -> str:
            hidden.append(found[0])
            return f"{mark}{len(hidden) - 1}{mark}"

        def hide_special_tokens(text: str) -> str:
            return self._special_pattern.sub(hide, text)

        # While the template runs, a random placeholder stands for each special token in the caller's text.
        messages = _map_strings(clean_messages(messages), hide_special_tokens)
        variables = _map_strings(plain_data(variables), hide_special_tokens)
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
    def _special(self) -> dict[int, tokenizers.AddedToken]:
        return {index: token for index, token in self._added.items() if token.special}

    @cached_property
    def _special_pattern(self) -> re.Pattern[str]:
        longest_first = sorted((token.content for token in self._special.values()), key=len, reverse=True)
        return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")

    @cached_property
    def _aliased(self) -> tuple[tokenizers.Tokenizer, dict[str, str], dict[int, int]]:
        """A copy that reads special tokens as text, a random alias for each, and the id that each alias stands for."""
        copy = tokenizers.Tokenizer.from_str(self._tokenizer.to_str())
        copy.encode_special_tokens = True
        aliases = {token.content: secrets.token_hex(16) for token in self._special.values()}
        alias_tokens = [
            tokenizers.AddedToken(
                aliases[token.content], lstrip=token.lstrip, rstrip=token.rstrip, normalized=token.normalized
            )
            for token in self._special.values()
        ]
        copy.add_tokens(alias_tokens)
        originals = {
            cast(int, copy.token_to_id(aliases[token.content])): index for index, token in self._special.items()
        }
        return copy, aliases, originals


def check_size(text: str, max_characters: int | None) -> None:
    """Refuse a prompt that is longer than `max_characters`."""
    if max_characters is not None and len(text) > max_characters:
        raise LitgenError(f"The prompt has {len(text)} characters, and the limit for this context is {max_characters}.")
