"""Pick tokens with NumPy, without sorting the vocabulary."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from litgen.ops.reference import SamplingMetadata

_BLOCK = 1024


def _top_k(row: np.ndarray, k: int) -> np.ndarray:
    """The ids of the k highest logits and their ties, in order of id."""
    bound, columns = -np.inf, max(512, 4 * k)
    if len(row) >= 2 * columns:  # at least k logits reach the k-th highest of the columns' maxima
        bound = np.sort(row[: len(row) - len(row) % columns].reshape(-1, columns).max(0))[-k]
    ids = (row >= bound).nonzero()[0]
    logits = row[ids]
    return ids[logits >= np.sort(logits)[-k]]


def _top_p_floor(weights: np.ndarray, top_p: float) -> float:
    """The lightest weight in the smallest set that holds `top_p` of the mass."""
    mass = float(weights.sum(dtype=np.float64))
    # All the weights below this bound cannot add up to the mass that is cut off.
    ranked = np.sort(weights[weights >= (1 - top_p) * mass / len(weights) / 2])[::-1]
    return ranked[min(int(ranked.cumsum(dtype=np.float64).searchsorted(top_p * mass)), len(ranked) - 1)]


def _fall(weights: np.ndarray, share: float) -> int:
    """Where this share of the mass ends. A running sum is slow, so over many weights it is first taken by blocks."""
    size = _BLOCK if len(weights) > _BLOCK else 1
    sums = weights if size == 1 else np.add.reduceat(weights, np.arange(0, len(weights), size))
    mass = sums.cumsum(dtype=np.float64)
    block = int(mass.searchsorted(target := share * mass[-1], side="right"))
    if size == 1:
        return block
    rest = (target - (mass[block - 1] if block else 0)) / sums[block]
    return block * size + _fall(weights[block * size :][:size], min(max(rest, 0), 1 - 1e-9))


def _sample_row(row: np.ndarray, draw: SamplingMetadata) -> int:
    likeliest = int(row.argmax())
    best = row[likeliest]
    if not np.isfinite(best):
        return -1
    if not draw.temperature:
        return likeliest
    ids = _top_k(row, draw.top_k) if 0 < draw.top_k < len(row) else None
    weights = (row if ids is None else row[ids]) - best
    np.exp(np.divide(weights, np.float32(max(draw.temperature, 1e-30)), out=weights), out=weights)
    if floor := max(draw.min_p, _top_p_floor(weights, draw.top_p) if draw.top_p < 1 else 0):
        kept = (weights >= floor).nonzero()[0]
        ids, weights = kept if ids is None else ids[kept], weights[kept]
    index = _fall(weights, draw.uniform)
    return int(index if ids is None else ids[index])


def sample(logits: Tensor, draws: Sequence[SamplingMetadata]) -> Tensor:
    tokens = [_sample_row(row, draw) for row, draw in zip(logits.numpy(), draws, strict=True)]
    return torch.from_numpy(np.array(tokens, np.int32))
