"""Check the GPU path on this machine's cards and time it. The last lines are a report to paste."""

import argparse
import platform
import subprocess
import sys
import time
import tomllib
from contextlib import suppress
from pathlib import Path

import torch

_ROW_SECONDS = 240  # a row that takes longer has hung


def _describe_machine() -> list[str]:
    import triton

    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    driver = "unknown"
    with suppress(OSError, subprocess.SubprocessError, IndexError):
        query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
        driver = subprocess.check_output(query, text=True, timeout=10).split()[0]
    lines = [
        f"litgen {project['version']}, Python {platform.python_version()}, torch {torch.__version__}, "
        f"Triton {triton.__version__}, CUDA {torch.version.cuda}, driver {driver}"
    ]
    for index in range(torch.cuda.device_count()):
        card = torch.cuda.get_device_properties(index)
        lines.append(f"cuda:{index}: {card.name}, sm_{card.major}{card.minor}, {card.total_memory / 2**30:.0f} GiB")
    return lines


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("rows", nargs="*", type=int, help="the numbers of the rows to run; by default all")
    parser.add_argument("--minutes", type=float, default=8, help="stop after this long")
    parser.add_argument("--here", type=int, metavar="ROW", help="run one row in this process, as for a debugger")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("PyTorch sees no GPU")
    from benchmarks.gpu.rows import make_rows  # these import Triton
    from benchmarks.gpu.runner import run_here, run_in_process

    rows = dict(enumerate(make_rows(), start=1))
    if not {*arguments.rows, arguments.here} <= {*rows, None}:
        parser.error(f"the rows are numbered 1 to {len(rows)}")
    if arguments.here is not None:
        cards = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
        result = run_here(rows[arguments.here], cards)
        print(result.detail)
        return int(not result.passed)

    deadline = time.monotonic() + 60 * arguments.minutes
    numbers = arguments.rows or list(rows)
    lines = []
    num_passed = 0
    for number in numbers:
        start = time.monotonic()
        outcome = f"NOT RUN: out of time; run `python -m benchmarks.gpu {number}`"
        if start < deadline:
            command = [sys.executable, "-m", "benchmarks.gpu", "--here", str(number)]
            result = run_in_process(command, min(_ROW_SECONDS, deadline - start))
            num_passed += result.passed
            outcome = f"{'ok' if result.passed else 'FAILED'}: {result.detail}"
        lines.append(f"| {number} | {rows[number].title} | {outcome} | {time.monotonic() - start:.0f} |")
        print(lines[-1], flush=True)
    header = ["| | Row | Result | Seconds |", "|---|---|---|---|"]
    print("", *_describe_machine(), "", *header, *lines, "", f"{num_passed} of {len(numbers)} rows passed.", sep="\n")
    return int(num_passed < len(numbers))


if __name__ == "__main__":
    sys.exit(main())
