"""Pick a token for each row of logits in one kernel, with no sort. `reference.sample` defines the result.

A token's weight is `exp((logit - max) / temperature)`. Top-k, top-p and min-p each come down to the least weight
that is kept. The kernel bounds that from below, gathers the few weights above the bound, and bisects among those.
"""

from collections.abc import Sequence
from itertools import chain

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from litgen.ops import guard, reference
from litgen.ops.backend import SamplingMetadata
from litgen.ops.cuda import self_check
from litgen.ops.cuda.launch import launch
from litgen.ops.memory import zeros
from litgen.ops.transfer import upload, upload_into

_BLOCK = 4096
_NUM_SETTINGS = constexpr(len(SamplingMetadata._fields))
_WEIGHT_BITS = constexpr(30)  # float32 values from 0 to 1 are ordered as their bits are, and use the lowest 30
_HIGHEST_BIT = constexpr(1 << 29)


@triton.jit
def _load_logits(logits: tensor, start: tensor, VOCAB_SIZE: constexpr, BLOCK: constexpr) -> tensor:
    ids = start + tl.arange(0, BLOCK)
    return tl.load(logits + ids, ids < VOCAB_SIZE, other=-float("inf")).to(tl.float32)


@triton.jit
def _weigh(logits: tensor, max_logit: tensor, inverse_temperature: tensor) -> tensor:
    return tl.exp((logits - max_logit) * inverse_temperature)


@triton.jit
def _column_maxima(logits: tensor, VOCAB_SIZE: constexpr, BLOCK: constexpr) -> tuple[tensor, tensor]:
    """Fold a row into `BLOCK` columns, and return each one's highest logit and its id. A NaN counts as infinite."""
    maxima = tl.full([BLOCK], -float("inf"), tl.float32)
    starts = tl.zeros([BLOCK], tl.int32)
    for start in range(0, VOCAB_SIZE, BLOCK):
        values = _load_logits(logits, start, VOCAB_SIZE, BLOCK)
        values = tl.where(values == values, values, float("inf"))
        starts = tl.where(values > maxima, start, starts)
        maxima = tl.maximum(values, maxima)
    return maxima, starts + tl.arange(0, BLOCK)


@triton.jit
def _kth_largest(weights: tensor, k: tensor) -> tensor:
    """Find the k-th largest of one block of weights, a bit at a time."""
    found = tl.zeros([], tl.int32)
    highest_bit = tl.full([], _HIGHEST_BIT, tl.int32)
    for step in range(_WEIGHT_BITS):
        trial = found | (highest_bit >> step)
        count = tl.sum((weights >= trial.to(tl.float32, bitcast=True)).to(tl.int32))
        found = tl.where(count >= k, trial, found)
    return found.to(tl.float32, bitcast=True)


@triton.jit
def _total_from(candidates: tensor, count: tensor, floor: tensor, COUNTING: constexpr, BLOCK: constexpr) -> tensor:
    """Add up, or count, the candidates that weigh at least `floor`."""
    totals = tl.zeros([BLOCK], tl.float32)
    start = 0
    while start < count:
        i = start + tl.arange(0, BLOCK)
        weights = tl.load(candidates + i, i < count, other=-1.0)
        totals += tl.where(weights >= floor, 1.0 if COUNTING else weights, 0.0)
        start += BLOCK
    return tl.sum(totals)


@triton.jit
def _highest_floor(candidates: tensor, count: tensor, target: tensor, COUNTING: constexpr, BLOCK: constexpr) -> tensor:
    """Find the highest floor at which `_total_from` still reaches `target`, or 0 if it never does."""
    found = tl.zeros([], tl.int32)
    highest_bit = tl.full([], _HIGHEST_BIT, tl.int32)
    for step in range(_WEIGHT_BITS):
        trial = found | (highest_bit >> step)
        total = _total_from(candidates, count, trial.to(tl.float32, bitcast=True), COUNTING, BLOCK)
        found = tl.where((total >= target) & (total > 0), trial, found)
    return found.to(tl.float32, bitcast=True)


@triton.jit
def _gather_candidates(
    candidates: tensor,
    logits: tensor,
    max_logit: tensor,
    inverse_temperature: tensor,
    floor: tensor,
    VOCAB_SIZE: constexpr,
    BLOCK: constexpr,
) -> tuple[tensor, tensor]:
    """Store the weights of at least `floor` side by side. Return their count, and the whole row's mass."""
    count = tl.zeros([], tl.int32)
    masses = tl.zeros([BLOCK], tl.float32)
    for start in range(0, VOCAB_SIZE, BLOCK):
        weights = _weigh(_load_logits(logits, start, VOCAB_SIZE, BLOCK), max_logit, inverse_temperature)
        is_kept = (weights >= floor) & (weights > 0)
        ones = is_kept.to(tl.int32)
        tl.store(candidates + count + tl.cumsum(ones, 0) - 1, weights, is_kept)
        count += tl.sum(ones)
        masses += weights
    tl.debug_barrier()  # each thread goes on to read what others stored
    return count, tl.sum(masses)


@triton.jit
def _inverse_cdf(
    logits: tensor,
    max_logit: tensor,
    inverse_temperature: tensor,
    floor: tensor,
    target: tensor,
    VOCAB_SIZE: constexpr,
    BLOCK: constexpr,
) -> tensor:
    """Return the id at which the running sum of the weights of at least `floor` passes `target`.

    Sums in different orders round differently, so if the target is never passed it is the last id that is kept.
    """
    block_start = tl.zeros([], tl.int32)
    block_target = target
    start = 0
    while (start < VOCAB_SIZE) & (target >= 0):
        weights = _weigh(_load_logits(logits, start, VOCAB_SIZE, BLOCK), max_logit, inverse_temperature)
        block_mass = tl.sum(tl.where(weights >= floor, weights, 0.0))
        block_start = tl.where(block_mass > 0, start, block_start)
        block_target = tl.where(block_mass > 0, target, block_target)
        target -= block_mass
        start += BLOCK

    weights = _weigh(_load_logits(logits, block_start, VOCAB_SIZE, BLOCK), max_logit, inverse_temperature)
    weights = tl.where(weights >= floor, weights, 0.0)
    i = tl.arange(0, BLOCK)
    first_past = tl.min(tl.where((tl.cumsum(weights, 0) > block_target) & (weights > 0), i, BLOCK))
    last_kept = tl.max(tl.where(weights > 0, i, 0))
    return block_start + tl.minimum(first_past, last_kept)


@triton.jit
def _sample(
    tokens: tensor,
    logits: tensor,
    settings: tensor,
    candidates: tensor,
    WIDTH: constexpr,
    VOCAB_SIZE: constexpr,
    BLOCK: constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    logits += row * WIDTH
    candidates += row * VOCAB_SIZE
    settings += row * _NUM_SETTINGS
    temperature = tl.load(settings)
    top_k = tl.load(settings + 1)
    top_p = tl.load(settings + 2)
    min_p = tl.load(settings + 3)
    uniform = tl.load(settings + 4)

    maxima, ids = _column_maxima(logits, VOCAB_SIZE, BLOCK)
    max_logit = tl.max(maxima)
    token = tl.min(tl.where(maxima == max_logit, ids, VOCAB_SIZE))
    is_finite = tl.abs(max_logit) < float("inf")

    if is_finite & (temperature > 0):
        inverse_temperature = 1 / tl.maximum(temperature, 1e-30)
        column_weights = _weigh(maxima, max_logit, inverse_temperature)
        has_top_k = (top_k > 0) & (top_k < VOCAB_SIZE)
        if has_top_k:  # at least k weights reach the k-th largest of the columns' maxima
            floor = _kth_largest(column_weights, top_k)
        else:  # all the weights below this bound cannot add up to the mass that top-p cuts off
            floor = tl.maximum((1 - top_p) * tl.sum(column_weights) / (2 * VOCAB_SIZE), min_p)
        count, mass = _gather_candidates(candidates, logits, max_logit, inverse_temperature, floor, VOCAB_SIZE, BLOCK)

        if has_top_k:
            floor = _highest_floor(candidates, count, top_k, True, BLOCK)
            mass = _total_from(candidates, count, floor, False, BLOCK)
        if top_p < 1:
            floor = tl.maximum(_highest_floor(candidates, count, top_p * mass, False, BLOCK), floor)
        floor = tl.maximum(floor, min_p)

        target = uniform * _total_from(candidates, count, floor, False, BLOCK)
        token = _inverse_cdf(logits, max_logit, inverse_temperature, floor, target, VOCAB_SIZE, BLOCK)
    tl.store(tokens + row, tl.where(is_finite, token, -1))


def sample_into(tokens: Tensor, logits: Tensor, settings: Tensor, vocab_size: int) -> None:
    """Write a token for each row of logits.

    Args:
        tokens: (rows or more,) int32.
        logits: (rows, width), of which the first `vocab_size` columns count.
        settings: (rows or more, 5) float32, the fields of `SamplingMetadata`.
        vocab_size: At most the width.
    """
    num_rows, width = logits.shape
    candidates = logits.new_empty(num_rows, vocab_size, dtype=torch.float32)
    block = min(triton.next_power_of_2(vocab_size), _BLOCK)
    constants = {"WIDTH": width, "VOCAB_SIZE": vocab_size, "BLOCK": block, "num_warps": max(block // 256, 1)}
    launch(_sample, (num_rows,), tokens, logits, settings, candidates, **constants)


def _as_array(sampling: Sequence[SamplingMetadata]) -> np.ndarray:
    return np.fromiter(chain.from_iterable(sampling), np.float32).reshape(-1, _NUM_SETTINGS.value)


def _sample_rows(logits: Tensor, sampling: Sequence[SamplingMetadata], vocab_size: int) -> Tensor:
    tokens = logits.new_empty(len(logits), dtype=torch.int32)
    sample_into(tokens, logits, upload(_as_array(sampling), logits.device), vocab_size)
    return tokens


_CHECK_SAMPLING = [
    SamplingMetadata(temperature=0.0, top_k=0, top_p=1.0, min_p=0.0, uniform=0.0),
    SamplingMetadata(temperature=2.0, top_k=0, top_p=1.0, min_p=0.0, uniform=0.98),
    SamplingMetadata(temperature=1.0, top_k=3, top_p=1.0, min_p=0.0, uniform=0.02),
    SamplingMetadata(temperature=1.0, top_k=0, top_p=0.6, min_p=0.0, uniform=0.98),
    SamplingMetadata(temperature=1.0, top_k=0, top_p=1.0, min_p=0.4, uniform=0.02),
]
_CHECK_LOGITS = (0.5, 1.0, 2.0, 3.0, 1.5, 2.5, 0.0)


def _is_usable(logits: Tensor, vocab_size: int) -> bool:
    """Check the kernel once for each shape, on logits so far apart that rounding cannot change a token."""

    def agrees() -> bool:
        known = torch.full((len(_CHECK_SAMPLING), logits.shape[1]), -40.0, dtype=logits.dtype, device="cpu")
        for token, logit in zip(np.linspace(0, vocab_size - 1, len(_CHECK_LOGITS)), _CHECK_LOGITS, strict=True):
            known[:, int(token)] = logit
        found = _sample_rows(known.to(logits.device), _CHECK_SAMPLING, vocab_size)
        return torch.equal(found.cpu(), reference.sample(known[:, :vocab_size], _CHECK_SAMPLING))

    return self_check.passes("sampling", (logits.dtype, logits.shape[1], vocab_size), logits.device, agrees)


def sample(logits: Tensor, sampling: Sequence[SamplingMetadata]) -> Tensor:
    """Implement `Backend.sample`."""
    if not logits.numel() or not _is_usable(logits, logits.shape[1]):
        return reference.sample(logits, sampling)
    return _sample_rows(logits, sampling, logits.shape[1])


class GraphSampler:
    """Samples inside the head's CUDA graph: its settings and its tokens lie in fixed buffers."""

    MAX_ROWS = 64  # a graph keeps its scratch memory, and beside larger steps two more launches cost nothing

    def __init__(self, vocab_size: int, device: torch.device) -> None:
        self._vocab_size = vocab_size
        self._settings = zeros((self.MAX_ROWS, _NUM_SETTINGS.value), torch.float32, device)
        self._tokens = zeros((self.MAX_ROWS,), torch.int32, device)
        self._sampling: Sequence[SamplingMetadata] = []
        self._is_usable = False

    def prepare(self, sampling: Sequence[SamplingMetadata]) -> None:
        """Set how the next step's first rows are sampled. The rest are greedy, which costs the least."""
        if sampling == self._sampling:
            return
        settings = np.zeros(self._settings.shape, np.float32)
        settings[: len(sampling)] = _as_array(sampling)
        upload_into(self._settings, settings)
        self._sampling = sampling

    def forward(self, logits: Tensor) -> None:
        """Launch the kernel, as the last part of the head's step."""
        if len(logits) > self.MAX_ROWS:
            return
        vocab_size = min(self._vocab_size, logits.shape[1])
        with guard.unchecked():
            self._is_usable = _is_usable(logits, vocab_size)
            if self._is_usable:
                sample_into(self._tokens, logits, self._settings, vocab_size)

    def tokens(self) -> Tensor | None:
        """Return the tokens of the rows that were prepared, if there are any. The next step overwrites them."""
        if not self._is_usable or not self._sampling:
            return None
        return self._tokens[: len(self._sampling)]
