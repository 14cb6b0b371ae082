"""A job's output file: who may write it, and how much of it is already done."""

import fcntl
import json
import os
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any

from litgen.errors import LitgenError
from litgen.generate.batch.rows import Row
from litgen.source import read_settings

FORMAT = 1  # of the record beside the output


class OutputFile:
    """Holds an exclusive lock while it is open. The system drops the lock when the process dies, however it dies."""

    def __init__(self, path: Path) -> None:
        if path.exists() and not path.is_file():
            raise LitgenError(f"The output {path} must be an ordinary file, so that the job can resume.")
        path.parent.mkdir(parents=True, exist_ok=True)
        self.path, self._record = path, path.resolve().with_name(f"{path.resolve().name}.job.json")
        self.rows = self.errors = 0
        self._file = path.open("a+b")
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
        with self._file:
            self._file.flush()
            os.fsync(self._file.fileno())

    def claim(self, job: dict[str, Any]) -> None:
        """Record the job beside an empty output, or check that a started one is this job's."""
        job = json.loads(json.dumps({"format": FORMAT, **job}))
        if not self.path.stat().st_size:
            draft = self._record.with_suffix(".tmp")
            with draft.open("w") as file:
                json.dump(job, file, indent=1)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(self._record)
            return
        if not self._record.exists():
            raise LitgenError(f"{self.path} exists and no job is recorded beside it. Choose another output.")
        recorded = read_settings(self._record)
        if recorded.get("format") != FORMAT:
            raise LitgenError(f"{self._record} has format {recorded.get('format')}, which needs a newer litgen.")
        if changed := [name for name in {**recorded, **job} if recorded.get(name) != job.get(name)]:
            raise LitgenError(
                f"{self.path} belongs to a job with a different {', '.join(changed)} (see {self._record.name}). "
                "Run that job's command, or choose another output."
            )

    def skip_done(self, rows: Iterator[Row]) -> Iterator[Row]:
        """The rows that are still to do. What a kill left of the next one is cut off."""
        self._file.seek(0)
        for row in rows:
            start = self._file.tell()
            lines = [self._read_line(row)]
            while lines[-1] is not None and "error" not in lines[-1] and len(lines) < row.params.num_samples:
                lines.append(self._read_line(row))
            if lines[-1] is None:
                self._file.truncate(start)
                return chain([row], rows)
            self.rows, self.errors = self.rows + 1, self.errors + ("error" in lines[-1])
        if self._file.read(1):
            raise self._edited()
        return iter(())

    def write(self, lines: list[dict[str, Any]]) -> None:
        """Append all the lines of one row."""
        text = "".join(json.dumps(line, ensure_ascii=False) + "\n" for line in lines)
        self._file.write(text.encode(errors="backslashreplace"))  # which spells a lone surrogate as JSON does
        self._file.flush()
        self.rows, self.errors = self.rows + 1, self.errors + ("error" in lines[0])

    def _read_line(self, row: Row) -> dict[str, Any] | None:
        line = self._file.readline()
        if not line.endswith(b"\n"):
            return None
        try:
            values = json.loads(line)
        except ValueError:
            raise self._edited() from None
        if not isinstance(values, dict) or values.get("id") != row.id:
            raise self._edited()
        return values

    def _edited(self) -> LitgenError:
        return LitgenError(
            f"{self.path} does not follow the input after row {self.rows}. Was it edited? It is left as it is."
        )
