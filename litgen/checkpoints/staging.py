"""The folder in which a save is built. Its owner holds a lock in it, so one that is unlocked is a killed save's."""

import fcntl
import os
import re
import secrets
import shutil
from contextlib import suppress
from pathlib import Path

LOCK = ".litgen-lock"
STAGING_PREFIX = "litgen-save-"


def _open_lock(folder: Path) -> int:
    return os.open(folder / LOCK, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)


class StagingDir:
    """A new folder in `parent`, locked until it is closed or the process dies."""

    def __init__(self, parent: Path, prefix: str, mode: int = 0o777) -> None:
        while True:  # until it is locked, another save may take it for abandoned and remove it
            self.path = parent / f"{prefix}{secrets.token_hex(4)}"
            self.path.mkdir(mode)
            try:
                self._lock = _open_lock(self.path)
            except FileNotFoundError:
                continue
            except OSError:
                self.path.rmdir()
                raise
            with suppress(OSError):  # on a file system without locks, none is ever taken for abandoned
                fcntl.flock(self._lock, fcntl.LOCK_EX)
            if (self.path / LOCK).exists():
                return
            os.close(self._lock)

    def close(self, *, keep: bool = False) -> None:
        if keep:
            (self.path / LOCK).unlink(missing_ok=True)
        os.close(self._lock)  # first, because NFS cannot remove a folder that holds an open file
        if not keep:
            shutil.rmtree(self.path, ignore_errors=True)


def find_staging_dirs(parent: Path, prefix: str) -> list[Path]:
    """List the staging folders in a folder, whether they are in use or not."""
    pattern = re.compile(re.escape(prefix) + "[0-9a-f]{8}")
    try:
        paths = [path for path in parent.iterdir() if pattern.fullmatch(path.name)]
    except OSError:
        return []
    return [path for path in paths if path.is_dir() and not path.is_symlink()]


def is_in_use(staging_dir: Path) -> bool:
    """Tell whether a running save holds a staging folder's lock."""
    try:
        with (staging_dir / LOCK).open("rb") as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def remove_if_abandoned(staging_dir: Path) -> None:
    """Remove a staging folder, but only if its lock can be had."""
    with suppress(OSError):
        with open(_open_lock(staging_dir), "wb") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(staging_dir, ignore_errors=True)
        staging_dir.rmdir()  # on NFS the open lock kept it
