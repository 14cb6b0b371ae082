"""Read a job's input: JSON Lines, or a `.txt` file with a prompt on each line."""

import hashlib
import json
import math
import re
import zlib
from array import array
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from litgen.errors import LitgenError
from litgen.generate.batch.options import Shard
from litgen.options import SamplingParams
from litgen.text.template import is_conversation
from litgen.validation import JsonObject, check_names, without_nulls

_MAX_LINE_CHARACTERS = 1 << 24
_KEYS = ["id", "prompt", "messages", *(option.name for option in fields(SamplingParams))]
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")

RowId = str | int | float


@dataclass(frozen=True)
class Row:
    """One request of a job, or the reason why a line is not one."""

    id: RowId  # its own, else its number among the lines that are not blank
    prompt: Any = None  # text, token ids or messages, as the JSON had it; the `LLM` checks it
    params: SamplingParams = field(default_factory=SamplingParams)
    error: str | None = None


class _Line(NamedTuple):
    row_number: int  # among the rows of all shards, from 1
    line_number: int
    text: str

    @property
    def data(self) -> bytes:
        return self.text.encode(errors="surrogateescape")


class _Scan(NamedTuple):
    digest: str
    checksums: "array[int]"  # of each row


@dataclass
class InputFile:
    """An iterable of one shard's rows. It reads the file anew each time, and stops if the rows have changed."""

    path: Path
    params: SamplingParams  # for options that a row does not set
    shard: Shard = field(default_factory=Shard)
    keeps_inner_boms: bool = False  # a job recorded in format 1 took the BOM of a joined file for text
    _scan: _Scan | None = field(default=None, init=False, repr=False)

    def scan(self) -> _Scan:
        """Hash the rows on the first call. Every later read is held to those hashes."""
        if self._scan is None:
            self._scan = self._hash_rows()
        return self._scan

    @property
    def digest(self) -> str:
        """A digest of the rows that ignores how the file was saved."""
        return self.scan().digest

    @property
    def num_rows(self) -> int:
        return len(self.scan().checksums)

    def check_unchanged(self) -> None:
        """Read the file again, and raise an error unless it has the rows that were digested."""
        if self._hash_rows().digest != self.digest:
            raise self._changed_error()

    def has_messages(self) -> bool:
        """Tell whether a row of any shard is a conversation, so that one command line serves for all."""
        return any(is_conversation(row.prompt) for row in replace(self, shard=Shard()))

    def __iter__(self) -> Iterator[Row]:
        checksums = iter(self.scan().checksums)
        for line in self._lines():
            if zlib.crc32(line.data) != next(checksums, None):
                raise self._changed_error()
            yield self._parse(line)
        if next(checksums, None) is not None:
            raise self._changed_error()

    @property
    def _is_text(self) -> bool:
        return self.path.suffix.lower() == ".txt"

    def _lines(self) -> Iterator[_Line]:
        """Yield this shard's lines, without the blank ones."""
        if not self.path.is_file():
            raise LitgenError(f"The input {self.path} is not a file.")
        num_rows = 0
        with self.path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
            for line_number, text in enumerate(_bounded_lines(file), start=1):
                if not self.keeps_inner_boms:
                    text = text.lstrip("\ufeff")
                if not text.strip():
                    continue
                if num_rows % self.shard.num_shards == self.shard.offset:
                    yield _Line(num_rows + 1, line_number, text.removesuffix("\n"))
                num_rows += 1

    def _hash_rows(self) -> _Scan:
        digest = hashlib.sha256()
        if self._is_text:  # the same lines mean something else there
            digest.update(b".txt")
        checksums = array("I")
        for line in self._lines():
            data = line.data
            digest.update(data + b"\n")
            checksums.append(zlib.crc32(data))
        return _Scan(digest.hexdigest(), checksums)

    def _changed_error(self) -> LitgenError:
        return LitgenError(
            f"The input {self.path} changed while the job was running. Put it back to resume, or choose another output."
        )

    def _parse(self, line: _Line) -> Row:
        row_id: RowId = line.row_number
        try:
            values = self._decode(line.text)
            row_id = _checked_id(values.pop("id", row_id))
            return self._build_row(row_id, values)
        except LitgenError as error:
            return Row(row_id, error=f"Line {line.line_number}: {error}")
        except RecursionError:
            return Row(row_id, error=f"Line {line.line_number}: It is nested too deeply.")

    def _decode(self, line: str) -> JsonObject:
        if len(line) > _MAX_LINE_CHARACTERS:
            raise LitgenError(f"It is longer than the limit of {_MAX_LINE_CHARACTERS} characters.")
        if _NOT_TEXT.search(line):
            raise LitgenError("It is not UTF-8 text. Save the file as UTF-8.")
        if self._is_text:
            return {"prompt": line}
        try:
            values = json.loads(line, object_pairs_hook=_without_repeats)
        except LitgenError:
            raise
        except ValueError as error:
            raise LitgenError(f"It is not JSON ({error}). For plain prompts, name the file .txt.") from None
        if not isinstance(values, dict):
            raise LitgenError('It must be an object such as {"prompt": "Hello"}.')
        return without_nulls(values)

    def _build_row(self, row_id: RowId, values: JsonObject) -> Row:
        check_names(values, _KEYS)
        if ("prompt" in values) == ("messages" in values):
            raise LitgenError("It must have either prompt or messages.")
        is_chat = "messages" in values
        prompt = values.pop("messages" if is_chat else "prompt")
        if is_chat != is_conversation(prompt):
            raise LitgenError("messages is a list of objects with role and content, and prompt is text or token ids.")
        if self.params.seed is not None:
            values.setdefault("seed", _row_seed(self.params.seed, row_id))
        return Row(row_id, prompt, replace(self.params, **values))


def _bounded_lines(file: TextIO) -> Iterator[str]:
    """Yield each line. Of one that is too long, only enough is held to show that it is."""
    while line := file.readline(_MAX_LINE_CHARACTERS + 1):
        rest = line
        while rest and not rest.endswith("\n"):
            rest = file.readline(_MAX_LINE_CHARACTERS)
        yield line


def _row_seed(job_seed: int, row_id: RowId) -> int:
    """Derive a seed that depends on the row's id, and not on its place in the file or its shard."""
    digest = hashlib.sha256(json.dumps([job_seed, row_id]).encode()).digest()
    return int.from_bytes(digest[:8], "big")


def _without_repeats(pairs: list[tuple[str, object]]) -> JsonObject:
    for name, count in Counter(name for name, _ in pairs).items():
        if count > 1:
            raise LitgenError(f"It has {name} twice.")
    return dict(pairs)


def _checked_id(given: object) -> RowId:
    if isinstance(given, str | int) and not isinstance(given, bool):
        return given
    if isinstance(given, float) and math.isfinite(given):
        return given
    raise LitgenError("id must be a string or a number.")
