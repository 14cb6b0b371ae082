"""Time litgen beside its peers, turn about, and print a table. Nothing else should run meanwhile."""

import argparse
from collections.abc import Callable
from functools import partial

from benchmarks import everyday, generating, serving, starting
from benchmarks.peers import HOME, THREADS
from benchmarks.table import Table

GROUPS: dict[str, Callable[[Table], None]] = {
    "135M": partial(generating.one_stream, size="135M", names=("llama.cpp", "transformers", "LitGPT")),
    "1B": partial(generating.one_stream, size="1B"),
    **{
        f"{size}-{kind}": partial(generating.one_stream, size=size, quantize=kind)
        for size in ("135M", "1B")
        for kind in ("int8", "int4")
    },
    **{group.__name__: group for topic in (generating, starting, serving, everyday) for group in topic.GROUPS},
}

parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
parser.add_argument("groups", nargs="*", metavar="GROUP", help=f"By default all: {', '.join(GROUPS)}.")
parser.add_argument("--rounds", type=int, default=5)
arguments = parser.parse_args()
if unknown := set(arguments.groups) - set(GROUPS):
    parser.error(f"there is no group {', '.join(unknown)}")
HOME.mkdir(parents=True, exist_ok=True)
print(f"| {THREADS} threads | litgen | Against | Its figure | Ratio (range) |\n|---|---|---|---|---|")
for group in arguments.groups or GROUPS:
    results = Table(arguments.rounds)
    with results.workers:
        GROUPS[group](results)
