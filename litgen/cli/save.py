"""Write a checkpoint as litgen would load it: fused, quantised and with any merged adapter, beside its tokenizer.

It streams, so it needs neither GPUs nor the memory to hold the model. Any devices or ranks can load the result.
"""

import json
import signal
import sys
from dataclasses import dataclass

from litgen.cli.arguments import option_names
from litgen.cli.common import log, open_text
from litgen.errors import LitgenError
from litgen.options import AdapterOptions, ContextOptions, EngineOptions, LLMOptions, SaveOptions

# A save does not depend on where or how it will run.
LEFT_OUT = ("devices", "split", "max_memory", "processes", *option_names(AdapterOptions, ContextOptions, EngineOptions))


@dataclass(frozen=True)
class OutputOptions:
    """Where to save.

    Args:
        output: A folder, or an s3:// prefix.
        json: Print the output's name as JSON.
    """

    output: str | None = None
    json: bool = False


def run(checkpoint: str, *, options: OutputOptions, save_options: SaveOptions, llm_options: LLMOptions) -> None:
    if options.output is None:
        raise LitgenError("Say where to save with --output DIR.")
    source, tokenizer = open_text(checkpoint, llm_options)
    from litgen.generate.saving import save_checkpoint

    previous_handler = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so that it cleans up
    try:
        save_checkpoint(source, tokenizer, llm_options, options.output, save_options)
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
    log(f"Saved to {options.output}")
    if options.json:
        print(json.dumps({"output": options.output}, ensure_ascii=False))
