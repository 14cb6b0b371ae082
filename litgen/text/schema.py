"""Turn a JSON schema into a rule for llguidance, refusing what it cannot enforce or safely compile."""

import json
import math
import re
from collections.abc import Iterator
from decimal import ROUND_CEILING, Context, Decimal
from typing import Any, NoReturn
from urllib.parse import unquote

from litgen.errors import LitgenError

Schema = dict[str, Any]

MAX_REFERENCE_DEPTH = 256  # llguidance recurses on the native stack, once for each subschema
MAX_PATTERN_CHARACTERS = 4000  # its lexer's fuel does not bound the time that a longer one takes
_MAX_FORCED_CHARACTERS = 200_000
_EXACT_DIGITS = Context(prec=15, rounding=ROUND_CEILING)  # llguidance may misread a number with more
_NEAREST_TO_ZERO = 1e-22  # or with a lower exponent

# Fixed spacing, because a small model that may choose can pad for ever.
_SPACING = {"item_separator": ", ", "key_separator": ": ", "whitespace_flexible": False}
_SHORT_ESCAPES = 'nrbtf\\"'
_NEEDS_UNICODE_ESCAPE = re.compile(r"[\x00-\x07\x0b\x0e-\x1f\x7f]")

_HOLD_SCHEMAS = ("items", "prefixItems", "additionalItems", "additionalProperties", "allOf", "anyOf", "oneOf")
_HOLD_SCHEMAS_BY_NAME = ("properties", "patternProperties")


def _refuse(reason: str) -> NoReturn:
    raise LitgenError(f"The json_schema is not supported: {reason}.")


def _exact_integer(digits: str) -> int:
    if abs(int(digits)) > 2**53:  # llguidance would round it
        _refuse(f"{digits:.30} is larger than 2**53")
    return int(digits)


def _count(schema: Schema, keyword: str) -> float:
    """Read a keyword such as `minItems`. llguidance reports one of the wrong type."""
    value = schema.get(keyword)
    return value if isinstance(value, int | float) else 0


def _members(schema: Schema, keyword: str) -> Schema:
    value = schema.get(keyword)
    return value if isinstance(value, dict) else {}


def _nested_values(value: object) -> Iterator[object]:
    """Yield a JSON value, and every key and value inside it."""
    yield value
    if isinstance(value, dict):
        value = [*value, *value.values()]
    if isinstance(value, list):
        for item in value:
            yield from _nested_values(item)


class _Subschemas:
    """All the schemas that an answer can reach, through keywords and references."""

    def __init__(self, root: Schema) -> None:
        self._root = root
        self._named: dict[str, list[Schema]] = {}  # by `$id` or anchor
        for value in _nested_values(root):
            if isinstance(value, dict):
                self._add_names(value)
        self.found: list[Schema] = []
        self._depths: dict[int, int] = {}
        self._sizes: dict[int, float] = {}
        self._visit(root, 1)

    @property
    def expanded_size(self) -> float:
        """An upper bound on the characters with every reference and `minItems` written out. Recursion is infinite."""
        repeats = math.prod(max(float(_count(schema, "minItems")), 1.0) for schema in self.found)
        return self._sizes[id(self._root)] * repeats

    def _add_names(self, schema: Schema) -> None:
        for keyword in ("$id", "id", "$anchor", "$dynamicAnchor"):
            name = schema.get(keyword)
            if isinstance(name, str):
                self._named.setdefault(name.strip("#").rpartition("/")[2], []).append(schema)

    def _targets(self, reference: str) -> Iterator[object]:
        """Yield all that a reference may mean. An `$id` changes the base, so each one is tried."""
        address, _, fragment = reference.partition("#")
        if fragment and not fragment.startswith("/"):
            yield from self._named.get(fragment, ())
            return
        if address:
            bases = self._named.get(address.rpartition("/")[2], [])
        elif fragment:
            bases = [self._root, *(schema for schemas in self._named.values() for schema in schemas)]
        else:
            bases = [self._root]
        steps = [step.replace("~1", "/").replace("~0", "~") for step in unquote(fragment).split("/")[1:]]
        for base in bases:
            target: Any = base  # any JSON value; a step that does not suit it raises
            try:
                for step in steps:
                    target = target[int(step) if isinstance(target, list) else step]
            except (LookupError, TypeError, ValueError):
                continue  # llguidance reports a reference that leads nowhere
            yield target

    def _children(self, schema: Schema) -> list[Schema]:
        children: list[object] = []
        for keyword in _HOLD_SCHEMAS:
            value = schema.get(keyword)
            children += value if isinstance(value, list) else [value]
        for keyword in _HOLD_SCHEMAS_BY_NAME:
            children += _members(schema, keyword).values()
        if isinstance(schema.get("$ref"), str):
            children += self._targets(schema["$ref"])
        return [child for child in children if isinstance(child, dict)]

    def _visit(self, schema: Schema, level: int) -> None:
        key = id(schema)
        if level + self._depths.get(key, 0) > MAX_REFERENCE_DEPTH:
            _refuse(f"through its $ref chains, it is nested more than {MAX_REFERENCE_DEPTH} deep")
        if key in self._depths:
            return
        self.found.append(schema)
        # A reference back to this schema sees these values, so recursion adds no depth.
        self._depths[key] = 0
        self._sizes[key] = math.inf
        children = self._children(schema)
        for child in children:
            self._visit(child, level + 1)
        self._depths[key] = max((self._depths[id(child)] + 1 for child in children), default=0)
        self._sizes[key] = float(len(repr(_literals(schema)))) + sum(self._sizes[id(child)] for child in children)


def _literals(schema: Schema) -> list[object]:
    """List the values and names that a schema puts in an answer."""
    return [schema.get("const"), schema.get("enum"), schema.get("required"), list(_members(schema, "properties"))]


def _takes_unlisted_keys(schema: Schema) -> bool:
    return schema.get("additionalProperties") is not False or bool(schema.get("patternProperties"))


def _check_min_properties(schema: Schema) -> None:
    """A grammar cannot remember the keys that the model chose, so two of them may be the same."""
    required = schema.get("required")
    num_required = len(set(map(str, required))) if isinstance(required, list) else 0
    if _count(schema, "minProperties") > num_required + 1 and _takes_unlisted_keys(schema):
        _refuse("minProperties can be at most one more than the number of required properties, as a key could repeat")


def _check_patterns(schema: Schema) -> None:
    for pattern in (schema.get("pattern"), *_members(schema, "patternProperties")):
        if isinstance(pattern, str) and len(pattern) > MAX_PATTERN_CHARACTERS:
            _refuse(f"a pattern is longer than {MAX_PATTERN_CHARACTERS} characters")


def _check_constants(schema: Schema) -> None:
    for value in _nested_values([schema.get("const"), schema.get("enum")]):
        if isinstance(value, float):
            digits = "".join(map(str, Decimal(repr(value)).normalize().as_tuple().digits))
            if int(digits) > 2**53:  # llguidance would change the last one
                _refuse(f"{value} in a const or enum has too many digits")


def _tighten_bounds(schema: Schema) -> None:
    """Rewrite the bounds on a number that llguidance would let an answer cross.

    It may misread a bound with many digits, and it lets an exclusive bound through if that is the end nearer to zero.
    """
    if schema.get("type") == "integer":
        return
    # With its sign changed, an upper bound is a lower one.
    for inclusive, exclusive, sign in (("minimum", "exclusiveMinimum", 1), ("maximum", "exclusiveMaximum", -1)):
        if schema.get(exclusive) is True:  # as draft 4 spells it
            schema[exclusive] = schema.pop(inclusive, False)
        for keyword in (inclusive, exclusive):
            if isinstance(schema.get(keyword), float):
                schema[keyword] = sign * float(_EXACT_DIGITS.plus(Decimal(repr(sign * schema[keyword]))))
        if type(schema.get(exclusive)) not in (int, float) or sign * schema[exclusive] < 0:
            continue
        bound = sign * schema.pop(exclusive)
        least = max(float(_EXACT_DIGITS.next_plus(Decimal(repr(bound)))), _NEAREST_TO_ZERO)
        if type(schema.get(inclusive)) in (int, float):
            least = max(least, sign * schema[inclusive])
        schema[inclusive] = sign * least


def _escape_options(schemas: list[Schema]) -> dict[str, str]:
    r"""Bar `\u` escapes, with which a key could pass for an unlisted one and so take any value."""
    texts = (value for schema in schemas for value in _nested_values(_literals(schema)) if isinstance(value, str))
    if not any(map(_NEEDS_UNICODE_ESCAPE.search, texts)):
        return {"json_allowed_escapes": _SHORT_ESCAPES}
    for schema in schemas:
        constrains_keys = any(schema.get(keyword) for keyword in (*_HOLD_SCHEMAS_BY_NAME, "required"))
        if constrains_keys and _takes_unlisted_keys(schema):
            _refuse("with a control character in a const, enum or name, additionalProperties must be false throughout")
    return {}


def json_rule(schema: Schema) -> str:
    """Return the right side of a rule, in llguidance's dialect of Lark. It must end its line.

    Args:
        schema: As `check_schema` returns it.
    """
    schema = json.loads(json.dumps(schema), parse_int=_exact_integer)  # a copy, to rewrite
    subschemas = _Subschemas(schema)
    for subschema in subschemas.found:
        _check_min_properties(subschema)
        _check_patterns(subschema)
        _check_constants(subschema)
        _tighten_bounds(subschema)
    schema["x-guidance"] = _SPACING | _escape_options(subschemas.found)
    rule = f"%json {json.dumps(schema)}"
    if subschemas.expanded_size > _MAX_FORCED_CHARACTERS:
        # To tokenise it in the usual way, llguidance would spell out all the text that must follow, in one step.
        rule += '\n%llguidance {"no_forcing": true}'
    return rule
