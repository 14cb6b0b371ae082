"""Each peer's own environment, and a handle on a worker that runs in one."""

import ctypes.util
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
# vLLM publishes no CPU wheel on PyPI, so it takes part only if you have installed a CPU build in this environment.
VLLM_PYTHON = HOME / "vllm" / "bin" / "python"

NO_USAGE_REPORTS = {
    "OPENVINO_TELEMETRY_OPTOUT": "1",
    "CI": "true",  # for older releases of OpenVINO's telemetry
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "DO_NOT_TRACK": "1",
}

_IN_OUR_ENVIRONMENT = ("litgen", "start", "transformers", "bandwidth")
_REQUIREMENTS = {
    "transformers_tools": ["torch==2.16.0", "transformers[serving]==5.27.1", "peft==0.22.0", "lm-eval[api]==0.4.13"],
    "litgpt": ["torch==2.16.0", "litgpt==0.5.13", "requests", "tokenizers<0.24"],
    # From source, so that it uses this CPU's instructions.
    "llama_cpp": [
        "--no-binary=llama-cpp-python",
        "llama-cpp-python[server]==0.3.38",
        "gguf",
        "safetensors",
        "ml_dtypes",
    ],
    # The exporter asks for a PyTorch before 2.16.
    "openvino": ["torch==2.15.0", "openvino-genai==2026.5.1.0", "optimum-intel==2.4.1", "nncf==3.5.0"],
    "chart": ["matplotlib>=3.11,<4"],
}


def python_of(peer: str) -> str:
    if peer in _IN_OUR_ENVIRONMENT:
        return sys.executable
    if peer == "vllm":
        return str(VLLM_PYTHON)
    python, stamp, wanted = HOME / peer / "bin" / "python", HOME / peer / "installed", " ".join(_REQUIREMENTS[peer])
    if not stamp.exists() or stamp.read_text() != wanted:
        print(f"Installing {peer} in {HOME / peer}", file=sys.stderr)
        subprocess.run([sys.executable, "-m", "venv", HOME / peer], check=True)
        subprocess.run([python, "-m", "pip", "install", "-q", *_REQUIREMENTS[peer]], check=True, stdout=sys.stderr)
        if peer == "openvino":  # the export needs no torchvision, and fails on one built for another PyTorch
            subprocess.run([python, "-m", "pip", "uninstall", "-q", "-y", "torchvision"], check=True, stdout=sys.stderr)
        stamp.write_text(wanted)
    return str(python)


def _environment(peer: str) -> dict[str, str]:
    environment = os.environ | NO_USAGE_REPORTS
    if peer == "vllm":  # its manual asks for these two, for speed
        openmp = VLLM_PYTHON.parents[1].glob("lib/libiomp5.so")
        preloaded = [ctypes.util.find_library("tcmalloc_minimal"), *map(str, openmp)]
        environment["LD_PRELOAD"] = ":".join(filter(None, preloaded))
        environment["KMP_BLOCKTIME"] = "5"  # ms of spinning, as it sets when it binds threads itself
    return environment


class Worker:
    def __init__(self, peer: str, model: Path | None = None, **settings: Any) -> None:
        self.peer, self._log = peer, HOME / f"{peer}.log"
        if model is not None:
            settings["model"] = str(model)
        loading = json.dumps({"threads": THREADS, **settings})
        with self._log.open("a") as log:
            command = [python_of(peer), WORKERS / f"{peer}_worker.py", loading]
            self._process = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                env=_environment(peer),
            )

    def call(self, name: str, **arguments: Any) -> Any:
        assert self._process.stdin and self._process.stdout
        time.sleep(0.2)  # the previous worker's threads spin for a moment
        print(json.dumps([name, arguments]), file=self._process.stdin, flush=True)
        if not (reply := self._process.stdout.readline()):
            raise SystemExit(f"The {self.peer} worker died. See {self._log}.")
        return json.loads(reply)

    def close(self) -> None:
        if self._process.returncode is None:
            self._process.communicate()

    def __enter__(self) -> "Worker":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
