"""Check the values that users give, and parse and format sizes."""

import json
import math
import numbers
import re
from collections.abc import Iterable, Sequence
from difflib import get_close_matches
from typing import TYPE_CHECKING, Any

from litgen.errors import LitgenError

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

JsonObject = dict[str, Any]

_MAX_MAGNITUDE = 1e30
_MAX_SCHEMA_CHARACTERS = 100_000
_MAX_SCHEMA_DEPTH = 32
_SIZE_PREFIXES = "KMGT"
_MIN_BARE_SIZE = 200_000  # a smaller number with no unit was meant as GB, or as the MiB that nvidia-smi shows
_SIZE = re.compile(r"(?P<number>\d{1,20}(?:\.\d+)?(?:e\+?\d\d?)?) *(?:(?P<prefix>[kmgt])(?P<binary>i?)b|b)?")


def check_names(given: Iterable[object], known: Sequence[str]) -> None:
    """Raise an error for the first name that is not a known option, and suggest the closest one."""
    for name in given:
        if name in known:
            continue
        close = get_close_matches(str(name), known, 1)
        if close:
            advice = f"Did you mean {close[0]}?"
        else:
            advice = f"The options are {', '.join(known)}."
        raise LitgenError(f"There is no option {name!r} here. {advice}")


def check_switches(owner: object, *names: str) -> None:
    """Raise an error unless each of these attributes is a `bool`."""
    for name in names:
        value = getattr(owner, name)
        if not isinstance(value, bool):
            raise LitgenError(f"{name} must be true or false, not {value!r}.")


def check_number(owner: "DataclassInstance", name: str, kind: type, low: float, high: float = math.inf) -> None:
    """Check a dataclass's numeric field, and make it a plain `int` or `float`.

    Args:
        owner: The instance, which may be frozen.
        name: The field. It may be `None` if its annotation allows that.
        kind: `int` or `float`.
        low: The least value allowed.
        high: The greatest value allowed.
    """
    value = getattr(owner, name)
    is_optional = owner.__dataclass_fields__[name].type is not kind
    if value is None and is_optional:
        return
    if kind is int:
        value = whole_float_to_int(value)
        wanted = "a whole number"
        is_number = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    else:
        wanted = "a number"
        is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    is_ordinary = is_number and abs(value) < _MAX_MAGNITUDE  # false for NaN too
    if is_ordinary and low <= value <= high:
        object.__setattr__(owner, name, kind(value))
        return

    if low > -math.inf:
        wanted += f" of at least {low}"
        if high < math.inf:
            wanted += f" and at most {high}"
    if is_number and not is_ordinary:
        wanted += " and of an ordinary size"
    raise LitgenError(f"{name} must be {wanted}, not {value!r}.")


def whole_float_to_int(value: Any) -> Any:
    """Turn 9.0 into 9, since tables with gaps hold whole numbers that way. Return anything else as it is."""
    if isinstance(value, float) and value.is_integer():
        return int(value)
    return value


def without_nulls(fields: JsonObject) -> JsonObject:
    """Drop the fields that are null, which is how clients and tables write one that is unset."""
    return {name: value for name, value in fields.items() if value is not None}


def parse_size(given: object, option: str, *, per: str = "", min_bare: int = 0) -> int:
    """Return a number of bytes, from a count of them or from text such as 24GiB or 1.5 GB.

    Args:
        given: What the user gave.
        option: Its name, for errors.
        per: What may follow the unit, such as "/s".
        min_bare: A smaller number must have a unit.
    """
    text = str(given).strip(" '\"").lower().removesuffix(per)
    size = _SIZE.fullmatch(text)
    num_bytes = float(size["number"]) if size else 0
    if size and size["prefix"]:
        base = 1024 if size["binary"] else 1000
        num_bytes *= base ** (_SIZE_PREFIXES.index(size["prefix"].upper()) + 1)
    if size and text == size["number"] and 0 < num_bytes < min_bare:
        raise LitgenError(f"{option} {text} needs a unit, such as {text}GB{per} or {text}MiB{per}.")
    if num_bytes < 1:
        raise LitgenError(f"{option} takes sizes such as 24GiB{per} or 500MB{per}, not {given!r}.")
    return int(num_bytes)


def parse_device_sizes(given: object, option: str, *, per: str = "") -> int | list[int]:
    """Parse one size, or a size for each device from a list or from text such as 24GiB,12GiB."""
    if isinstance(given, str) and ("," in given or "[" in given):
        given = given.strip("[] ").split(",")
    if isinstance(given, list | tuple):
        return [parse_size(size, option, per=per, min_bare=_MIN_BARE_SIZE) for size in given]
    return parse_size(given, option, per=per, min_bare=_MIN_BARE_SIZE)


def format_exact_size(size: int) -> str:
    """Write a size in the largest unit that divides it, so that `parse_size` gives it back."""
    for power in range(len(_SIZE_PREFIXES), 0, -1):
        for base, suffix in ((1024, "iB"), (1000, "B")):
            if size % base**power == 0:
                return f"{size // base**power}{_SIZE_PREFIXES[power - 1]}{suffix}"
    return f"{size}B"


def format_bytes(size: int) -> str:
    """Write a size in the largest binary unit that it reaches, such as 1.5 GiB."""
    for power in range(len(_SIZE_PREFIXES), 0, -1):
        if abs(size) >= 1024**power:
            return f"{size / 1024**power:.1f} {_SIZE_PREFIXES[power - 1]}iB"
    return f"{size} B"


def check_schema(given: object) -> JsonObject:
    """Return a JSON schema as an object, from an object or its text, unless it is too long or too deep."""
    try:
        text = given if isinstance(given, str) else json.dumps(given, allow_nan=False)
        if len(text) > _MAX_SCHEMA_CHARACTERS:
            raise ValueError(f"it is longer than {_MAX_SCHEMA_CHARACTERS} characters")
        schema = json.loads(text, parse_float=_parse_finite, parse_constant=_parse_finite)
        if not isinstance(schema, dict) or _is_deeper_than(schema, _MAX_SCHEMA_DEPTH - 1):
            raise ValueError(f"it must be an object, nested at most {_MAX_SCHEMA_DEPTH} deep")
    except (ValueError, TypeError, RecursionError) as error:
        raise LitgenError(f"The json_schema cannot be used: {error}.") from None
    return schema


def _parse_finite(digits: str) -> float:
    number = float(digits)
    if not math.isfinite(number):
        raise ValueError(f"{digits:.30} is not a finite number")
    return number


def _is_deeper_than(value: object, num_levels: int) -> bool:
    """Tell whether a JSON value holds anything more than so many levels below itself."""
    if num_levels < 0:
        return True
    if isinstance(value, dict):
        value = list(value.values())
    return isinstance(value, list) and any(_is_deeper_than(item, num_levels - 1) for item in value)
