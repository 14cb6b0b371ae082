"""Pick tokens with NumPy, without sorting the vocabulary."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from litgen.ops.reference import Draw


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


def _sample_row(row: np.ndarray, draw: Draw) -> int:
    likeliest = int(row.argmax())
    best = row[likeliest]
    if not np.isfinite(best):
        return -1
    if not draw.temperature:
        return likeliest
    ids = _top_k(row, draw.top_k) if 0 < draw.top_k < len(row) else None
    weights = np.exp(((row if ids is None else row[ids]) - best) / np.float32(max(draw.temperature, 1e-30)))
    if floor := max(draw.min_p, _top_p_floor(weights, draw.top_p) if draw.top_p < 1 else 0):
        kept = (weights >= floor).nonzero()[0]
        ids, weights = kept if ids is None else ids[kept], weights[kept]
    mass = weights.cumsum(dtype=np.float64)
    index = mass.searchsorted(draw.uniform * mass[-1], side="right")
    return int(index if ids is None else ids[index])


def sample(logits: Tensor, draws: Sequence[Draw]) -> Tensor:
    tokens = [_sample_row(row, draw) for row, draw in zip(logits.numpy(), draws, strict=True)]
    return torch.from_numpy(np.array(tokens, np.int32))
