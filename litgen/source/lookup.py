"""Asking a server about one file, and telling "not found" from a refusal and from a transient fault."""

import re
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from litgen.source.retries import TRANSIENT_STATUSES, with_retries

if TYPE_CHECKING:
    from fsspec import AbstractFileSystem

_NOT_FOUND_STATUSES = (404, 410)
_REFUSAL_STATUSES = (400, 401, 403)  # some stores answer 400 to a signature that was made for another file


@dataclass(frozen=True)
class FileInfo:
    size: int | None
    etag: str | None
    last_modified: str | None


@dataclass(frozen=True)
class Refusal:
    """A server's denial of access. Two are equal if the server gave the same reason for both."""

    reason: str
    message: str = field(compare=False)


def is_transient(error: Exception) -> bool:
    """Tell whether an HTTP request may succeed if repeated. botocore and s3fs repeat those to S3 themselves."""
    import aiohttp  # slow to import, and local checkpoints do without it

    if isinstance(error, aiohttp.ClientResponseError):
        return error.status in TRANSIENT_STATUSES
    if isinstance(error, aiohttp.ClientSSLError):
        return False
    return isinstance(error, aiohttp.ClientConnectionError | aiohttp.ClientPayloadError | TimeoutError)


def look_up(system: "AbstractFileSystem", url: str) -> FileInfo | Refusal | None:
    """Ask for a file's metadata. None means that the server said "not found"; any other fault is raised."""
    if url.startswith("s3://"):
        return _look_up_s3(system, url)
    return with_retries(lambda: _look_up_http(system, url), is_transient)


def _file_info(system: "AbstractFileSystem", url: str) -> FileInfo | None:
    info = system.info(url)
    if info["type"] != "file":
        return None
    return FileInfo(info.get("size"), info.get("ETag"), info.get("Last-Modified"))


def _look_up_http(system: "AbstractFileSystem", url: str) -> FileInfo | Refusal | None:
    import aiohttp

    try:
        return _file_info(system, url)
    except FileNotFoundError as error:  # fsspec raises this for every failure, with the real one as its cause
        cause = error.__cause__ or error
    if isinstance(cause, aiohttp.ClientResponseError):
        if cause.status in _NOT_FOUND_STATUSES:
            return None
        if cause.status in _REFUSAL_STATUSES:
            return Refusal(str(cause.status), f"{cause.status} {cause.message}")
    raise cause


def _s3_error_code(error: OSError) -> str:
    response = getattr(error.__cause__, "response", {})
    return response.get("Error", {}).get("Code", "")


def _look_up_s3(system: "AbstractFileSystem", url: str) -> FileInfo | Refusal | None:
    try:
        try:
            return _file_info(system, url)
        except PermissionError:
            system.cat_file(url, start=0, end=1)  # the answer to HEAD has no body, so only GET gives the reason
            raise
    except FileNotFoundError as error:
        if _s3_error_code(error) == "NoSuchBucket":
            raise
        return None
    except PermissionError as error:
        code = _s3_error_code(error)
        # AWS may name the permission that is lacking: s3:ListBucket for a missing key, another for one that exists.
        action = re.search(r"perform: (\w+:\w+)", str(error))
        return Refusal(f"{code} {action[1]}" if action else code, f"{code}: {error}")
