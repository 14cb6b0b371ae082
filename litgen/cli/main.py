"""Pick a command, run it, and turn what goes wrong into a line on stderr."""

import gc
import importlib
import io
import os
import select
import sys
import warnings
from collections.abc import Sequence
from types import ModuleType
from typing import NoReturn

from litgen import cluster
from litgen.cli.arguments import parse
from litgen.cli.common import discard, say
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
    from litgen.executor.distributed.executor import launched_ranks

    with launched_ranks(parallel):  # only the first gets past this
        return command.run(values) or 0


def _stdout_has_no_reader() -> bool:
    poll = select.poll()
    poll.register(1, select.POLLERR | select.POLLHUP)
    return bool(poll.poll(0))


def _open_closed_streams() -> None:
    """Fill the descriptors that the shell closed, or the next file to be opened would receive their output."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            null = open(os.devnull, mode)  # noqa: SIM115  # it takes the lowest free descriptor
            os.set_inheritable(null.fileno(), True)
            setattr(sys, name, null)


def main(arguments: Sequence[str]) -> int:
    """Run a command line and return its exit status."""
    status = 0
    try:
        status = _dispatch(arguments)
        sys.stdout.flush()
        return status
    except (LitgenError, OSError) as error:
        if isinstance(error, BrokenPipeError) and _stdout_has_no_reader():  # it has what it wanted, as with `| head`
            discard(sys.stdout)
            return status
        say(f"litgen: error: {error}")
        return 1
    except KeyboardInterrupt:
        say("")
        return 130


def run() -> NoReturn:
    _open_closed_streams()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")
    warnings.formatwarning = lambda message, *_, **__: f"litgen: {message}\n"
    gc.set_threshold(100_000)  # importing PyTorch makes many objects and no garbage
    status = main(sys.argv[1:])
    gc.freeze()  # nor is there any point in collecting on the way out
    sys.exit(status)
