"""Write a checkpoint as litgen would load it: fused, quantised and with any merged adapter, beside its tokenizer.

It streams, so it needs neither GPUs nor the memory to hold the model. Any devices or ranks can load the result.
"""

import json
import signal
import sys
from dataclasses import dataclass
from typing import Any

from litgen.cli.common import open_text, say
from litgen.errors import LitgenError
from litgen.options import LoadOptions, ParallelOptions, SaveOptions, TextOptions, pick


@dataclass(frozen=True)
class OutputOptions:
    """Where to save.

    Args:
        output: A folder, or an s3:// prefix.
        json: Print the output's name as JSON.
    """

    output: str | None = None
    json: bool = False


OPTIONS = (OutputOptions, SaveOptions, LoadOptions, ParallelOptions, TextOptions)
DEFAULTS: dict[str, Any] = {}
LEFT_OUT = ("devices", "split", "max_memory", "processes")  # a save does not depend on where it will run


def run(values: dict[str, Any]) -> None:
    if values["output"] is None:
        raise LitgenError("Say where to save with --output DIR.")
    source, tokenizer = open_text(values)
    from litgen.generate.saving import save_checkpoint

    loading, saving = pick(LoadOptions, values), pick(SaveOptions, values)
    previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so that it cleans up
    try:
        save_checkpoint(source, tokenizer, loading, values["tensor_parallel"], values["output"], saving)
    finally:
        signal.signal(signal.SIGTERM, previous)
    say(f"Saved to {values['output']}")
    if values["json"]:
        print(json.dumps({"output": values["output"]}, ensure_ascii=False))
