"""Check the values that users give, and spell sizes for them."""

import json
import math
import numbers
import re
from collections.abc import Sequence
from difflib import get_close_matches
from typing import Any

from litgen.errors import LitgenError

MAX_SCHEMA_CHARACTERS, MAX_SCHEMA_DEPTH = 100_000, 32


def check_names(given: Sequence[Any], known: Sequence[str]) -> None:
    for name in given:
        if name not in known:
            close = get_close_matches(str(name), known, 1)
            advice = f"Did you mean {close[0]}?" if close else f"The options are {', '.join(known)}."
            raise LitgenError(f"There is no option {name!r} here. {advice}")


def check_number(owner: Any, name: str, kind: type, low: float, high: float = math.inf) -> None:
    """Check a number, which may be unset if its type allows, and make it a plain `int` or `float`."""
    value = getattr(owner, name)
    if value is None and owner.__dataclass_fields__[name].type is not kind:
        return
    if kind is int and isinstance(value, float) and value.is_integer():  # as tables with gaps hold whole numbers
        value = int(value)
    is_number = isinstance(value, numbers.Integral if kind is int else numbers.Real) and not isinstance(value, bool)
    if not (is_number and low <= value <= high and abs(value) < 1e30):
        wanted = "a whole number" if kind is int else "a number"
        if low > -math.inf:
            wanted += f" of at least {low}" + (f" and at most {high}" * (high < math.inf))
        wanted += " and of an ordinary size" * (is_number and not abs(value) < 1e30)
        raise LitgenError(f"{name} must be {wanted}, not {value!r}.")
    object.__setattr__(owner, name, kind(value))


def parse_size(given: Any, option: str = "max_memory") -> int:
    """Bytes, from a count of them or from text such as 24GiB or 1.5 GB."""
    found = re.fullmatch(r"(\d{1,20}(?:\.\d+)?(?:e\+?\d\d?)?) *(?:([kmgt])(i?)b|b)?", str(given).strip(" '\"").lower())
    if not found or not float(found[1]):
        raise LitgenError(f"{option} takes sizes such as 24GiB or 500MB, not {given!r}.")
    return int(float(found[1]) * (1024 if found[3] else 1000) ** " kmgt".index(found[2] or " "))


def format_bytes(size: int) -> str:
    power = min(max(size.bit_length() - 1, 0) // 10, 4)
    return f"{size / 1024**power:.1f} {' KMGT'[power]}iB" if power else f"{size} B"


def _finite(digits: str) -> float:
    if not math.isfinite(number := float(digits)):
        raise ValueError(f"{digits:.30} is not a finite number")
    return number


def check_schema(given: Any) -> dict[str, Any]:
    """A JSON schema, from an object or its text."""
    try:
        text = given if isinstance(given, str) else json.dumps(given, allow_nan=False)
        if len(text) > MAX_SCHEMA_CHARACTERS:
            raise ValueError(f"it is longer than {MAX_SCHEMA_CHARACTERS} characters")
        level = [schema := json.loads(text, parse_float=_finite, parse_constant=_finite)]
        for _ in range(MAX_SCHEMA_DEPTH):
            inner = (
                item.values() if isinstance(item, dict) else item for item in level if isinstance(item, dict | list)
            )
            level = [value for values in inner for value in values]
        if level or not isinstance(schema, dict):
            raise ValueError(f"it must be an object, nested at most {MAX_SCHEMA_DEPTH} deep")
    except (ValueError, TypeError, RecursionError) as error:
        raise LitgenError(f"The json_schema cannot be used: {error}.") from None
    return schema


def check_switches(owner: Any, *names: str) -> None:
    for name in names:
        if not isinstance(getattr(owner, name), bool):
            raise LitgenError(f"{name} must be true or false, not {getattr(owner, name)!r}.")
