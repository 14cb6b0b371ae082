"""Time litgen beside its peers, turn about, and print a table. Nothing else should run meanwhile."""

import argparse
import re
from collections.abc import Callable, Sequence
from pathlib import Path

from llvmlite.binding import get_host_cpu_name

from benchmarks import accuracy, everyday, fastest, generating, gguf_files, serving, starting
from benchmarks.peers import HOME, THREADS
from benchmarks.table import Table


def _cpu_name() -> str:
    """Name the CPU and its microarchitecture, which a virtual machine often leaves out of the name."""
    match = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return f"{match[1]} ({get_host_cpu_name()})" if match else get_host_cpu_name()


def _chosen_sizes(available: Sequence[str]) -> list[str]:
    return [size for size in arguments.sizes if size in available]


def _fastest(table: Table) -> None:
    sizes = _chosen_sizes(fastest.SIZES)
    fastest.fastest(table, sizes=sizes, precisions=arguments.precisions, cases=arguments.cases, peers=arguments.peers)


def _accuracy(table: Table) -> None:
    accuracy.accuracy(table, sizes=_chosen_sizes(accuracy.SIZES), precisions=arguments.precisions)


GROUPS: dict[str, Callable[[Table], None]] = {
    "fastest": _fastest,
    "accuracy": _accuracy,
    **{
        group.__name__: group
        for topic in (generating, starting, serving, everyday, gguf_files)
        for group in topic.GROUPS
    },
}
SIZES = tuple(dict.fromkeys(fastest.SIZES + accuracy.SIZES))

parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
parser.add_argument("groups", nargs="*", metavar="GROUP", help=f"By default all: {', '.join(GROUPS)}.")
parser.add_argument("--rounds", type=int, default=5)
for flag, choices, groups in (
    ("--sizes", SIZES, "fastest and accuracy"),
    ("--precisions", fastest.PRECISIONS, "fastest and accuracy"),
    ("--cases", fastest.CASES, "fastest"),
    ("--peers", fastest.PEERS, "fastest"),
):
    parser.add_argument(flag, nargs="+", choices=choices, default=choices, help=f"For {groups}. By default all.")
arguments = parser.parse_args()
if unknown := set(arguments.groups) - set(GROUPS):
    parser.error(f"there is no group {', '.join(unknown)}")
HOME.mkdir(parents=True, exist_ok=True)
print(f"| {_cpu_name()}, {THREADS} threads | litgen | Against | Its figure | Ratio (range) |")
print("|---|---|---|---|---|", flush=True)
for group in arguments.groups or GROUPS:
    results = Table(arguments.rounds)
    with results.workers:
        GROUPS[group](results)
