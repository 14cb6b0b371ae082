"""Kernels that send tokens to experts and gather the results. A pair is one of a token's choices."""

import math
from typing import Any

import numpy as np

from litgen.ops.cpu.simd import WIDTH, at, fma, load, share, splat, store


def choose(
    part: int, parts: int, rows: int, chosen: Any, weights: Any, logits: Any, experts: int, k: int, normalise: int
) -> None:
    for row in range(*share(rows, part, parts)):
        scores, ids, shares = at(logits, row * experts), at(chosen, row * k), at(weights, row * k)
        for expert in range(experts):  # an insertion sort that keeps the first k
            place = min(expert, k)
            while place > 0 and scores[expert] > scores[ids[place - 1]]:
                if place < k:
                    ids[place] = ids[place - 1]
                place -= 1
            if place < k:
                ids[place] = expert
        top, total = scores[ids[0]], np.float32(0)
        for expert in range(experts):
            if math.isnan(scores[expert]):  # the sort passes over it, but it must reach the weights as in a softmax
                total = scores[expert]
        for i in range(k if normalise else experts):
            total += math.exp(scores[ids[i] if normalise else i] - top)
        for i in range(k):
            shares[i] = math.exp(scores[ids[i]] - top) / total


def sort(
    part: int, parts: int, pairs: int, starts: Any, places: Any, tokens: Any, chosen: Any, experts: int, k: int
) -> None:
    """Order the pairs by expert: where each expert's begin, where each pair goes, and the token in each place."""
    if part:
        return
    for expert in range(experts + 1):
        starts[expert] = 0
    for pair in range(pairs):
        starts[chosen[pair]] += 1
    for expert in range(experts):
        starts[expert + 1] += starts[expert]
    for pair in range(pairs - 1, -1, -1):
        starts[chosen[pair]] -= 1
        places[pair] = starts[chosen[pair]]
        tokens[places[pair]] = pair // k


def combine(
    part: int, parts: int, rows: int, out: Any, results: Any, places: Any, weights: Any, k: int, width: int
) -> None:
    for row in range(*share(rows, part, parts)):
        for i in range(0, width, WIDTH):
            sums = splat(0.0)
            for pair in range(row * k, row * k + k):
                sums = fma(load(at(results, places[pair] * width), i, width), weights[pair], sums)
            store(at(out, row * width), i, width, sums)
