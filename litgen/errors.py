"""The error that users see."""


class LitgenError(ValueError):
    """Something the user can put right. The message names the cause and, where there is one, the cure."""


class RequestError(LitgenError):
    """One request failed. The engine and its other requests are unharmed."""


class SchemaError(RequestError):
    """An answer reached a point from which its schema cannot be followed."""
