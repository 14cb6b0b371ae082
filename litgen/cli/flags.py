"""Make flags from the fields and docstrings of option dataclasses, and parse them.

jsonargparse converts and checks the values. The words are normalised first, since it would read free text as YAML,
take a value that starts with a hyphen for a flag, and let a switch swallow the checkpoint after it.
"""

import argparse
import os
import re
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from enum import Enum, auto
from typing import Any, NoReturn

import docstring_parser
import yaml
from jsonargparse import ArgumentParser

from litgen.errors import LitgenError
from litgen.validation import check_names

_BUILT_IN_FLAGS = ("help", "config", "print_config")


class Syntax(Enum):
    """How an option's value is written."""

    SWITCH = auto()  # --name, --no-name or --name false
    TEXT = auto()  # taken literally
    TEXT_LIST = auto()  # several words, each taken literally
    TEXT_MAPPING = auto()  # several NAME=VALUE words
    INT_LIST = auto()  # 10,20 or [10, 20]
    YAML = auto()  # whatever jsonargparse reads as the option's type


_SYNTAX_BY_TYPE: dict[object, Syntax] = {
    bool: Syntax.SWITCH,
    bool | None: Syntax.SWITCH,
    str: Syntax.TEXT,
    str | None: Syntax.TEXT,
    str | os.PathLike[str] | None: Syntax.TEXT,
    str | Mapping[str, Any] | None: Syntax.TEXT,
    Sequence[str]: Syntax.TEXT_LIST,
    Mapping[str, str | os.PathLike[str]] | None: Syntax.TEXT_MAPPING,
    Sequence[int] | None: Syntax.INT_LIST,
}


@dataclass(frozen=True, kw_only=True)
class Option:
    """A field of an option dataclass, as a flag and as a key in run files."""

    annotation: object
    default: object
    description: str
    section: str  # its heading in the help

    @property
    def syntax(self) -> Syntax:
        return _SYNTAX_BY_TYPE.get(self.annotation, Syntax.YAML)

    @property
    def help(self) -> str:
        if self.default in (None, ()):
            return self.description
        return f"{self.description} (default: {self.default})"


def options_of(group: type, defaults: Mapping[str, object]) -> dict[str, Option]:
    """Describe the fields of a dataclass. `defaults` take the place of its own."""
    docstring = docstring_parser.parse(group.__doc__ or "", docstring_parser.DocstringStyle.GOOGLE)
    descriptions = {param.arg_name: param.description or "" for param in docstring.params}
    section = (docstring.short_description or "").rstrip(".")
    return {
        field.name: Option(
            annotation=field.type,
            default=defaults.get(field.name, field.default),
            description=descriptions[field.name],
            section=section,
        )
        for field in fields(group)
    }


class _RaisingParser(ArgumentParser):
    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        """Raise the message as one line, without the usage or the attempt at each member of a union."""
        summary = " ".join(message.partition("Errors:")[0].split())
        raise LitgenError(summary.replace('Parser key "', 'Bad value for "'))


class FlagParser:
    """Parses the flags of one command."""

    def __init__(self, command: str, options: Mapping[str, Option]) -> None:
        self.options = options
        self._parser = _build_parser(command, options)

    def format_help(self) -> str:
        return self._parser.format_help()

    def parse(self, argv: Sequence[str]) -> dict[str, Any]:
        """Return the value of each flag that is given, and the checkpoint if that is."""
        try:
            values = self._parser.parse_args(list(self._normalize_argv(argv)), defaults=False).as_dict()
        except RecursionError:
            raise LitgenError("The value of a flag is nested too deeply.") from None
        if values.get("checkpoint") is None:
            values.pop("checkpoint", None)
        for name, option in self.options.items():
            if option.syntax is Syntax.TEXT_MAPPING and name in values:
                values[name] = _parse_mapping(name, values[name])
        return values

    def convert(self, name: str, value: object) -> object:
        """Convert a value from a run file to its option's type, as a flag's would be."""
        if self.options[name].syntax is Syntax.INT_LIST:
            value = _bracketed(value)
        return self._parser.parse_object({name: value}, defaults=False).get(name)

    def _normalize_argv(self, argv: Sequence[str]) -> Iterator[str]:
        """Rewrite each option's flag as one word, `--name=value`."""
        words = deque(argv)
        while words:
            word = words.popleft()
            if not word.startswith("--"):
                yield word
                continue

            flag, equals, value = word.partition("=")
            name = _flag_name(flag)
            if name in _BUILT_IN_FLAGS:
                yield f"--{name}{equals}{value}"
                continue
            if not equals and name.startswith("no_") and self._is_switch(name.removeprefix("no_")):
                yield f"--{name.removeprefix('no_')}=false"
                continue

            self._check_name(name)
            values = [value] if equals else self._take_values(flag, words)
            for value in values:
                if self.options[name].syntax is Syntax.INT_LIST:
                    yield f"--{name}={_bracketed(value)}"
                else:
                    yield f"--{name}={value}"

    def _take_values(self, flag: str, words: deque[str]) -> list[str]:
        """Take the words that belong to a flag from the front of those after it."""
        syntax = self.options[_flag_name(flag)].syntax
        if syntax is Syntax.SWITCH:
            if words and words[0].lower() in ("true", "false"):
                return [words.popleft()]
            return ["true"]

        if not words or self._is_flag(words[0]):
            raise LitgenError(f"{flag} needs a value.")
        values = [words.popleft()]
        if syntax in (Syntax.TEXT_LIST, Syntax.TEXT_MAPPING):
            while words and not re.match(r"--?[a-z]", words[0]):
                values.append(words.popleft())
        return values

    def _check_name(self, name: str) -> None:
        if name == "checkpoint_dir" and name not in self.options:  # LitGPT's name for it
            raise LitgenError("The checkpoint takes no flag. Put it first, after the command.")
        check_names([name], list(self.options))

    def _is_switch(self, name: str) -> bool:
        return name in self.options and self.options[name].syntax is Syntax.SWITCH

    def _is_flag(self, word: str) -> bool:
        return word.startswith("--") and _flag_name(word) in self.options


def _build_parser(command: str, options: Mapping[str, Option]) -> ArgumentParser:
    usage = f"litgen {command} CHECKPOINT [options]"
    parser = _RaisingParser(usage=usage, add_help=False, formatter_class=argparse.HelpFormatter)
    parser.add_argument(
        "checkpoint",
        type=str,
        nargs="?",
        help="A Hub id, a folder, a weights or GGUF file in one, or a URL. org/repo:Q4_K_M chooses a GGUF variant.",
    )
    parser.add_argument("-h", "--help", action="store_true", help="Show this help.")
    parser.add_argument(
        "--config", type=str, action="append", metavar="FILE", help="A YAML file of these options. Flags beat it."
    )
    parser.add_argument("--print_config", action="store_true", help="Print all options as such a file, and stop.")

    sections = {}
    for name, option in options.items():
        if option.section not in sections:
            sections[option.section] = parser.add_argument_group(option.section)
        sections[option.section].add_argument(f"--{name}", help=option.help.replace("%", "%%"), **_settings(option))
    return parser


def _settings(option: Option) -> dict[str, Any]:
    """Return the keywords of `add_argument` that give an option its syntax."""
    match option.syntax:
        case Syntax.SWITCH:
            return {"type": option.annotation, "metavar": "[true|false]"}
        case Syntax.TEXT:
            return {"type": str, "metavar": "X"}  # any other type is parsed as YAML
        case Syntax.TEXT_LIST | Syntax.TEXT_MAPPING:
            return {"nargs": "+", "action": "extend", "metavar": "X"}
        case _:
            return {"type": option.annotation, "metavar": "X"}


def _flag_name(word: str) -> str:
    """Return `max_new_tokens` for `--max-new-tokens=5`."""
    return word.partition("=")[0].removeprefix("--").replace("-", "_")


def _bracketed(value: object) -> object:
    """Turn `10,20` into `[10,20]`, which is YAML. Return anything else as it is."""
    if re.fullmatch(r"\d[\d, ]*", str(value)):
        return f"[{value}]"
    return value


def _parse_mapping(name: str, words: Sequence[str]) -> dict[str, str]:
    """Parse words that are each `key=value`, or a YAML mapping such as `{key: value}`."""
    error = LitgenError(f"--{name} takes NAME=CHECKPOINT, with a different name for each, not {' '.join(words)}.")
    pairs: list[tuple[str, str]] = []
    for word in words:
        if word.startswith("{"):
            try:
                pairs += yaml.load(word, yaml.BaseLoader).items()
            except (yaml.YAMLError, AttributeError, RecursionError):
                raise error from None
        else:
            key, equals, value = word.partition("=")
            if not equals:
                raise error
            pairs.append((key, value))
    mapping = dict(pairs)
    if len(mapping) < len(pairs):
        raise error
    return mapping
