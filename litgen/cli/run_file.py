"""Read a YAML run file. Text options keep their text as it is written, even `42` and `no`."""

from collections.abc import Collection
from pathlib import Path

import yaml

from litgen.cli.flags import FlagParser, Syntax
from litgen.errors import LitgenError
from litgen.source import YamlLoader, read_text
from litgen.validation import check_names

_MAX_CHARACTERS = 4 << 20
_LITERAL_SYNTAXES = (Syntax.TEXT, Syntax.TEXT_LIST, Syntax.TEXT_MAPPING)


def load_run_file(path: Path, parser: FlagParser, ignored: Collection[str]) -> dict[str, object]:
    """Return the checkpoint and the options that a file sets, in their types. Keys in `ignored` are passed over."""
    syntaxes = {"checkpoint": Syntax.TEXT} | {name: option.syntax for name, option in parser.options.items()}
    literal = [name for name, syntax in syntaxes.items() if syntax in _LITERAL_SYNTAXES]
    values = {name: value for name, value in read_run_file(path, literal).items() if name not in ignored}
    try:
        check_names(values, list(syntaxes))
        for name, value in values.items():
            if name in literal:
                _check_literal(name, value, syntaxes[name])
            else:
                values[name] = parser.convert(name, value)
    except LitgenError as error:
        raise LitgenError(f"In {path}: {error}") from None
    except RecursionError:
        raise LitgenError(f"In {path}: a value is nested too deeply.") from None
    return values


def read_run_file(path: Path, literal: Collection[str]) -> dict[str, object]:
    """Return a file's values by name. Those named in `literal` stay text."""
    text = read_text(path, _MAX_CHARACTERS)
    try:
        return _parse(YamlLoader(text), literal)
    except (ValueError, RecursionError, yaml.YAMLError) as error:
        reason = " ".join(str(error).replace('in "<unicode string>", ', "at ").split())
        raise LitgenError(f"In {path}: {reason}") from None


def _parse(loader: YamlLoader, literal: Collection[str]) -> dict[str, object]:
    root = loader.get_single_node()
    if root is None:
        return {}
    if not isinstance(root, yaml.MappingNode):
        raise LitgenError("it should hold lines such as `max_new_tokens: 50`.")
    values = {}
    for key, node in root.value:
        name = str(key.value).replace("-", "_")
        if name in values:
            raise LitgenError(f"{name} is given twice.")
        values[name] = _construct(loader, node, name=name, is_literal=name in literal)
    return values


def _construct(loader: YamlLoader, node: yaml.Node, *, name: str, is_literal: bool) -> object:
    """Build a scalar, a flat list or, for text, a flat mapping. Going no deeper keeps aliases from expanding."""

    def scalar(item: yaml.Node) -> object:
        if not isinstance(item, yaml.ScalarNode):
            raise LitgenError(f"{name} must be a value or a flat list. If it is text, put it in quotes.")
        if is_literal and not item.tag.endswith(":null"):
            return item.value
        return loader.construct_object(item)

    if isinstance(node, yaml.SequenceNode):
        return [scalar(item) for item in node.value]
    if isinstance(node, yaml.MappingNode) and is_literal:
        mapping = {str(key.value): scalar(item) for key, item in node.value}
        if len(mapping) < len(node.value):
            raise LitgenError(f"{name} has a name twice.")
        return mapping
    return scalar(node)


def _check_literal(name: str, value: object, syntax: Syntax) -> None:
    """Raise an error if text was read as a list or a mapping where the option takes none."""
    is_stray_list = isinstance(value, list) and syntax is not Syntax.TEXT_LIST
    is_stray_mapping = isinstance(value, dict) and syntax is not Syntax.TEXT_MAPPING
    if not (is_stray_list or is_stray_mapping):
        return
    if syntax is Syntax.TEXT_MAPPING:
        raise LitgenError(f"{name} must be lines of `name: checkpoint`.")
    raise LitgenError(f"{name} must be text. Put it in quotes.")
