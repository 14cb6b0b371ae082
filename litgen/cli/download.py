"""Fetch a checkpoint from the Hugging Face Hub for use offline, and print its folder.

Only the files that litgen reads are fetched. For a GGUF model, the path of its file is printed.
"""

import json
from dataclasses import dataclass
from pathlib import Path

from litgen.source import VOCABULARY_FILES, Source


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


def run(checkpoint: str, *, options: DownloadOptions) -> None:
    into = None
    if options.checkpoint_dir is not None:
        into = Path(options.checkpoint_dir).expanduser()
    wanted_files = VOCABULARY_FILES if options.tokenizer_only else ()
    source = Source(checkpoint, options.revision, wanted_files=wanted_files)
    path = source.download(tokenizer_only=options.tokenizer_only, into=into)
    if not options.json:
        print(path)
    elif source.gguf is None:
        print(json.dumps({"folder": str(path)}, ensure_ascii=False))
    else:
        print(json.dumps({"folder": str(path.parent), "file": str(path)}, ensure_ascii=False))
