"""Build a command's option dataclasses from its flags, its run files and its defaults, in that order of precedence.

A group is a dataclass of options, such as `SamplingParams`, or a dataclass of such groups, such as `LLMOptions`.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from litgen.cli.flags import FlagParser, Option, options_of
from litgen.cli.run_file import load_run_file
from litgen.errors import LitgenError
from litgen.source.remote import is_url, without_secrets

_MAY_HOLD_URLS = ("checkpoint", "output", "model_config", "tokenizer", "merge_adapter", "adapters")


class Arguments(NamedTuple):
    checkpoint: str
    groups: list[object]  # an instance of each group, in order


def parse(
    command: str,
    description: str,
    groups: Sequence[type],
    defaults: Mapping[str, object],
    argv: Sequence[str],
    *,
    left_out: Collection[str] = (),
    ignored_in_files: Collection[str] = (),
) -> Arguments | None:
    """Parse and check a command line, before anything slow is imported or fetched.

    Args:
        command: The command's name.
        description: The text that opens its help.
        groups: The dataclasses whose fields are its options.
        defaults: Values that take the place of those dataclasses' own defaults.
        argv: The words after the command.
        left_out: Fields that are not options of this command, and so keep their defaults.
        ignored_in_files: Names that a run file may hold even if they are not options of this command.

    Returns:
        The arguments, or `None` if the line asked only for the help or the config, which has then been printed.
    """
    options = _options(groups, defaults, left_out)
    parser = FlagParser(command, options)
    if argv and argv[0] in ("-h", "--help"):  # whatever mistakes follow
        argv = argv[:1]
    flags = parser.parse(argv)
    if flags.pop("help", False):
        print(f"{description.strip()}\n\n{parser.format_help()}", end="")
        return None
    only_print = flags.pop("print_config", False)
    run_files = flags.pop("config", None) or ()

    values: dict[str, Any] = {name: option.default for name, option in options.items()}
    ignored = set(ignored_in_files) - set(options)
    for path in run_files:
        values |= load_run_file(Path(path).expanduser(), parser, ignored)
    values |= flags
    checkpoint = values.pop("checkpoint", None)
    instances = [_instantiate(group, values) for group in groups]

    if only_print:
        _print_config(checkpoint, instances, options)
        return None
    if checkpoint is None:
        raise LitgenError(f"No checkpoint is given. Put it first: litgen {command} CHECKPOINT [options]")
    return Arguments(checkpoint, instances)


def option_names(*groups: type) -> list[str]:
    """List the options in these groups."""
    return [field.name for group in _flatten(groups) for field in fields(group)]


def _subgroups(group: type) -> dict[str, type]:
    """Return the groups that a group consists of, by field. A plain group of options has none."""
    types = {field.name: field.type for field in fields(group)}
    return {name: kind for name, kind in types.items() if isinstance(kind, type) and is_dataclass(kind)}


def _flatten(groups: Sequence[type]) -> Iterator[type]:
    for group in groups:
        yield from _subgroups(group).values() or [group]


def _options(groups: Sequence[type], defaults: Mapping[str, object], left_out: Collection[str]) -> dict[str, Option]:
    options: dict[str, Option] = {}
    for group in _flatten(groups):
        options |= options_of(group, defaults)
    return {name: option for name, option in options.items() if name not in left_out}


def _instantiate(group: type, values: Mapping[str, object]) -> object:
    """Build a group from the values that are its own. The dataclass checks them."""
    subgroups = _subgroups(group)
    if subgroups:
        return group(**{name: _instantiate(subgroup, values) for name, subgroup in subgroups.items()})
    return group(**{name: values[name] for name in option_names(group) if name in values})


def _values_of(instance: object) -> Iterator[tuple[str, object]]:
    """Yield the name and value of each option in a group's instance."""
    for name, value in vars(instance).items():
        if is_dataclass(value):
            yield from _values_of(value)
        else:
            yield name, value


def _print_config(checkpoint: str | None, instances: Sequence[object], names: Collection[str]) -> None:
    """Print the checked values as a run file."""
    config: dict[str, object] = {"checkpoint": checkpoint}
    for instance in instances:
        config |= {name: value for name, value in _values_of(instance) if name in names}
    for name in _MAY_HOLD_URLS:
        if name in config:
            config[name] = _redacted(config[name])
    print(yaml.safe_dump(config, sort_keys=False, allow_unicode=True), end="")


def _redacted(value: object) -> object:
    """Remove any password or signature from a URL, or from each URL in a mapping."""
    if isinstance(value, dict):
        return {key: _redacted(item) for key, item in value.items()}
    if isinstance(value, str) and is_url(value):
        return without_secrets(value)
    return value
