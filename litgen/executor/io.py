"""What goes into one step of an executor, and what comes out. Neither refers to a request."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from litgen.ops.backend import SamplingMetadata
from litgen.ops.batch import AttentionMetadata

Logprobs = dict[int, float]  # by token id: the likeliest tokens in order, then the actual one if it is not among them

INVALID_TOKEN = -1  # sampled from a row whose logits are not numbers


def placeholder(index: int) -> int:
    """Return the negative id that stands for a step's `index`-th sampled token, before that is read from the device."""
    return -1 - index


class Penalties(NamedTuple):
    """The repetition, presence and frequency penalties of one row of logits."""

    token_ids: np.ndarray  # (tokens,) distinct, and at least one
    repetition: float  # first divides their positive logits, and multiplies their negative ones
    subtracted: np.ndarray  # (tokens,) float32


@dataclass(slots=True)
class LogitEdits:
    """Changes to one row of logits before a token is drawn, applied in this order."""

    penalties: Penalties | None = None
    banned_ids: np.ndarray | None = None  # int64
    allowed: np.ndarray | None = None  # (vocab,) bool, from a grammar


class LogprobsRow(NamedTuple):
    """A row of logits whose log-probabilities are wanted."""

    row: int
    num_top: int
    token_id: int  # the actual next token: the prompt's, or a placeholder for one that this step samples


@dataclass
class SamplingBatch:
    """What to do with a step's logits, which have a row for each of `AttentionMetadata.logits_indices`."""

    rows: list[int] = field(default_factory=list)  # those to sample from
    params: list[SamplingMetadata] = field(default_factory=list)  # for each of `rows`
    edits: dict[int, LogitEdits] = field(default_factory=dict)  # by index into `rows`
    logprobs: list[LogprobsRow] = field(default_factory=list)


@dataclass(frozen=True)
class ModelInput:
    """One step: the new tokens of several sequences, end to end. Prefill, decode and drafts all look like this."""

    token_ids: np.ndarray  # (N,) int32; a placeholder refers to the oldest step in flight
    metadata: AttentionMetadata[np.ndarray]
    sampling: SamplingBatch = field(default_factory=SamplingBatch)

    @property
    def has_placeholders(self) -> bool:
        return bool(self.token_ids.min() < 0)


@dataclass(frozen=True)
class ModelOutput:
    """The results of one step, on the host."""

    sampled_token_ids: list[int]  # for each of `SamplingBatch.rows`
    logprobs: dict[int, Logprobs] = field(default_factory=dict)  # by row, for each of `SamplingBatch.logprobs`
