"""A checkpoint's `tokenizer.json`, its chat template and its end tokens."""

import os
import re
import secrets
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

import tokenizers

from litgen.errors import LitgenError
from litgen.options import LoadOptions
from litgen.source import BPE_FILES, Source, as_source, read_text
from litgen.text.template import ChatTemplate, Message, clean_messages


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


def _byte_level_bpe(files: list[str], settings: dict[str, Any], named: dict[str, str]) -> tokenizers.Tokenizer:
    """GPT-2's kind of tokenizer, from the two files that repositories had before `tokenizer.json`."""
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE.from_file(*files))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(bool(settings.get("add_prefix_space")))
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    for index, token in sorted((int(key), value) for key, value in settings.get("added_tokens_decoder", {}).items()):
        tokenizer.add_tokens([tokenizers.AddedToken(**token)])
        if tokenizer.token_to_id(token["content"]) != index:
            raise LitgenError(f"{token['content']} is not token {index}, as tokenizer_config.json says")
    tokenizer.add_special_tokens([token for token in named.values() if tokenizer.token_to_id(token) is not None])
    if settings.get("add_bos_token"):
        start = [(named["bos_token"], tokenizer.token_to_id(named["bos_token"]))]
        tokenizer.post_processor = tokenizers.processors.TemplateProcessing([start[0][0], "$A"], special_tokens=start)
    return tokenizer


def _read(source: Source, settings: dict[str, Any], named: dict[str, str]) -> tokenizers.Tokenizer:
    is_gpt2s = str(settings.get("tokenizer_class") or "GPT2").startswith("GPT2")  # others split words differently
    if "tokenizer.json" in source:
        read = partial(tokenizers.Tokenizer.from_str, read_text(source.path("tokenizer.json")))
    elif is_gpt2s and all(file in source for file in BPE_FILES):
        read = partial(_byte_level_bpe, [str(source.path(file)) for file in BPE_FILES], settings, named)
    else:
        name = (source.companion or source).name
        raise LitgenError(f"{name} has no tokenizer.json. Set tokenizer to a Hub id or folder that has one.")
    try:
        return read()
    except Exception as error:  # the library has no error class of its own
        raise LitgenError(f"Cannot parse the tokenizer files of {source.name}: {error}") from None


class Tokenizer:
    """Text to token ids and back, exactly as the checkpoint's `tokenizer.json` says."""

    def __init__(
        self,
        checkpoint: str | os.PathLike[str] | Source,
        *,
        chat_template: str | os.PathLike[str] | None = None,
        revision: str | None = None,
    ) -> None:
        self.source = source = as_source(checkpoint, LoadOptions(revision=revision))
        self.template = ChatTemplate(source, chat_template)

        settings = source.settings("special_tokens_map.json") | {
            name: value for name, value in source.settings("tokenizer_config.json").items() if value is not None
        }
        named = {name: value.get("content") if isinstance(value, dict) else value for name, value in settings.items()}
        self._named = {
            name: value for name, value in named.items() if name.endswith("_token") and isinstance(value, str)
        }
        self._tokenizer = _read(source, settings, self._named)
        self._tokenizer.no_truncation()  # left over from training in some files
        self._tokenizer.no_padding()
        self.bos_id, self.eos_id = (self.token_to_id(self._named.get(name, "")) for name in ("bos_token", "eos_token"))
        self._added: dict[int, Any] = self._tokenizer.get_added_tokens_decoder()
        self.vocab_size: int = max(self._tokenizer.get_vocab_size(False), max(self._added, default=0) + 1)

    def token_to_id(self, token: str) -> int | None:
        return self._tokenizer.token_to_id(token) if token else None

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        if not isinstance(text, str):
            raise LitgenError(f"Only a string can be encoded, not {type(text).__name__}.")
        return _encode(self._tokenizer, text, add_special_tokens)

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
        mark, hidden = secrets.token_hex(16), []

        def hide(found: re.Match[str]) -> str:
            hidden.append(found[0])
            return f"{mark}{len(hidden) - 1}{mark}"

        messages, variables = _map_strings(
            [clean_messages(messages), variables], lambda text: self._special_pattern.sub(hide, text)
        )
        text = self.template.render(messages, self._named | variables)
        check_size(text, max_characters)
        add_special_tokens = not self.template.writes_special_tokens
        if not hidden:
            return self.encode(text, add_special_tokens=add_special_tokens)
        # The special tokens that are left are the template's own. Only they get the aliases that mean a special token.
        tokenizer, aliases, originals = self._aliased
        text = self._special_pattern.sub(lambda found: aliases[found[0]], text)
        text = re.sub(rf"{mark}(\d+){mark}", lambda found: hidden[int(found[1])], text)
        return [originals.get(token, token) for token in _encode(tokenizer, text, add_special_tokens)]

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
