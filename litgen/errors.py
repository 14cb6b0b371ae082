"""The errors that users see."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager


class LitgenError(ValueError):
    """Something the user can put right. The message names the cause and, where there is one, the cure."""


class UnsupportedSettingError(LitgenError):
    """A valid config asks for maths that `GPT` lacks. `key` is the setting's name in `config.json`, if known."""

    def __init__(self, message: str, key: str | None = None) -> None:
        super().__init__(message)
        self.key = key


class DoesNotFitError(LitgenError):
    """The model needs more memory than there is. `fixes` has the options that each fix changes, by its wording."""

    def __init__(self, problem: str, fixes: Mapping[str, Collection[str]] | None = None) -> None:
        super().__init__(problem)
        self.fixes = fixes or {}

    def __str__(self) -> str:
        if not self.fixes:
            return f"{self.args[0]} It needs more devices or memory."
        return f"{self.args[0]} It would fit with {', or with '.join(self.fixes)}."

    def keeping(self, *options: str) -> "DoesNotFitError":
        """Return this error with only the fixes that leave these options alone."""
        fixes = {text: changed for text, changed in self.fixes.items() if set(changed).isdisjoint(options)}
        return DoesNotFitError(self.args[0], fixes)


class RequestError(LitgenError):
    """One request failed. The engine and its other requests are unharmed."""


class SchemaError(RequestError):
    """An answer reached a point from which its schema cannot be followed."""


@contextmanager
def needs_extra(extra: str, what: str) -> Iterator[None]:
    """Turn an `ImportError` in the body into advice to install an extra. `what` names the feature that needs it."""
    try:
        yield
    except ImportError:
        cure = f"Install it from litgen's folder: pip install '.[{extra}]'"
        raise LitgenError(f"{what} needs the {extra} extra. {cure}") from None
