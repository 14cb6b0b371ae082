"""The record beside a job's output, which says what job it is."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from litgen.errors import LitgenError
from litgen.source import read_settings

_FORMAT = 2


@dataclass(frozen=True)
class JobRecord:
    """What a resumed job must know of the run that began it."""

    identity: Mapping[str, object]  # digests and options, all of which a resumed job must share
    max_seq_length: int | None = None  # the context that the job began with, if that is known
    keeps_inner_boms: bool = False  # see `InputFile`
    format: int = _FORMAT

    def differences(self, identity: Mapping[str, object]) -> list[str]:
        """Name the entries in which another job differs from this one."""
        other = json.loads(json.dumps(identity))  # tuples become lists
        return [name for name in {**self.identity, **other} if self.identity.get(name) != other.get(name)]


class RecordFile:
    """Reads and writes `OUTPUT.job.json`. Only the process that holds the output's lock may write it."""

    def __init__(self, output: Path) -> None:
        self._output = output
        self.path = output.resolve().with_name(f"{output.resolve().name}.job.json")
        self._contents = b""

    def read(self) -> JobRecord:
        """Read the record of an output that is not empty."""
        if not self.path.exists():
            raise LitgenError(f"{self._output} exists and no job is recorded beside it. Choose another output.")
        self._contents = self.path.read_bytes()
        values = read_settings(self.path)
        version = values.pop("format", None)
        max_seq_length = values.pop("max_seq_length", None)
        keeps_inner_boms = values.pop("keeps_inner_boms", False)
        if type(version) is int and version > _FORMAT:
            raise LitgenError(f"{self.path} has format {version}, which needs a newer litgen.")
        if version not in (1, _FORMAT) or not isinstance(max_seq_length, int | None):
            raise LitgenError(f"{self.path} is damaged. Put it back, or choose another output.")
        return JobRecord(values, max_seq_length, keeps_inner_boms=keeps_inner_boms is True, format=version)

    def write(self, record: JobRecord) -> None:
        """Replace the record atomically."""
        values = {"format": record.format, **record.identity, "max_seq_length": record.max_seq_length}
        if record.keeps_inner_boms:
            values["keeps_inner_boms"] = True
        self._replace(json.dumps(values, indent=1).encode())

    def check_unchanged(self) -> None:
        """Raise an error if the record was changed or removed, after restoring it so that the job can resume."""
        if self.path.is_file() and self.path.read_bytes() == self._contents:
            return
        self._replace(self._contents)
        raise LitgenError(f"{self.path} changed while the job was running. It is restored, so run the job again.")

    def _replace(self, contents: bytes) -> None:
        temporary = self.path.with_suffix(".tmp")
        try:
            with temporary.open("wb") as file:
                file.write(contents)
                file.flush()
                os.fsync(file.fileno())
            temporary.replace(self.path)
        except OSError as error:
            temporary.unlink(missing_ok=True)
            raise LitgenError(f"Cannot write {self.path}: {error.strerror}.") from None
        self._contents = contents
