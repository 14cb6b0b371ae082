"""Text and settings from a local file."""

import json
import re
from pathlib import Path
from typing import Any

import yaml

from litgen.errors import LitgenError

Settings = dict[str, Any]  # a JSON or YAML mapping from outside; its reader checks the values that it uses

_MAX_EXPANDED_CHARACTERS = 1 << 24


class YamlLoader(yaml.SafeLoader):
    """Reads `1e-5` as a number and `010` as ten, as YAML 1.2 does. Bad values are a `ValueError`."""

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._sizes: dict[yaml.Node, int] = {}  # in characters, with every alias written out

    def compose_node(self, parent: yaml.Node | None, index: yaml.Node | int | None) -> yaml.Node:
        """Refuse aliases that make a few lines stand for a huge value."""
        is_alias = self.check_event(yaml.AliasEvent)
        node = super().compose_node(parent, index)
        assert node is not None
        if is_alias:
            if node not in self._sizes:
                raise ValueError("a value contains itself")
            return node
        if isinstance(node, yaml.ScalarNode):
            size = len(node.value)
        elif isinstance(node, yaml.MappingNode):
            size = sum(self._sizes[key] + self._sizes[value] for key, value in node.value)
        else:
            size = sum(self._sizes[item] for item in node.value)
        if size > _MAX_EXPANDED_CHARACTERS:
            raise ValueError(f"with its aliases written out, it is longer than {_MAX_EXPANDED_CHARACTERS} characters")
        self._sizes[node] = size + 1
        return node

    def construct_object(self, node: yaml.Node, deep: bool = False) -> object:
        try:
            return super().construct_object(node, deep)
        except (AttributeError, LookupError, OverflowError, TypeError):  # PyYAML takes a tag such as `!!bool` on trust
            kind = node.tag.rpartition(":")[2]
            raise ValueError(f"the value on line {node.start_mark.line + 1} is not a valid {kind}") from None

    def construct_integer(self, node: yaml.ScalarNode) -> int:
        if node.value.lstrip("+-").isdecimal():
            return int(node.value)
        return self.construct_yaml_int(node)


YamlLoader.add_constructor("tag:yaml.org,2002:int", YamlLoader.construct_integer)
YamlLoader.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"[-+]?[\d.]+[eE][-+]?\d+$"), "+-.0123456789")


def read_text(path: Path, max_characters: int = 1 << 28) -> str:
    """Read a UTF-8 file, without any byte-order mark."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(max_characters + 1)
    except UnicodeDecodeError as error:
        raise LitgenError(
            f"{path} is not UTF-8 text ({error.reason} at byte {error.start}). Save it as UTF-8."
        ) from None
    except OSError as error:
        raise LitgenError(f"Cannot read {path}: {error.strerror}.") from None
    if len(text) > max_characters:
        raise LitgenError(f"{path} is longer than the limit of {max_characters} characters.")
    return text


def read_settings(path: Path) -> Settings:
    """Read a JSON or YAML file that holds a mapping."""
    text = read_text(path)
    try:
        settings = json.loads(text) if path.suffix == ".json" else yaml.load(text, YamlLoader)
    except (ValueError, RecursionError, yaml.YAMLError) as error:
        raise LitgenError(f"Cannot parse {path}: {' '.join(str(error).split())}") from None
    if not isinstance(settings, dict):
        raise LitgenError(f"{path} should hold names with their values.")
    return settings
