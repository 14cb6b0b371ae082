"""Edits and log-probabilities are worked out for all rows together, and each row gets what it would get alone."""

import random
from collections import Counter

import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

from litgen import SamplingParams, ops
from litgen.engine.logits_processor import LogitsProcessor
from litgen.executor.io import LogprobsRow, SamplingBatch, placeholder
from litgen.executor.sampler import Sampler
from litgen.ops.backend import SamplingMetadata
from litgen.text.defaults import TokenBans

VOCAB_SIZE = 200
GREEDY = SamplingMetadata(temperature=0.0, top_k=0, top_p=1.0, min_p=0.0, uniform=0.0)


def batch_of(edits, num_rows):
    logprobs = [LogprobsRow(row, 2, placeholder(row)) for row in range(num_rows)]
    return SamplingBatch(list(range(num_rows)), [GREEDY] * num_rows, edits, logprobs)


def penalised_alone(logits, params, prompt, output):
    """Apply transformers' repetition penalty, then OpenAI's formula."""
    known = torch.tensor([[token for token in prompt + output if token < VOCAB_SIZE]], dtype=torch.int64)
    logits = transformers.RepetitionPenaltyLogitsProcessor(params.repetition_penalty)(known, logits[None])[0]
    for token, count in Counter(output).items():
        logits[token] -= params.presence_penalty + params.frequency_penalty * count
    return logits


@pytest.mark.parametrize("seed", range(4))
def test_penalties_of_rows_with_unequal_histories_and_rejected_drafts(seed, monkeypatch):
    draw = random.Random(seed)
    logits = torch.randn(12, VOCAB_SIZE)
    expected = logits.clone()
    edits = {}
    for row in draw.sample(range(12), 9):
        params = SamplingParams(
            repetition_penalty=draw.choice([1.0, 0.7, 1.3]),
            presence_penalty=draw.choice([0, 0.5]),
            frequency_penalty=draw.choice([0, -0.3]),
        )
        prompt = draw.choices(range(VOCAB_SIZE + 20), k=draw.choice([1, 150]))
        processor = LogitsProcessor(params, TokenBans(), len(prompt), (), VOCAB_SIZE)
        output = []
        for _ in range(draw.choice([0, 3, 150])):
            rejected = draw.choices(range(VOCAB_SIZE + 20), k=2)
            processor.edits(len(prompt + output) + 2, prompt + output, rejected)
            output.append(draw.randrange(VOCAB_SIZE))
        draft = draw.choices(range(VOCAB_SIZE), k=draw.choice([0, 3]))
        edits[row] = processor.edits(len(prompt + output + draft), prompt + output, draft)
        expected[row] = penalised_alone(logits[row], params, prompt, output + draft)

    given = []
    sample = ops.sample
    monkeypatch.setattr(ops, "sample", lambda edited, sampling: given.append(edited) or sample(edited, sampling))
    result = Sampler(VOCAB_SIZE)(logits, batch_of(edits, 12)).to_model_output()
    torch.testing.assert_close(given[0], expected)
    for row, token in enumerate(result.sampled_token_ids):
        assert result.logprobs[row][token] == pytest.approx(logits[row].log_softmax(-1)[token].item(), abs=1e-5)


class Counting(TorchDispatchMode):
    num_operations = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.num_operations += 1
        return op(*args, **kwargs or {})


def test_more_rows_take_no_more_operations(simulated):
    params = SamplingParams(repetition_penalty=1.2, frequency_penalty=0.1)
    processor = LogitsProcessor(params, TokenBans(suppress_tokens=[5]), 1, (), VOCAB_SIZE)
    counts = []
    for num_rows in (2, 40):
        logits = torch.randn(num_rows, VOCAB_SIZE).to("sim:0")
        batch = batch_of({row: processor.edits(3, [1, 2, 3], []) for row in range(num_rows)}, num_rows)
        with Counting() as counting:
            Sampler(VOCAB_SIZE)(logits, batch)
        counts.append(counting.num_operations)
    assert counts[0] == counts[1] > 0
