"""The tokens that the files beside a vocabulary declare, with the precedence that transformers gives those files."""

import logging
from dataclasses import dataclass, field

from tokenizers import AddedToken, Tokenizer

from litgen.source import Source

TOKEN_LISTS = ("additional_special_tokens", "extra_special_tokens")
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def _token(stored: object, **overrides: bool) -> AddedToken | None:
    """Read a token that is stored as text, or as its content and flags."""
    if isinstance(stored, str):
        stored = {"content": stored}
    if not isinstance(stored, dict) or not stored.get("content"):
        return None
    flags = {name: stored[name] for name in _FLAGS if name in stored}
    return AddedToken(stored["content"], **flags | overrides)


@dataclass
class DeclaredTokens:
    named: dict[str, AddedToken | None] = field(default_factory=dict)  # a null cancels the class's default
    extra: list[AddedToken] = field(default_factory=list)
    added: dict[int, AddedToken] = field(default_factory=dict)

    @classmethod
    def read(cls, source: Source) -> "DeclaredTokens":
        declared = cls()
        settings = source.settings("tokenizer_config.json")
        declared._take_special_tokens(settings)
        if "added_tokens_decoder" in settings:  # it supersedes the two older files
            for index, stored in (settings["added_tokens_decoder"] or {}).items():
                token = _token(stored)
                if token:
                    declared.added[int(index)] = token
            return declared

        declared._take_special_tokens(source.settings("special_tokens_map.json"))
        special = {token.content for token in declared._special_tokens()}
        for content, index in source.settings("added_tokens.json").items():
            declared.added[int(index)] = AddedToken(content, special=content in special)
        return declared

    def _take_special_tokens(self, settings: dict[str, object]) -> None:
        for name, stored in settings.items():
            if name.endswith("_token") and not isinstance(stored, bool):
                self.named[name] = _token(stored, special=True)
            elif name in TOKEN_LISTS and isinstance(stored, dict):
                self.named |= {key: _token(value, special=True) for key, value in stored.items()}
            elif name in TOKEN_LISTS and isinstance(stored, list):
                self.extra += filter(None, (_token(value, special=True) for value in stored))

    def _special_tokens(self) -> list[AddedToken]:
        """List the special tokens in the order in which transformers numbers those that are new."""
        standard = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
        names = dict.fromkeys([*standard, *self.named])
        return [*filter(None, map(self.named.get, names)), *self.extra]

    def names(self) -> dict[str, str]:
        """Map names such as `eos_token` to their text."""
        return {name: token.content for name, token in self.named.items() if token}

    def add_to(self, backend: Tokenizer, *, override: bool) -> None:
        """Add the tokens that `backend` lacks. With `override`, declared flags replace those of the ones it has."""
        present = {token.content: token for token in backend.get_added_tokens_decoder().values()}
        wanted = dict(present)
        for _, token in sorted(self.added.items()):
            if override or token.content not in present:
                wanted[token.content] = token
        for token in self._special_tokens():
            wanted.setdefault(token.content, token)
        for content in self.names().values():
            flags = {name: getattr(wanted[content], name) for name in _FLAGS}
            wanted[content] = AddedToken(content, **flags | {"special": True})
        changed = [token for content, token in wanted.items() if repr(token) != repr(present.get(content))]
        if changed:
            backend.add_tokens(changed)

        for index, token in sorted(self.added.items()):
            actual = backend.token_to_id(token.content)
            if actual != index:
                logging.getLogger("litgen").warning(
                    f"The tokenizer's files list {token.content!r} as token {index}, but transformers reads it as "
                    f"{actual}, and so does litgen."
                )
                break
