"""A worker holds one loaded model, in its own process and environment, and answers calls as lines of JSON."""

import json
import os
import sys
import time
from collections.abc import Callable
from typing import Any


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def mean_seconds(work: Callable[[], object]) -> float:
    """Of as many calls as take a fifth of a second."""
    calls, start = 0, time.perf_counter()
    while (spent := time.perf_counter() - start) < 0.2:
        work()
        calls += 1
    return spent / calls


def serve(contender: Callable[..., Any]) -> None:
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # libraries print
    loaded = contender(**json.loads(sys.argv[1]))
    for line in sys.stdin:
        name, arguments = json.loads(line)
        print(json.dumps(getattr(loaded, name)(**arguments)), file=replies, flush=True)
