"""Kernels that send tokens to experts and gather the results. A pair is one of a token's choices."""

import math

import numpy as np

from litgen.ops.cpu.partition import part_range
from litgen.ops.cpu.simd import WIDTH, Pointer, at, fma, load, splat, store


def choose(
    part: int,
    parts: int,
    rows: int,
    expert_ids: Pointer,
    weights: Pointer,
    logits: Pointer,
    num_experts: int,
    top_k: int,
    normalise: int,
) -> None:
    """Pick each token's `top_k` experts, and give them their softmax weights."""
    for row in range(*part_range(rows, part, parts)):
        scores = at(logits, row * num_experts)
        ids = at(expert_ids, row * top_k)
        row_weights = at(weights, row * top_k)
        for expert in range(num_experts):  # an insertion sort that keeps the first top_k
            place = min(expert, top_k)
            while place > 0 and scores[expert] > scores[ids[place - 1]]:
                if place < top_k:
                    ids[place] = ids[place - 1]
                place -= 1
            if place < top_k:
                ids[place] = expert
        top = scores[ids[0]]
        total = np.float32(0)
        for expert in range(num_experts):
            if math.isnan(scores[expert]):  # the sort passes over it, but it must reach the weights as in a softmax
                total = scores[expert]
        for i in range(top_k if normalise else num_experts):
            total += math.exp(scores[ids[i] if normalise else i] - top)
        for i in range(top_k):
            row_weights[i] = math.exp(scores[ids[i]] - top) / total


def sort(
    part: int,
    parts: int,
    pairs: int,
    starts: Pointer,
    sorted_index: Pointer,
    tokens: Pointer,
    expert_ids: Pointer,
    num_experts: int,
    top_k: int,
) -> None:
    """Sort the pairs by expert, giving each expert's start, each pair's sorted index, and the sorted tokens."""
    if part:
        return
    for expert in range(num_experts + 1):
        starts[expert] = 0
    for pair in range(pairs):
        starts[expert_ids[pair]] += 1
    for expert in range(num_experts):
        starts[expert + 1] += starts[expert]
    for pair in range(pairs - 1, -1, -1):
        starts[expert_ids[pair]] -= 1
        sorted_index[pair] = starts[expert_ids[pair]]
        tokens[sorted_index[pair]] = pair // top_k


def combine(
    part: int,
    parts: int,
    rows: int,
    out: Pointer,
    results: Pointer,
    sorted_index: Pointer,
    weights: Pointer,
    top_k: int,
    width: int,
) -> None:
    """Sum each token's experts' results, times their weights."""
    for row in range(*part_range(rows, part, parts)):
        for i in range(0, width, WIDTH):
            sums = splat(0.0)
            for pair in range(row * top_k, row * top_k + top_k):
                sums = fma(load(at(results, sorted_index[pair] * width), i, width), weights[pair], sums)
            store(at(out, row * width), i, width, sums)
