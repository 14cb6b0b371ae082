"""The key that encrypts a save. A new one is stored last, so a save that fails leaves none for another to pick up."""

import logging
import os
import secrets
from pathlib import Path

from litgen.checkpoints.destination import Destination
from litgen.checkpoints.local_destination import sync
from litgen.errors import LitgenError
from litgen.source import read_key


class OutputKey:
    """The key in a file, or a new key if there is no such file."""

    def __init__(self, file: str | os.PathLike[str]) -> None:
        self._path = Path(file).expanduser()
        self._is_new = not os.path.lexists(self._path)
        if self._is_new and not os.access(self._path.parent, os.W_OK | os.X_OK):
            raise LitgenError(f"Cannot make a key file in {self._path.parent}: it is missing or not writable.")
        self.secret = secrets.token_bytes(32) if self._is_new else read_key(self._path)

    def publish(self, destination: Destination, manifest: dict[str, object]) -> None:
        """Store a new key, and then publish the save that it encrypts."""
        if not self._is_new:
            destination.publish(manifest)
            return
        try:
            descriptor = os.open(self._path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        except FileExistsError:
            raise LitgenError(f"Nothing was saved: {self._path} was made during the save. Save again.") from None
        try:
            with open(descriptor, "wb") as file:
                file.write(self.secret)
            sync(self._path)
            sync(self._path.parent)
            destination.publish(manifest)
        finally:
            if destination.may_be_published:
                message = f"A new key is in {self._path}. Without it the checkpoint cannot be read."
                logging.getLogger("litgen").warning(message)
            else:
                self._path.unlink()
