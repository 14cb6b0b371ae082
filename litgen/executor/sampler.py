"""Turn a step's logits into tokens and log-probabilities, on the logits' device and without waiting for it."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from litgen import ops
from litgen.executor.io import INVALID_TOKEN, LogitEdits, Logprobs, LogprobsRow, ModelOutput, SamplingBatch
from litgen.ops.streams import DEVICE_MODULES
from litgen.ops.transfer import upload
from litgen.planner.memory_estimate import LOGPROB_ROWS_ON_CPU


class _LogprobsTensors(NamedTuple):
    rows: list[int]
    token_ids: Tensor  # (rows, top + 1) the likeliest tokens, then the actual one
    logprobs: Tensor  # (rows, top + 1)


@dataclass
class SamplerOutput:
    """A step's results, whose copies to the host may still be under way."""

    token_ids: Tensor  # on the device, where the next step can read them at once
    host_token_ids: Tensor
    host_logprobs: list[_LogprobsTensors] = field(default_factory=list)

    def to_model_output(self) -> ModelOutput:
        """Read the results. The step must have finished."""
        by_row: dict[int, Logprobs] = {}
        for rows, token_ids, logprobs in self.host_logprobs:
            for row, ids, values in zip(rows, token_ids.tolist(), logprobs.tolist(), strict=True):
                by_row[row] = dict(zip(ids, values, strict=True))
        return ModelOutput(self.host_token_ids.tolist(), by_row)


def _to_host(tensor: Tensor) -> Tensor:
    return tensor.to("cpu", non_blocking=tensor.device.type in DEVICE_MODULES)


def _apply_edits(logits: Tensor, edits: LogitEdits) -> None:
    """Edit one row of float32 logits in place."""
    device = logits.device
    if edits.repeated_ids is not None:
        ids = upload(edits.repeated_ids, device)
        seen = logits[ids]
        logits[ids] = torch.where(seen < 0, seen * edits.repetition_penalty, seen / edits.repetition_penalty)
    if edits.penalised_ids is not None and edits.penalties is not None:
        logits[upload(edits.penalised_ids, device)] -= upload(edits.penalties, device)
    if edits.banned_ids is not None:
        logits.index_fill_(0, upload(edits.banned_ids, device), -torch.inf)
    if edits.allowed is not None:
        logits.masked_fill_(upload(~edits.allowed[: len(logits)], device), -torch.inf)


def _compute_logprobs(logits: Tensor, wanted: list[LogprobsRow], sampled: Tensor) -> list[_LogprobsTensors]:
    """Normalise a few rows at a time on the CPU, so that no copy of all the logits is held."""
    by_num_top = defaultdict(list)
    for entry in wanted:
        by_num_top[min(entry.num_top, logits.shape[1])].append((entry.row, entry.token_id))
    rows_at_once = LOGPROB_ROWS_ON_CPU if logits.is_cpu else len(logits)
    results = []
    for num_top, entries in by_num_top.items():
        for start in range(0, len(entries), rows_at_once):
            on_host = np.array(entries[start : start + rows_at_once], np.int64).T.copy()
            rows, actual = upload(on_host, logits.device)
            if on_host[1].min() < 0:
                drawn = sampled[(-1 - actual).clamp(min=0)].clamp(min=0)
                actual = torch.where(actual < 0, drawn, actual)
            logprobs = logits[rows].float().log_softmax(-1)
            token_ids = torch.cat([logprobs.topk(num_top).indices, actual[:, None]], 1)
            values = logprobs.gather(1, token_ids)
            results.append(_LogprobsTensors(on_host[0].tolist(), _to_host(token_ids), _to_host(values)))
    return results


class Sampler:
    def __init__(self, vocab_size: int) -> None:
        """Sample from the first `vocab_size` logits: a head may have more rows than the tokenizer has tokens."""
        self._vocab_size = vocab_size

    def __call__(self, logits: Tensor, batch: SamplingBatch) -> SamplerOutput:
        token_ids = self._sample(logits, batch)
        return SamplerOutput(token_ids, _to_host(token_ids), _compute_logprobs(logits, batch.logprobs, token_ids))

    def _sample(self, logits: Tensor, batch: SamplingBatch) -> Tensor:
        if not batch.rows:
            return logits.new_empty(0, dtype=torch.int32)
        if len(batch.rows) < len(logits):
            logits = logits[upload(np.array(batch.rows, np.int64), logits.device)]
        if self._vocab_size < logits.shape[1]:
            logits = logits[:, : self._vocab_size]
        if not batch.edits:
            return ops.sample(logits, batch.params)

        is_valid = logits.amax(-1).isfinite()  # before a mask can hide a NaN
        logits = logits.to(torch.float32, copy=True)
        for index, edits in batch.edits.items():
            _apply_edits(logits[index], edits)
        return torch.where(is_valid, ops.sample(logits, batch.params), INVALID_TOKEN)
