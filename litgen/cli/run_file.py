"""Read a YAML run file."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

import yaml

from litgen.errors import LitgenError
from litgen.source import YamlLoader, read_text

_MAX_CHARACTERS = 4 << 20


def _value(loader: YamlLoader, node: yaml.Node, name: str, literal: bool, *, nested: bool = False) -> Any:
    if isinstance(node, yaml.SequenceNode) and not nested:
        return [_value(loader, item, name, literal, nested=True) for item in node.value]
    if isinstance(node, yaml.MappingNode) and literal and not nested:
        named = {str(key.value): _value(loader, item, name, literal, nested=True) for key, item in node.value}
        if len(named) < len(node.value):
            raise LitgenError(f"{name} has a name twice.")
        return named
    if not isinstance(node, yaml.ScalarNode):
        raise LitgenError(f"{name} must be a value or a flat list. If it is text, put it in quotes.")
    return node.value if literal and not node.tag.endswith(":null") else loader.construct_object(node)


def read_run_file(path: Path, literal: Collection[str]) -> dict[str, Any]:
    """The values by name. Those named in `literal` stay text, even `42` and `no`."""
    text, values = read_text(path, _MAX_CHARACTERS), {}
    try:
        loader = YamlLoader(text)
        root = loader.get_single_node()
        if root is not None and not isinstance(root, yaml.MappingNode):
            raise LitgenError("it should hold lines such as `max_new_tokens: 50`.")
        for key, node in root.value if root else ():
            name = str(key.value).replace("-", "_")
            if name in values:
                raise LitgenError(f"{name} is given twice.")
            values[name] = _value(loader, node, name, name in literal)
    except (ValueError, RecursionError, yaml.YAMLError) as error:
        reason = " ".join(str(error).replace('in "<unicode string>", ', "at ").split())
        raise LitgenError(f"In {path}: {reason}") from None
    return values
