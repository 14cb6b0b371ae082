"""Pick tokens with NumPy, without sorting the vocabulary."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from litgen.ops.backend import SamplingMetadata

_BLOCK = 1024


def _top_k(row: np.ndarray, k: int) -> np.ndarray:
    """Return the ids of the k highest logits and their ties, in order of id."""
    bound = -np.inf
    columns = max(512, 4 * k)
    if len(row) >= 2 * columns:  # at least k logits reach the k-th highest of the columns' maxima
        bound = np.sort(row[: len(row) - len(row) % columns].reshape(-1, columns).max(0))[-k]
    ids = (row >= bound).nonzero()[0]
    logits = row[ids]
    return ids[logits >= np.sort(logits)[-k]]


def _top_p_floor(weights: np.ndarray, top_p: float) -> float:
    """Return the lightest weight in the smallest set that holds `top_p` of the mass."""
    mass = float(weights.sum(dtype=np.float64))
    # All the weights below this bound cannot add up to the mass that is cut off.
    ranked = np.sort(weights[weights >= (1 - top_p) * mass / len(weights) / 2])[::-1]
    return ranked[min(int(ranked.cumsum(dtype=np.float64).searchsorted(top_p * mass)), len(ranked) - 1)]


def _inverse_cdf(weights: np.ndarray, quantile: float) -> int:
    """Return the index at which the running sum of the weights passes `quantile` of their total."""
    if len(weights) <= _BLOCK:
        mass = weights.cumsum(dtype=np.float64)
        return int(mass.searchsorted(quantile * mass[-1], side="right"))
    # A running sum is slow, so find the block first, and then the index within it.
    block_sums = np.add.reduceat(weights, np.arange(0, len(weights), _BLOCK))
    mass = block_sums.cumsum(dtype=np.float64)
    target = quantile * mass[-1]
    block = int(mass.searchsorted(target, side="right"))
    mass_before = mass[block - 1] if block else 0
    quantile_in_block = (target - mass_before) / block_sums[block]
    quantile_in_block = min(max(quantile_in_block, 0), 1 - 1e-9)
    start = block * _BLOCK
    return start + _inverse_cdf(weights[start : start + _BLOCK], quantile_in_block)


def _sample_row(logits: np.ndarray, sampling: SamplingMetadata) -> int:
    likeliest = int(logits.argmax())
    max_logit = logits[likeliest]
    if not np.isfinite(max_logit):
        return -1
    if not sampling.temperature:
        return likeliest

    candidates = None  # the whole vocabulary
    if 0 < sampling.top_k < len(logits):
        candidates = _top_k(logits, sampling.top_k)
        logits = logits[candidates]
    weights = logits - max_logit
    weights /= np.float32(max(sampling.temperature, 1e-30))
    np.exp(weights, out=weights)

    floor = sampling.min_p
    if sampling.top_p < 1:
        floor = max(floor, _top_p_floor(weights, sampling.top_p))
    if floor:
        kept = (weights >= floor).nonzero()[0]
        candidates = kept if candidates is None else candidates[kept]
        weights = weights[kept]

    index = _inverse_cdf(weights, sampling.uniform)
    return index if candidates is None else int(candidates[index])


def sample(logits: Tensor, sampling: Sequence[SamplingMetadata]) -> Tensor:
    tokens = [_sample_row(row, settings) for row, settings in zip(logits.numpy(), sampling, strict=True)]
    return torch.from_numpy(np.array(tokens, np.int32))
