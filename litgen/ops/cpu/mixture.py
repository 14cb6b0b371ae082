"""Kernels that send tokens to experts and gather the results. A pair is one of a token's choices."""

import math

import numpy as np

from litgen.ops.cpu.partition import part_range
from litgen.ops.cpu.simd import WIDTH, Pointer, at, exp, fma, helper, inlined, load, load_one, splat, store, where_less


@helper
def _top_indices(ids: Pointer, scores: Pointer, count: int, top_k: int) -> None:
    """List the `top_k` highest of some scores, by an insertion sort. A tie goes to the earlier."""
    for index in range(count):
        place = min(index, top_k)
        while place > 0 and scores[index] > scores[ids[place - 1]]:
            if place < top_k:
                ids[place] = ids[place - 1]
            place -= 1
        if place < top_k:
            ids[place] = index


@inlined
def _zero_or_nan(logits: Pointer, num_experts: int) -> np.float32:
    """Return NaN if any logit is. The sort passes over those, but they must reach the weights."""
    found = np.float32(0)
    for expert in range(num_experts):
        if math.isnan(logits[expert]):
            found = logits[expert]
    return found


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
        _top_indices(ids, scores, num_experts, top_k)
        top = scores[ids[0]]
        total = _zero_or_nan(scores, num_experts)
        for i in range(top_k if normalise else num_experts):
            total += math.exp(scores[ids[i] if normalise else i] - top)
        for i in range(top_k):
            row_weights[i] = math.exp(scores[ids[i]] - top) / total


@helper
def _keep_best_groups(scores: Pointer, group_scores: Pointer, num_groups: int, size: int, top_groups: int) -> None:
    """Rule out the experts of all but the groups whose two best scores have the highest sums."""
    for group in range(num_groups):
        best = second = np.float32(-np.inf)
        for expert in range(group * size, (group + 1) * size):
            second = max(second, min(best, scores[expert]))
            best = max(best, scores[expert])
        group_scores[group] = best + second
    for group in range(num_groups):
        own = group_scores[group]
        num_better = 0
        for other in range(num_groups):
            if group_scores[other] > own or (group_scores[other] == own and other < group):
                num_better += 1
        if num_better >= top_groups:
            for expert in range(group * size, (group + 1) * size):
                scores[expert] = -np.inf


def choose_by_sigmoid(
    part: int,
    parts: int,
    rows: int,
    expert_ids: Pointer,
    weights: Pointer,
    scratch: Pointer,
    logits: Pointer,
    choice_bias: Pointer,
    num_experts: int,
    top_k: int,
    normalise: int,
    num_groups: int,
    top_groups: int,
) -> None:
    """Pick each token's experts by their biased sigmoids. `scratch` has a float for each of its experts and groups."""
    for row in range(*part_range(rows, part, parts)):
        row_logits = at(logits, row * num_experts)
        scores = at(scratch, row * (num_experts + num_groups))
        ids = at(expert_ids, row * top_k)
        row_weights = at(weights, row * top_k)
        for i in range(0, num_experts, WIDTH):
            score = 1.0 / (1.0 + exp(0.0 - load(row_logits, i, num_experts)))
            if choice_bias is not None:
                score = score + load(choice_bias, i, num_experts)
            store(scores, i, num_experts, score)
        if top_groups < num_groups:
            _keep_best_groups(scores, at(scores, num_experts), num_groups, num_experts // num_groups, top_groups)
        _top_indices(ids, scores, num_experts, top_k)

        fault = _zero_or_nan(row_logits, num_experts)
        total = np.float32(1e-20)
        for i in range(top_k):
            row_weights[i] = fault + 1 / (1 + math.exp(-row_logits[ids[i]]))
            total += row_weights[i]
        if normalise:
            for i in range(top_k):
                row_weights[i] /= total


def scale_weights(
    part: int, parts: int, pairs: int, weights: Pointer, expert_ids: Pointer, scales: Pointer, factor: Pointer
) -> None:
    """Multiply each pair's weight by `factor`, and by its expert's scale if there are any."""
    for pair in range(*part_range(pairs, part, parts)):
        weights[pair] *= factor[0]
        if scales is not None:
            weights[pair] *= load_one(scales, expert_ids[pair])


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


def add_bias(
    part: int,
    parts: int,
    pairs: int,
    out: Pointer,
    bias: Pointer,
    expert_ids: Pointer,
    sorted_index: Pointer,
    width: int,
) -> None:
    """Add its expert's bias to each pair's row of a product."""
    for pair in range(*part_range(pairs, part, parts)):
        target = at(out, sorted_index[pair] * width)
        own = at(bias, expert_ids[pair] * width)
        for i in range(0, width, WIDTH):
            store(target, i, width, load(target, i, width) + load(own, i, width))


def clamped_swiglu(
    part: int,
    parts: int,
    pairs: int,
    out: Pointer,
    gates: Pointer,
    ups: Pointer,
    width: int,
    alpha: Pointer,
    limit: Pointer,
) -> None:
    start, end = part_range(pairs * width, part, parts)
    for i in range(start, end, WIDTH):
        gate = load(gates, i, end)
        gate = where_less(limit[0], gate, limit[0], gate)
        up = load(ups, i, end)
        up = where_less(limit[0], up, limit[0], where_less(up, -limit[0], -limit[0], up))
        store(out, i, end, gate / (1.0 + exp(gate * -alpha[0])) * (up + 1.0))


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
