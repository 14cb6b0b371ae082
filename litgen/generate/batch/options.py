"""The options of a batch job."""

import re
from dataclasses import dataclass
from typing import Literal, NamedTuple

from litgen.errors import LitgenError


@dataclass(frozen=True)
class BatchOptions:
    """The job.

    Args:
        input: JSON Lines with prompt or messages, and optionally id and sampling options; or a .txt file of prompts.
        output: The JSON Lines file to write. The job is recorded beside it.
        shard: I/N takes every Nth row, starting at row I, counted from 0.
        prompt_style: chat puts text prompts through the checkpoint's template, and auto does if there is one.
        sys_prompt: A system message to put before such prompts.
        json: Print the summary as JSON, on stdout.
    """

    input: str | None = None
    output: str | None = None
    shard: str = "0/1"
    prompt_style: Literal["auto", "chat", "raw"] = "raw"
    sys_prompt: str | None = None
    json: bool = False


class Shard(NamedTuple):
    """Every Nth row of the input, starting at row `offset`, counted from 0."""

    offset: int = 0
    num_shards: int = 1

    @classmethod
    def parse(cls, text: str) -> "Shard":
        """Parse the `shard` option."""
        parts = re.fullmatch(r"(\d{1,9})/(\d{1,9})", str(text))
        if not parts or int(parts[1]) >= int(parts[2]):
            raise LitgenError(f"shard must be I/N with I from 0 to N - 1, such as 0/4, not {text!r}.")
        return cls(int(parts[1]), int(parts[2]))
