"""Mean KL divergence from transformers' float32, over every position of some prose.

The float32 logits and each peer's divergence are kept on disk, so a second run computes only litgen's.
"""

import hashlib
import json
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from itertools import product
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import torch

from benchmarks import models
from benchmarks.generating import PASSAGE
from benchmarks.peers import HOME, Worker
from benchmarks.table import Table
from litgen import Tokenizer

SIZES = ("135M", "1.7B", "gpt2", "pythia-14m")
_IN_FLOAT16 = ("gpt2", "pythia-14m")
_TEXT_TOKENS = 256


def _texts(size: str) -> list[list[int]]:
    """Tokenise a short story and the start of two chapters of Python's manual."""
    tokenizer = Tokenizer(models.hugging_face(size))
    manual = " ".join(f"{topics['objects']} {topics['execmodel']}".split())
    tokens = tokenizer.encode(manual)
    num_texts = 1 if size in _IN_FLOAT16 else 6  # transformers' float16 is very slow on most CPUs
    pieces = [tokens[index * _TEXT_TOKENS : (index + 1) * _TEXT_TOKENS] for index in range(num_texts)]
    return [tokenizer.encode(PASSAGE), *pieces]


def _mean_divergence(exact_path: Path, other_path: Path) -> float:
    exact_logits = torch.from_numpy(np.load(exact_path))  # (positions, vocabulary)
    other_logits = torch.from_numpy(np.load(other_path))
    total = 0.0
    for exact, other in zip(exact_logits.split(64), other_logits.split(64), strict=True):
        # In float32, rounding would be as large as the smallest divergences.
        exact = exact.double().log_softmax(-1)
        other = other.double().log_softmax(-1)
        total += float((exact.exp() * (exact - other)).sum())
    return total / len(exact_logits)


class Reference:
    """One model's float32 logits on the texts."""

    def __init__(self, size: str) -> None:
        self.texts = _texts(size)
        digest = hashlib.sha256(json.dumps(self.texts).encode()).hexdigest()[:12]  # the manual varies with Python
        self.folder = HOME / "accuracy" / f"{size}-{digest}"
        self.folder.mkdir(parents=True, exist_ok=True)
        self.logits = self.folder / "float32.npy"
        if not self.logits.exists():
            draft = self.folder / "draft.npy"
            self._save_logits(Worker("transformers", models.hugging_face(size), dtype="float32"), draft)
            draft.rename(self.logits)

    def _save_logits(self, worker: Worker, path: Path) -> None:
        with worker:
            worker.call("save_logits", texts=self.texts, path=str(path))

    def divergence(self, worker: Worker) -> float:
        with tempfile.TemporaryDirectory(dir=self.folder) as folder:
            path = Path(folder) / "logits.npy"
            self._save_logits(worker, path)
            return _mean_divergence(self.logits, path)

    def cached_divergence(self, name: str, start: Callable[[], Worker]) -> float:
        path = self.folder / f"{name}.txt"
        if not path.exists():
            path.write_text(str(self.divergence(start())))
        return float(path.read_text())


def _start_llama_cpp(size: str, kind: str) -> Worker:
    return Worker("llama_cpp", models.gguf(size, kind), flash=False)


def accuracy(table: Table, *, sizes: Sequence[str], precisions: Sequence[str]) -> None:
    """Print litgen's divergence beside a peer's at the same precision. A ratio below 1 is in litgen's favour."""
    for size, precision in product(sizes, precisions):
        folder = models.hugging_face(size)
        options = {} if precision == "16-bit" else {"quantize": precision}
        if size in _IN_FLOAT16:
            if precision != "16-bit":
                continue
            options["precision"] = "16-true"
            peer = "transformers float16"
            start_peer = partial(Worker, "transformers", folder, dtype="float16")
        else:
            kind = models.GGUF_KINDS.get(precision, "F16")
            peer = f"llama.cpp {kind}"
            start_peer = partial(_start_llama_cpp, size, kind)
        reference = Reference(size)
        theirs = reference.cached_divergence(peer, start_peer)
        ours = reference.divergence(Worker("litgen", folder, max_batch_size=1, **options))
        table.note(f"{size} {precision} KL divergence", f"{ours:.3g}", peer, f"{theirs:.3g}", ours / theirs)
