"""Read a job's input: JSON Lines, or a `.txt` file with a prompt on each line."""

import hashlib
import json
import re
import zlib
from array import array
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from litgen.errors import LitgenError
from litgen.options import SamplingParams, names_of
from litgen.text.template import is_conversation
from litgen.validation import check_names

MAX_LINE_CHARACTERS = 1 << 24
_KEYS = ["id", "prompt", "messages", *names_of(SamplingParams)]
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")


@dataclass(frozen=True)
class Row:
    id: str | int | float  # its own, else its number among the lines that are not blank
    prompt: Any = None  # text, token ids or messages
    params: SamplingParams = field(default_factory=SamplingParams)
    error: str | None = None


@dataclass(frozen=True)
class InputFile:
    path: Path
    params: SamplingParams  # for options that a row does not set
    shard: tuple[int, int] = (0, 1)
    keeps_inner_boms: bool = False  # a job recorded in format 1 took the BOM of a joined file for text

    def _lines(self) -> Iterator[tuple[int, int, str]]:
        """This shard's rows, each with its number among all rows and its line's number."""
        if not self.path.is_file():
            raise LitgenError(f"The input {self.path} is not a file.")
        number = line_number = 0
        with self.path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
            while line := file.readline(MAX_LINE_CHARACTERS + 1):
                line_number, rest = line_number + 1, line
                while rest and not rest.endswith("\n"):  # an overlong line is passed over, not held
                    rest = file.readline(MAX_LINE_CHARACTERS)
                if not self.keeps_inner_boms:
                    line = line.lstrip("\ufeff")
                if line.strip():
                    number += 1
                    if (number - 1) % self.shard[1] == self.shard[0]:
                        yield number, line_number, line.removesuffix("\n")

    @cached_property
    def _survey(self) -> tuple[str, "array[int]"]:
        """A digest of the rows as they were first read, and a checksum of each."""
        digest = hashlib.sha256(b".txt" if self._is_text else b"")
        checksums = array("I")
        for _, _, line in self._lines():
            data = line.encode(errors="surrogateescape")
            digest.update(data + b"\n")
            checksums.append(zlib.crc32(data))
        return digest.hexdigest(), checksums

    @property
    def digest(self) -> str:
        """A digest of the rows that ignores how the file was saved."""
        return self._survey[0]

    @property
    def num_rows(self) -> int:
        return len(self._survey[1])

    def check_unchanged(self) -> None:
        """Read the file again, and raise an error unless it has the rows that were digested."""
        if replace(self).digest != self.digest:
            raise self._changed()

    def _verified_lines(self) -> Iterator[tuple[int, int, str]]:
        """The same as `_lines`, but it stops before a row that is not the one that was digested."""
        checksums = iter(self._survey[1])
        for number, line_number, line in self._lines():
            if zlib.crc32(line.encode(errors="surrogateescape")) != next(checksums, None):
                raise self._changed()
            yield number, line_number, line
        if next(checksums, None) is not None:
            raise self._changed()

    def _changed(self) -> LitgenError:
        return LitgenError(
            f"The input {self.path} changed while the job was running. Put it back to resume, or choose another output."
        )

    def has_messages(self) -> bool:
        """In any shard, so that one command line serves for all."""
        return any(is_conversation(row.prompt) for row in replace(self, shard=(0, 1)))

    @property
    def _is_text(self) -> bool:
        return self.path.suffix.lower() == ".txt"

    def __iter__(self) -> Iterator[Row]:
        for number, line_number, line in self._verified_lines():
            row_id: Any = number
            try:
                values = self._values(line)
                row_id = _checked_id(values.pop("id", None), number)
                yield self._row(row_id, values)
            except LitgenError as error:
                yield Row(row_id, error=f"Line {line_number}: {error}")
            except RecursionError:
                yield Row(row_id, error=f"Line {line_number}: It is nested too deeply.")

    def _values(self, line: str) -> dict[str, Any]:
        if len(line) > MAX_LINE_CHARACTERS:
            raise LitgenError(f"It is longer than the limit of {MAX_LINE_CHARACTERS} characters.")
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
        return {name: value for name, value in values.items() if value is not None}

    def _row(self, row_id: Any, values: dict[str, Any]) -> Row:
        check_names(list(values), _KEYS)
        if ("prompt" in values) == ("messages" in values):
            raise LitgenError("It must have either prompt or messages.")
        is_chat = "messages" in values
        prompt = values.pop("messages" if is_chat else "prompt")
        if is_chat != is_conversation(prompt):
            raise LitgenError("messages is a list of objects with role and content, and prompt is text or token ids.")
        if self.params.seed is not None:
            mixed = hashlib.sha256(json.dumps([self.params.seed, row_id]).encode()).digest()
            values.setdefault("seed", int.from_bytes(mixed[:8], "big"))
        return Row(row_id, prompt, replace(self.params, **values))


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if repeated := [name for name, count in Counter(name for name, _ in pairs).items() if count > 1]:
        raise LitgenError(f"It has {repeated[0]} twice.")
    return dict(pairs)


def _checked_id(given: Any, number: int) -> Any:
    if given is None:
        return number
    if type(given) not in (str, int, float) or given != given or given in (float("inf"), float("-inf")):
        raise LitgenError("id must be a string or a number.")
    return given
