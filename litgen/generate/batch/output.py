"""A job's output file: who may write it, how much of it is already done, and that it holds what was written."""

import fcntl
import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path

from litgen.errors import LitgenError
from litgen.generate.batch.rows import InputFile, Row
from litgen.validation import JsonObject

OutputLine = JsonObject  # a completion or an error, as JSON


class OutputFile:
    """Appends rows to a JSON Lines file.

    It holds an exclusive lock while it is open. The system drops the lock when the process dies, however it dies.
    """

    def __init__(self, path: Path) -> None:
        if path.exists() and not path.is_file():
            raise LitgenError(f"The output {path} must be an ordinary file, so that the job can resume.")
        path.parent.mkdir(parents=True, exist_ok=True)
        self.path = path
        self.num_rows = 0
        self.num_errors = 0
        self._size = 0
        self._digest = hashlib.sha256()  # of what the file should hold
        self._file = path.open("a+b", buffering=0)  # a write that failed must not be tried again on closing
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._file.close()
            raise LitgenError(
                f"Another process is writing {path}. For a job array, give each --shard its own output."
            ) from None

    def __enter__(self) -> "OutputFile":
        return self

    def __exit__(self, *_: object) -> None:
        with self._file, self._write_errors():
            os.fsync(self._file.fileno())

    @property
    def is_empty(self) -> bool:
        return not os.fstat(self._file.fileno()).st_size

    def done_rows(self, rows: InputFile) -> Iterator[tuple[Row, list[OutputLine]]]:
        """Read the rows that are complete, each with its lines."""
        return ((row, lines) for row, lines, _ in self._read(rows))

    def skip_done(self, rows: InputFile) -> Iterator[Row]:
        """Return the rows that are still to do. What a kill left of the next one is cut off."""
        for _, lines, data in self._read(rows):
            self._count(lines, data)
        self._file.truncate(self._size)
        return islice(rows, self.num_rows, None)

    def write(self, lines: list[OutputLine]) -> None:
        """Append all the lines of one row."""
        text = "".join(json.dumps(line, ensure_ascii=False) + "\n" for line in lines)
        data = text.encode(errors="backslashreplace")  # which spells a lone surrogate as JSON does
        num_written = 0
        with self._write_errors():
            while num_written < len(data):
                num_written += self._file.write(data[num_written:])
        self._count(lines, data)

    def check_unchanged(self) -> None:
        """Raise an error if the file was removed, replaced, cut or added to."""
        opened = os.fstat(self._file.fileno())
        if not self.path.exists() or not os.path.samestat(opened, self.path.stat()):
            raise LitgenError(f"{self.path} was removed or replaced while the job was running. Run the job again.")
        if opened.st_size != self._size:
            raise self._overwritten_error()

    def check_contents(self) -> None:
        """Raise an error unless the file holds exactly the rows that were counted."""
        self.check_unchanged()
        with self.path.open("rb") as file:
            if hashlib.file_digest(file, "sha256").digest() != self._digest.digest():
                raise self._overwritten_error()

    def _count(self, lines: list[OutputLine], data: bytes) -> None:
        self.num_rows += 1
        if "error" in lines[-1]:
            self.num_errors += 1
        self._size += len(data)
        self._digest.update(data)

    def _read(self, rows: InputFile) -> Iterator[tuple[Row, list[OutputLine], bytes]]:
        """Yield each complete row, with its lines and their bytes."""
        # Through the locked descriptor: on NFS, closing another one may drop the lock.
        with open(self._file.fileno(), "rb", closefd=False) as file:
            file.seek(0)
            num_read = 0
            for row in rows:
                lines = []
                data = bytearray()
                for _ in range(row.params.num_samples):
                    raw = file.readline()
                    if not raw.endswith(b"\n"):
                        return
                    data += raw
                    lines.append(self._parse(raw, row, num_read))
                    if "error" in lines[-1]:
                        break
                yield row, lines, bytes(data)
                num_read += 1
            if file.read(1):
                raise self._edited_error(num_read)

    def _parse(self, raw: bytes, row: Row, num_read: int) -> OutputLine:
        try:
            values = json.loads(raw)
        except (ValueError, RecursionError):
            raise self._edited_error(num_read) from None
        if not isinstance(values, dict) or values.get("id") != row.id:
            raise self._edited_error(num_read)
        return values

    @contextmanager
    def _write_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise LitgenError(f"Cannot write {self.path}: {error.strerror}. The same command resumes.") from None

    def _overwritten_error(self) -> LitgenError:
        return LitgenError(f"Another program changed {self.path} while the job was running. It is left as it is.")

    def _edited_error(self, num_read: int) -> LitgenError:
        return LitgenError(
            f"{self.path} does not follow the input after row {num_read}. Was it edited? It is left as it is."
        )
