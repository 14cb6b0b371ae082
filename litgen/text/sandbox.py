"""The Jinja environment in which chat templates run. It has what transformers gives them, and no more."""

import json
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import Template, ext, nodes, sandbox, utils
from jinja2.parser import Parser

from litgen.errors import LitgenError


class _Generation(ext.Extension):
    """`{% generation %}` marks the assistant's text for training. Here it only opens a scope."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


class _DictFactory:
    """Stands in for `dict`, so that a template cannot call the type's unbound, mutating methods."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> dict[object, object]:
        return dict(*args, **kwargs)

    def fromkeys(self, keys: list[object], value: object = None) -> dict[object, object]:
        return dict.fromkeys(keys, value)


class _Namespace(utils.Namespace):
    """Refuses names such as `__html__`, which Python or Jinja would call from outside the sandbox."""

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        super().__init__()
        for name, value in dict(*args, **kwargs).items():
            self[name] = value

    def __setitem__(self, name: str, value: object) -> None:
        if str(name).startswith("_"):
            raise sandbox.SecurityError(f"a namespace's attribute cannot start with an underscore, as {name!r} does")
        super().__setitem__(name, value)


def _raise_exception(message: str) -> NoReturn:
    raise LitgenError(message)


def _strftime_now(format: str) -> str:
    return datetime.now().strftime(format)


def _to_json(
    value: object,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def compile_template(text: str) -> Template:
    environment = sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[ext.loopcontrols, _Generation]
    )
    environment.filters["tojson"] = _to_json
    environment.globals.update(
        raise_exception=_raise_exception, strftime_now=_strftime_now, dict=_DictFactory(), namespace=_Namespace
    )
    try:
        return environment.from_string(text)
    except Exception as error:  # Jinja's own, or Python's for what Jinja makes of it
        raise LitgenError(f"The chat template cannot be compiled: {error}") from None
