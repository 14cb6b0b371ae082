"""Pick a command, run it, and turn what goes wrong into a line on stderr.

A command is a module of this package. Its docstring opens its help, and `run(checkpoint, *, ...)` does its work. Each
keyword parameter of `run` is annotated with a dataclass, whose fields become flags. The module may also define
`DEFAULTS`, which override those fields' own, and `LEFT_OUT`, the fields that get no flag.
"""

import gc
import importlib
import io
import os
import select
import sys
import warnings
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from types import ModuleType
from typing import NoReturn, get_type_hints

from litgen import cluster
from litgen.cli.arguments import option_names, parse
from litgen.cli.common import discard, log
from litgen.errors import LitgenError
from litgen.options import LLMOptions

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


def _import_command(name: str) -> ModuleType:
    return importlib.import_module(f"litgen.cli.{name}")


def _option_groups(command: ModuleType) -> dict[str, type]:
    """Return the dataclass that each keyword parameter of a command's `run` takes."""
    annotations = get_type_hints(command.run)
    return {name: group for name, group in annotations.items() if name not in ("checkpoint", "return")}


def _all_option_names() -> list[str]:
    groups = [group for name in COMMANDS for group in _option_groups(_import_command(name)).values()]
    return option_names(*groups)


def _join_cluster(name: str, llm_options: object) -> AbstractContextManager[object]:
    """Return a context that only rank 0 enters, if a launcher started several. The others serve it as workers."""
    if name in ("plan", "save") or not isinstance(llm_options, LLMOptions):  # these start no workers
        return nullcontext()
    if llm_options.parallel.ranks == 1 or cluster.detect() is None:
        return nullcontext()
    from litgen.generate.llm import launched_ranks

    return launched_ranks(llm_options.parallel)


def _dispatch(argv: Sequence[str]) -> int:
    if not argv or argv[0] in ("-h", "--help"):
        print(_overview())
        return 0
    name = argv[0].replace("-", "_")
    if name not in COMMANDS:
        raise LitgenError(f"There is no command {argv[0]!r}. The commands are {', '.join(COMMANDS)}.")

    command = _import_command(name)
    groups = _option_groups(command)
    arguments = parse(
        command=name,
        description=command.__doc__ or "",
        groups=list(groups.values()),
        defaults=getattr(command, "DEFAULTS", {}),
        argv=argv[1:],
        left_out=getattr(command, "LEFT_OUT", ()),
        ignored_in_files=_all_option_names() if name == "plan" else (),  # it takes any command's run file
    )
    if arguments is None:
        return 0
    keywords = dict(zip(groups, arguments.groups, strict=True))
    with _join_cluster(name, keywords.get("llm_options")):
        return command.run(arguments.checkpoint, **keywords) or 0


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


def main(argv: Sequence[str]) -> int:
    """Run a command line and return its exit status."""
    status = 0
    try:
        status = _dispatch(argv)
        sys.stdout.flush()
        return status
    except (LitgenError, OSError) as error:
        if isinstance(error, BrokenPipeError) and _stdout_has_no_reader():  # it has what it wanted, as with `| head`
            discard(sys.stdout)
            return status
        log(f"litgen: error: {error}")
        return 1
    except KeyboardInterrupt:
        log("")
        return 130


def run() -> NoReturn:
    """Set up the process, run its command line and exit. This is the `litgen` program."""
    _open_closed_streams()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")
    warnings.formatwarning = lambda message, *_, **__: f"litgen: {message}\n"
    gc.set_threshold(100_000)  # importing PyTorch makes many objects and no garbage
    status = main(sys.argv[1:])
    gc.freeze()  # nor is there any point in collecting on the way out
    sys.exit(status)
