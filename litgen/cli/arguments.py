"""Flags and run files, made from the fields and docstrings of option dataclasses."""

import argparse
import os
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, NoReturn

import docstring_parser
import yaml
from jsonargparse import ArgumentParser

from litgen.cli.run_file import read_run_file
from litgen.errors import LitgenError
from litgen.options import names_of, pick
from litgen.source.remote import is_url, without_secrets
from litgen.validation import check_names

_CHECKPOINTS = ("checkpoint", "output", "model_config", "tokenizer", "merge_adapter", "adapters")
_TEXT_TYPES = (str, str | None, str | os.PathLike[str] | None, str | Mapping[str, Any] | None)
_TEXTS, _COUNTS = Sequence[str], Sequence[int] | None
_NAMED = Mapping[str, str | os.PathLike[str]] | None


@dataclass(frozen=True)
class _Option:
    kind: Any
    default: Any
    help: str
    group: str


class _Parser(ArgumentParser):
    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        raise LitgenError(" ".join(message.split("Errors:")[0].split()).replace('Parser key "', 'Bad value for "'))


def _options_of(groups: Sequence[type], defaults: Mapping[str, Any]) -> dict[str, _Option]:
    options = {}
    for group in groups:
        described = docstring_parser.parse(group.__doc__ or "", docstring_parser.DocstringStyle.GOOGLE)
        helps = {entry.arg_name: entry.description or "" for entry in described.params}
        for field in fields(group):
            default = defaults.get(field.name, field.default)
            kind = field.type
            text = helps[field.name]
            if kind == bool | None:
                kind = bool
                text += " (default: on, where the model supports it)"
            options[field.name] = _Option(kind, default, text, described.short_description or "")
    return options


def _build_parser(command: str, options: Mapping[str, _Option]) -> ArgumentParser:
    usage = f"litgen {command} CHECKPOINT [options]"
    parser = _Parser(usage=usage, add_help=False, formatter_class=argparse.HelpFormatter)
    parser.add_argument("checkpoint", type=str, nargs="?", help="A Hub id, a folder, a weights file in one, or a URL.")
    parser.add_argument("-h", "--help", action="store_true", help="Show this help.")
    parser.add_argument(
        "--config", type=str, action="append", metavar="FILE", help="A YAML file of these options. Flags beat it."
    )
    parser.add_argument("--print_config", action="store_true", help="Print all options as such a file, and stop.")
    groups = {
        title: parser.add_argument_group(title.rstrip("."))
        for title in dict.fromkeys(o.group for o in options.values())
    }
    for name, option in options.items():
        text = option.help + ("" if option.default in (None, ()) else f" (default: {option.default})")
        if option.kind in (_TEXTS, _NAMED):
            shape: dict[str, Any] = {"nargs": "+", "action": "extend"}
        else:  # free text must be a plain `str`, or it is parsed as YAML
            shape = {"type": str if option.kind in _TEXT_TYPES else option.kind}
        metavar = "[true|false]" if option.kind is bool else "X"
        groups[option.group].add_argument(f"--{name}", help=text.replace("%", "%%"), metavar=metavar, **shape)
    return parser


def _as_list(value: Any) -> Any:
    """Lets `10,20` stand for `[10, 20]`."""
    return f"[{value}]" if re.fullmatch(r"\d[\d, ]*", str(value)) else value


def _by_name(flag: str, words: Sequence[str]) -> dict[str, str]:
    """From `name=value` words, or a mapping such as `{name: value}`."""
    pairs: list[Any] = []
    for word in words:
        try:
            pairs += yaml.load(word, yaml.BaseLoader).items() if word.startswith("{") else [word.split("=", 1)]
        except (yaml.YAMLError, AttributeError, RecursionError):
            pairs.append([word])
    if any(len(pair) != 2 for pair in pairs) or len(dict(pairs)) < len(pairs):
        raise LitgenError(f"--{flag} takes NAME=CHECKPOINT, with a different name for each, not {' '.join(words)}.")
    return dict(pairs)


def _spelt_out(arguments: Sequence[str], options: Mapping[str, _Option]) -> Iterator[str]:
    """Each flag as `--name=value`, so that a value may start with a hyphen and a switch need not have one."""
    words = list(reversed(arguments))
    while words:
        word = words.pop()
        flag, equals, value = word.partition("=")
        name = flag[2:].replace("-", "_")
        if not word.startswith("--") or name in ("help", "print_config", "config"):
            yield f"--{name}{equals}{value}" if word.startswith("--") else word
            continue
        if name.startswith("no_") and name[3:] in options and options[name[3:]].kind is bool and not equals:
            name, equals, value = name[3:], "=", "false"
        if name == "checkpoint_dir" and name not in options:
            raise LitgenError("The checkpoint takes no flag. Put it first, after the command.")
        check_names([name], list(options))
        kind = options[name].kind
        if not equals and kind is bool:
            value = words.pop() if words and words[-1].lower() in ("true", "false") else "true"
        elif not equals:
            if not words or words[-1].partition("=")[0].replace("-", "_") in (f"__{known}" for known in options):
                raise LitgenError(f"{flag} needs a value.")
            value = words.pop()
        yield f"--{name}={_as_list(value) if kind == _COUNTS else value}"
        while kind in (_TEXTS, _NAMED) and not equals and words and not re.match(r"--?[a-z]", words[-1]):
            yield f"--{name}={words.pop()}"


def _from_file(
    path: Path, parser: ArgumentParser, options: Mapping[str, _Option], passed_over: Collection[str]
) -> dict[str, Any]:
    literal = {name for name, option in options.items() if option.kind in (*_TEXT_TYPES, _TEXTS, _NAMED)} | {
        "checkpoint"
    }
    values = {name: value for name, value in read_run_file(path, literal).items() if name not in passed_over}
    try:
        check_names(list(values), ["checkpoint", *options])
        for name, value in values.items():
            if value is None and name in options and options[name].default is None:
                continue
            if name not in literal:
                value = _as_list(value) if options[name].kind == _COUNTS else value
                values[name] = parser.parse_object({name: value}, defaults=False).get(name)
            elif isinstance(value, list | dict):
                kind = None if name == "checkpoint" else options[name].kind
                if kind != (_TEXTS if isinstance(value, list) else _NAMED):
                    wanted = "lines of `name: checkpoint`" if kind == _NAMED else "text. Put it in quotes"
                    raise LitgenError(f"{name} must be {wanted}.")
    except LitgenError as error:
        raise LitgenError(f"In {path}: {error}") from None
    except RecursionError:
        raise LitgenError(f"In {path}: a value is nested too deeply.") from None
    return values


def _shown(name: str, value: Any) -> Any:
    """With no password or signature in a URL."""
    if isinstance(value, dict):
        return {key: _shown(name, item) for key, item in value.items()}
    return without_secrets(value) if name in _CHECKPOINTS and is_url(value) else value


def parse(
    command: str,
    description: str,
    groups: Sequence[type],
    defaults: Mapping[str, Any],
    arguments: Sequence[str],
    others: Sequence[type] = (),
    left_out: Collection[str] = (),
) -> dict[str, Any] | None:
    """A value for each option: its flag's, else the run file's, else the default; and which were `given`.

    `None` if there is nothing to run. A run file may also hold the options of `others`, which are passed over.
    """
    options = {name: option for name, option in _options_of(groups, defaults).items() if name not in left_out}
    parser = _build_parser(command, options)
    if arguments[:1] in (["-h"], ["--help"]):
        flags: dict[str, Any] = {"help": True}
    else:
        try:
            flags = parser.parse_args(list(_spelt_out(arguments, options)), defaults=False).as_dict()
        except RecursionError:
            raise LitgenError("The value of a flag is nested too deeply.") from None
    if flags.pop("help", False):
        print(f"{description.strip()}\n\n{parser.format_help()}", end="")
        return None

    flags |= {name: _by_name(name, flags[name]) for name, o in options.items() if o.kind == _NAMED and name in flags}
    values: dict[str, Any] = {}
    for path in flags.pop("config", None) or ():
        values |= _from_file(Path(path).expanduser(), parser, options, set(names_of(*others)) - set(options))
    only_print = flags.pop("print_config", False)
    values |= {name: value for name, value in flags.items() if name != "checkpoint" or value is not None}
    given = set(values)
    values = {"checkpoint": None} | {name: option.default for name, option in options.items()} | values
    for group in groups:
        checked: Any = pick(group, values)  # before anything slow is imported or fetched
        values |= {name: getattr(checked, name) for name in names_of(group) if name in options}
    if only_print:
        print(
            yaml.safe_dump(
                {name: _shown(name, value) for name, value in values.items()}, sort_keys=False, allow_unicode=True
            ),
            end="",
        )
        return None
    if values["checkpoint"] is None:
        raise LitgenError(f"No checkpoint is given. Put it first: litgen {command} CHECKPOINT [options]")
    return values | {"given": given}
