"""Repeating a request after a transient fault, a bounded number of times."""

import time
from collections.abc import Callable

TRANSIENT_STATUSES = frozenset({408, 429, 500, 502, 503, 504, *range(520, 525)})  # 52x: a CDN cannot reach its origin
_BACKOFF_SECONDS = (0.5, 1.0, 2.0, 4.0)
_MAX_RETRY_AFTER_SECONDS = 30


def _retry_after(error: Exception) -> int:
    """Return the seconds that the server asked us to wait, or 0."""
    response = getattr(error, "response", error)  # aiohttp puts the headers on the error itself
    headers = getattr(response, "headers", None) or {}
    seconds = headers.get("Retry-After", "")
    return min(int(seconds), _MAX_RETRY_AFTER_SECONDS) if seconds.isdecimal() else 0


def with_retries[Result](request: Callable[[], Result], is_transient: Callable[[Exception], bool]) -> Result:
    """Call `request` until it succeeds, with exponential backoff. A lasting fault, or the last one, is raised."""
    for backoff in _BACKOFF_SECONDS:
        try:
            return request()
        except Exception as error:
            if not is_transient(error):
                raise
            time.sleep(max(backoff, _retry_after(error)))
    return request()
