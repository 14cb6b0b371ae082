"""The sampling kernel, in Triton's interpreter or on a GPU, against the reference and transformers' filters."""

import random

import numpy as np
import pytest
import torch
import transformers

from litgen.ops import reference
from litgen.ops.backend import SamplingMetadata
from litgen.ops.cuda import launch, sampling

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@pytest.fixture(autouse=True)
def _several_blocks(monkeypatch):
    monkeypatch.setattr(sampling, "_BLOCK", 64)
    if DEVICE == "cpu":
        monkeypatch.setattr(launch, "run", lambda kernel, grid, given, constants: kernel[grid](*given, **constants))


def sample(logits, settings, vocab_size=None):
    tokens = torch.empty(len(logits), dtype=torch.int32, device=DEVICE)
    on_device = torch.from_numpy(np.array(settings, np.float32)).to(DEVICE)
    sampling.sample_into(tokens, logits.to(DEVICE), on_device, vocab_size or logits.shape[1])
    return tokens.tolist()


@pytest.mark.parametrize("ties", [False, True])
def test_the_references_tokens(ties):
    draw = random.Random(ties)
    settings = [
        SamplingMetadata(
            temperature=draw.choice([0, 1e-38, 0.5, 1, 1, 3]),
            top_k=draw.choice([0, 0, 2, 20, 100, 1000]),  # also past a block, and past the vocabulary
            top_p=draw.choice([1, 1, 1e-9, 0.3, 0.9]),
            min_p=draw.choice([0, 0, 0.05, 1]),
            uniform=draw.random(),
        )
        for _ in range(24)
    ]
    logits = torch.randn(len(settings), 160) * 2
    logits[:, ::7] = -torch.inf
    logits[:, 150:] = 99  # rows of the head that are not tokens
    if ties:
        logits = logits.round().half()
    assert sample(logits, settings, 150) == reference.sample(logits[:, :150], settings).tolist()


def test_the_first_and_last_tokens_that_transformers_keeps():
    logits = torch.randn(1, 150) * 2
    scores = transformers.TopKLogitsWarper(30)(None, logits / 0.8)
    scores = transformers.MinPLogitsWarper(0.02)(None, transformers.TopPLogitsWarper(0.9)(None, scores))
    kept = scores[0].isfinite().nonzero()[:, 0].tolist()
    settings = [SamplingMetadata(0.8, 30, 0.9, 0.02, uniform) for uniform in (0, 1 - 2**-24)]
    assert sample(logits.repeat(2, 1), settings) == [kept[0], kept[-1]]


@pytest.mark.parametrize("temperature", [0, 1])
def test_logits_that_are_not_numbers(temperature):
    logits = torch.zeros(4, 150)
    logits[0, 70] = torch.nan
    logits[1, 149] = torch.inf
    logits[2] = -torch.inf
    assert sample(logits, [SamplingMetadata(temperature, 0, 1, 0, 0)] * 4) == [-1, -1, -1, 0]
