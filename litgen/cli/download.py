"""Fetch a checkpoint from the Hugging Face Hub for use offline, and print its folder.

Only the files that litgen reads are fetched.
"""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from litgen.source import Source


@dataclass(frozen=True)
class DownloadOptions:
    """What to fetch.

    Args:
        tokenizer_only: Leave out the weights.
        checkpoint_dir: Write to DIR/org/name in place of the Hub's cache.
        revision: A branch, tag or commit.
        json: Print the folder as JSON.
    """

    tokenizer_only: bool = False
    checkpoint_dir: str | None = None
    revision: str | None = None
    json: bool = False


OPTIONS = (DownloadOptions,)
DEFAULTS: dict[str, Any] = {}


def run(values: dict[str, Any]) -> None:
    into = None if values["checkpoint_dir"] is None else Path(values["checkpoint_dir"]).expanduser()
    source = Source(values["checkpoint"], values["revision"])
    folder = source.download(tokenizer_only=values["tokenizer_only"], into=into)
    print(json.dumps({"folder": str(folder)}, ensure_ascii=False) if values["json"] else folder)
