"""Pick a command, run it, and turn what goes wrong into a line on stderr."""

import gc
import importlib
import io
import os
import sys
import warnings
from collections.abc import Sequence
from types import ModuleType
from typing import NoReturn

from litgen import cluster
from litgen.cli.arguments import parse
from litgen.errors import LitgenError
from litgen.options import ParallelOptions, pick

COMMANDS = {
    "generate_sequentially": "Continue a prompt, with the model's layers split across devices.",
    "chat": "Hold a conversation in the terminal.",
    "batch": "Work through a file of prompts. It resumes where it stopped.",
    "serve": "Serve the OpenAI API.",
    "plan": "Show what would go where and whether it fits, without fetching weights.",
    "save": "Write a sharded, optionally quantised or encrypted, checkpoint.",
    "bench": "Measure speed on this machine.",
    "download": "Fetch a checkpoint for use offline.",
}


def _overview() -> str:
    commands = "\n".join(f"  {name:23}{summary}" for name, summary in COMMANDS.items())
    return f"usage: litgen COMMAND CHECKPOINT [options]\n\n{commands}\n\n`litgen COMMAND -h` lists a command's options."


def _command(name: str) -> ModuleType:
    return importlib.import_module(f"litgen.cli.{name}")


def _dispatch(arguments: Sequence[str]) -> int:
    if not arguments or arguments[0] in ("-h", "--help"):
        print(_overview())
        return 0
    name = arguments[0].replace("-", "_")
    if name not in COMMANDS:
        raise LitgenError(f"There is no command {arguments[0]!r}. The commands are {', '.join(COMMANDS)}.")
    command = _command(name)
    others = [group for other in COMMANDS if name == "plan" for group in _command(other).OPTIONS]  # it plans their runs
    values = parse(
        name,
        command.__doc__ or "",
        command.OPTIONS,
        command.DEFAULTS,
        arguments[1:],
        others,
        getattr(command, "LEFT_OUT", ()),
    )
    if values is None:
        return 0
    parallel = pick(ParallelOptions, values)
    if parallel.ranks == 1 or name in ("plan", "save") or cluster.detect() is None:
        return command.run(values) or 0
    from litgen.distributed.parallel import launched_ranks

    with launched_ranks(parallel):  # only the first gets past this
        return command.run(values) or 0


def main(arguments: Sequence[str]) -> int:
    """Run a command line and return its exit status."""
    try:
        status = _dispatch(arguments)
        sys.stdout.flush()
        return status
    except BrokenPipeError:  # the reader has what it wanted, as with `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except (LitgenError, OSError) as error:
        print(f"litgen: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print(file=sys.stderr)
        return 130


def run() -> NoReturn:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")
    warnings.formatwarning = lambda message, *_, **__: f"litgen: {message}\n"
    gc.set_threshold(100_000)  # importing PyTorch makes many objects and no garbage
    status = main(sys.argv[1:])
    gc.freeze()  # nor is there any point in collecting on the way out
    sys.exit(status)
