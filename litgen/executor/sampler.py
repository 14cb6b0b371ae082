"""Turn a step's logits into tokens and log-probabilities, on the logits' device and without waiting for it."""

from collections import defaultdict
from collections.abc import Mapping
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


def _apply_penalties(logits: Tensor, edits: Mapping[int, LogitEdits]) -> None:
    """Penalise the tokens of all rows at once. Every row of the batch takes as many tokens as the longest."""
    by_row = {row: edit.penalties for row, edit in edits.items() if edit.penalties is not None}
    if not by_row:
        return
    shape = (len(logits), max(len(penalties.token_ids) for penalties in by_row.values()))
    host_ids = np.zeros(shape, np.int32)
    host_subtracted = np.zeros(shape, np.float32)
    host_repetition = np.ones((len(logits), 1), np.float32)
    for row, (token_ids, repetition, subtracted) in by_row.items():
        size = len(token_ids)
        host_ids[row, :size] = token_ids
        host_subtracted[row, :size] = subtracted
        host_repetition[row, 0] = repetition
        if size < shape[1]:  # the padding repeats the first token, and so writes the same value again
            host_ids[row, size:] = token_ids[0]
            host_subtracted[row, size:] = subtracted[0]

    ids = upload(host_ids, logits.device).long()
    factors = upload(host_repetition, logits.device)
    seen = logits.gather(1, ids)
    seen = torch.where(seen < 0, seen * factors, seen / factors)
    logits.scatter_(1, ids, seen - upload(host_subtracted, logits.device))


def _apply_bans(logits: Tensor, edits: Mapping[int, LogitEdits]) -> None:
    vocab_size = logits.shape[1]
    banned = [row * vocab_size + edit.banned_ids for row, edit in edits.items() if edit.banned_ids is not None]
    if banned:
        logits.view(-1).index_fill_(0, upload(np.concatenate(banned), logits.device), -torch.inf)


def _apply_grammars(logits: Tensor, edits: Mapping[int, LogitEdits]) -> None:
    allowed = {row: edit.allowed for row, edit in edits.items() if edit.allowed is not None}
    if not allowed:
        return
    is_forbidden = np.zeros(logits.shape, bool)
    for row, mask in allowed.items():
        np.logical_not(mask[: logits.shape[1]], out=is_forbidden[row])
    logits.masked_fill_(upload(is_forbidden, logits.device), -torch.inf)


def _score(logits: Tensor, rows: list[int], actual: Tensor, num_top: int) -> _LogprobsTensors:
    """Take the log-probabilities of each row's likeliest tokens, and of its `actual` one."""
    logprobs = logits.log_softmax(-1, dtype=torch.float32)
    token_ids = torch.cat([logprobs.topk(num_top).indices, actual[:, None]], 1)
    return _LogprobsTensors(rows, _to_host(token_ids), _to_host(logprobs.gather(1, token_ids)))


def _score_some(logits: Tensor, wanted: list[LogprobsRow], sampled: Tensor, num_top: int) -> _LogprobsTensors:
    rows = [entry.row for entry in wanted]
    token_ids = [entry.token_id for entry in wanted]
    if len(rows) == len(logits) == len(sampled):  # every row was sampled from, as in a usual decode step
        return _score(logits, rows, sampled.clamp(min=0), num_top)
    indices, actual = upload(np.array([rows, token_ids], np.int64), logits.device)
    if min(token_ids) < 0:
        drawn = sampled[(-1 - actual).clamp(min=0)].clamp(min=0)
        actual = torch.where(actual < 0, drawn, actual)
    return _score(logits[indices], rows, actual, num_top)


def _compute_logprobs(logits: Tensor, wanted: list[LogprobsRow], sampled: Tensor) -> list[_LogprobsTensors]:
    """Normalise a few rows at a time on the CPU, so that no copy of all the logits is held."""
    by_num_top = defaultdict(list)
    for entry in wanted:
        by_num_top[entry.num_top].append(entry)
    rows_at_once = LOGPROB_ROWS_ON_CPU if logits.is_cpu else len(logits)
    results = []
    for num_top, entries in by_num_top.items():
        for start in range(0, len(entries), rows_at_once):
            chunk = entries[start : start + rows_at_once]
            results.append(_score_some(logits, chunk, sampled, min(num_top, logits.shape[1])))
    return results


class Sampler:
    def __init__(self, vocab_size: int) -> None:
        """Sample from the first `vocab_size` logits: a head may have more rows than the tokenizer has tokens."""
        self.vocab_size = vocab_size

    def __call__(self, logits: Tensor, batch: SamplingBatch, *, token_ids: Tensor | None = None) -> SamplerOutput:
        """Sample, unless the head's graph has drawn `token_ids` already, and work out the log-probabilities."""
        if token_ids is None:
            token_ids = self._sample(logits, batch)
        return SamplerOutput(token_ids, _to_host(token_ids), _compute_logprobs(logits, batch.logprobs, token_ids))

    def _sample(self, logits: Tensor, batch: SamplingBatch) -> Tensor:
        if not batch.rows:
            return logits.new_empty(0, dtype=torch.int32)
        if len(batch.rows) < len(logits):
            logits = logits[upload(np.array(batch.rows, np.int64), logits.device)]
        if self.vocab_size < logits.shape[1]:
            logits = logits[:, : self.vocab_size]
        if not batch.edits:
            return ops.sample(logits, batch.params)

        edited = logits.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
        _apply_penalties(edited, batch.edits)
        if all(edit.banned_ids is None and edit.allowed is None for edit in batch.edits.values()):
            return ops.sample(edited, batch.params)

        _apply_bans(edited, batch.edits)
        _apply_grammars(edited, batch.edits)
        is_valid = logits.amax(-1).isfinite()  # a mask may have hidden a NaN
        return torch.where(is_valid, ops.sample(edited, batch.params), INVALID_TOKEN)
