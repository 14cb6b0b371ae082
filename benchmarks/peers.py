"""Each peer's own environment, and a handle on a worker that runs in one."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

HOME = Path(os.environ.get("XDG_CACHE_HOME", "~/.cache")).expanduser() / "litgen-peers"
WORKERS = Path(__file__).parent / "workers"
THREADS = len(os.sched_getaffinity(0))

_REQUIREMENTS = {
    "transformers": ["torch==2.13.0", "transformers[serving]==5.27.1", "peft==0.22.0", "lm-eval[api]==0.4.13"],
    "litgpt": ["torch==2.13.0", "litgpt==0.5.13", "requests", "tokenizers<0.24"],
    # From source, so that it uses this CPU's instructions.
    "llama_cpp": [
        "--no-binary=llama-cpp-python",
        "llama-cpp-python[server]==0.3.38",
        "gguf",
        "safetensors",
        "ml_dtypes",
    ],
    "chart": ["matplotlib>=3.9,<4"],
}


def python_of(peer: str) -> str:
    if peer in ("litgen", "start"):
        return sys.executable
    python, stamp, wanted = HOME / peer / "bin" / "python", HOME / peer / "installed", " ".join(_REQUIREMENTS[peer])
    if not stamp.exists() or stamp.read_text() != wanted:
        print(f"Installing {peer} in {HOME / peer}", file=sys.stderr)
        subprocess.run([sys.executable, "-m", "venv", HOME / peer], check=True)
        subprocess.run([python, "-m", "pip", "install", "-q", *_REQUIREMENTS[peer]], check=True, stdout=sys.stderr)
        stamp.write_text(wanted)
    return str(python)


class Worker:
    def __init__(self, peer: str, model: Path, **settings: Any) -> None:
        self.peer, self._log = peer, HOME / f"{peer}.log"
        loading = json.dumps({"model": str(model), "threads": THREADS, **settings})
        with self._log.open("a") as log:
            command = [python_of(peer), WORKERS / f"{peer}_worker.py", loading]
            self._process = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log, text=True
            )

    def call(self, name: str, **arguments: Any) -> Any:
        assert self._process.stdin and self._process.stdout
        time.sleep(0.2)  # the previous worker's threads spin for a moment
        print(json.dumps([name, arguments]), file=self._process.stdin, flush=True)
        if not (reply := self._process.stdout.readline()):
            raise SystemExit(f"The {self.peer} worker died. See {self._log}.")
        return json.loads(reply)

    def __enter__(self) -> "Worker":
        return self

    def __exit__(self, *_: object) -> None:
        self._process.communicate()
