"""One request's part of a step, and the executor's input for a whole step."""

import hashlib
from array import array
from dataclasses import dataclass
from itertools import chain

import numpy as np

from litgen.engine.cache_managers import CacheSlots
from litgen.engine.request import Request
from litgen.executor.io import LogitEdits, LogprobsRow, ModelInput, SamplingBatch, placeholder
from litgen.ops.backend import SamplingMetadata
from litgen.ops.batch import READ, SPAN, WRITE, AttentionMetadata, build_metadata

_GREEDY = SamplingMetadata(temperature=0.0, top_k=0, top_p=1.0, min_p=0.0, uniform=0.0)


@dataclass(frozen=True)
class ScheduledRequest:
    request: Request
    start: int  # the position of its first token
    token_ids: list[int]  # the request's next tokens and then a draft; or one placeholder
    num_logits: int  # how many of the last tokens need logits
    num_sampled: int  # after how many of those a token is drawn: one more than the draft has, or none
    slots: CacheSlots
    rope_offset: int
    num_preemptions: int

    @property
    def end(self) -> int:
        return self.start + len(self.token_ids)

    @property
    def draft(self) -> list[int]:
        return self.token_ids[len(self.token_ids) + 1 - self.num_sampled :]

    @property
    def num_prompt_logits(self) -> int:
        """Rows of logits whose next token is the prompt's."""
        return self.num_logits - self.num_sampled

    @property
    def is_stale(self) -> bool:
        """Whether the request has ended or been preempted since, so that the results are of no use."""
        return self.request.done or self.request.num_preemptions != self.num_preemptions


SchedulerOutput = list[ScheduledRequest]


def build_model_input(scheduled: SchedulerOutput) -> ModelInput:
    token_ids = np.fromiter(chain.from_iterable(entry.token_ids for entry in scheduled), np.int32)
    return ModelInput(token_ids, _attention_metadata(scheduled, len(token_ids)), _sampling_batch(scheduled))


def _attention_metadata(scheduled: SchedulerOutput, num_tokens: int) -> AttentionMetadata[np.ndarray]:
    positions: list[int] = []
    rope_indices: list[int] = []
    page_table_offsets: list[int] = []
    lora_ids: list[int] = []
    logits_indices: list[int] = []
    page_tables = [array("i") for _ in scheduled[0].slots.page_tables]
    states = np.full((num_tokens, 3), -1, np.int32)
    states[:, SPAN] = 0
    for entry in scheduled:
        first_row = len(positions)
        num_rows = len(entry.token_ids)
        positions += range(entry.start, entry.end)
        rope_indices += range(entry.start + entry.rope_offset, entry.end + entry.rope_offset)
        page_table_offsets += [len(page_tables[0])] * num_rows
        lora_ids += [entry.request.lora_id] * num_rows
        logits_indices += range(len(positions) - entry.num_logits, len(positions))
        for column, page_table in zip(page_tables, entry.slots.page_tables, strict=True):
            column.extend(page_table)
        if entry.slots.states is not None:
            states[first_row, SPAN] = num_rows
            states[first_row, READ] = entry.slots.states.read
            for length, slot in entry.slots.states.writes.items():
                states[first_row + length - 1 - entry.start, WRITE] = slot
    return build_metadata(
        positions,
        page_table_offsets,
        np.array(page_tables, np.int32).T,
        logits_indices=logits_indices,
        rope_indices=rope_indices,
        states=states,
        lora_ids=lora_ids,
    )


def _sampling_batch(scheduled: SchedulerOutput) -> SamplingBatch:
    batch = SamplingBatch()
    row = 0
    for entry in scheduled:
        request = entry.request
        position = entry.end - entry.num_logits + 1  # of the token that the next row of logits predicts
        for _ in range(entry.num_prompt_logits):
            batch.logprobs.append(LogprobsRow(row, request.params.prompt_logprobs or 0, request.token_ids[position]))
            row += 1
            position += 1
        for num_drafted in range(entry.num_sampled):
            index = len(batch.rows)
            batch.rows.append(row)
            batch.params.append(_sampling_metadata(request, position))
            if (edits := _logit_edits(entry, position, num_drafted)) is not None:
                batch.edits[index] = edits
            if request.params.logprobs is not None:
                batch.logprobs.append(LogprobsRow(row, request.params.logprobs, placeholder(index)))
            row += 1
            position += 1
    return batch


def _sampling_metadata(request: Request, position: int) -> SamplingMetadata:
    """Say how to draw a token. The randomness is a function of seed and position, so no batch or draft changes it."""
    params = request.params
    if params.temperature == 0 or params.top_k == 1 or params.top_p == 0:
        return _GREEDY
    digest = hashlib.blake2b(f"{request.seed}/{position}".encode(), digest_size=3).digest()
    return SamplingMetadata(
        temperature=params.temperature or 1.0,
        top_k=params.top_k or 0,
        top_p=params.top_p or 1.0,
        min_p=params.min_p or 0.0,
        uniform=int.from_bytes(digest, "big") / 2**24,  # exact in float32
    )


def _logit_edits(entry: ScheduledRequest, position: int, num_drafted: int) -> LogitEdits | None:
    request = entry.request
    edits = None
    if request.logits_processor is not None and request.logits_processor.is_active(position):
        edits = request.logits_processor.edits(position, request.token_ids, entry.draft[:num_drafted])
    if request.grammar_matcher is not None:
        edits = edits or LogitEdits()
        edits.allowed = request.grammar_matcher.allowed
    return edits
