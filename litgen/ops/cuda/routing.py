"""Choose each token's experts, with a program for each expert that lists the tokens which choose it.

A pair is one of a token's choices, numbered `token * top_k + choice`. A tie goes to the lower expert or group, and NaN
comes last, so every token makes exactly `top_k` pairs.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from litgen.ops.backend import NO_VECTORS, ExpertVectors, RouterConfig
from litgen.ops.cuda.launch import launch

_LOGITS_PER_TILE = 2048


class Routing(NamedTuple):
    """Where each token goes."""

    counts: Tensor  # (experts,) how many pairs each has
    pairs: Tensor  # (experts, tokens) each one's pairs, in order, and then rubbish
    expert_ids: Tensor  # (tokens, top_k)
    weights: Tensor  # (tokens, top_k) float32, not yet normalised
    scaled_weights: Tensor  # those, times the router's and the experts' scales


@triton.jit
def _place_of(scores: tensor, own: tensor, index: tensor, counts: tensor) -> tensor:
    """For each token, count the scores that `counts` marks and that come before the one at `own`."""
    own_score = tl.max(tl.where(index == own, scores, -float("inf")), 1, keep_dims=True)
    comes_before = (scores > own_score) | ((scores == own_score) & (index < own))
    return tl.sum((comes_before & counts).to(tl.int32), 1)


@triton.jit
def _in_best_groups(scores: tensor, index: tensor, GROUPS: constexpr, SIZE: constexpr, TOP_GROUPS: constexpr) -> tensor:
    """Rule out the experts that are not in a token's best groups. A group ranks by the sum of its two best scores."""
    group_scores = tl.full(scores.shape, -float("inf"), tl.float32)
    for group in range(GROUPS):
        members = tl.where(index // SIZE == group, scores, -float("inf"))
        best, best_index = tl.max(members, 1, return_indices=True, keep_dims=True)
        second = tl.max(tl.where(index == best_index, -float("inf"), members), 1, keep_dims=True)
        group_scores = tl.where(index // SIZE == group, best + second, group_scores)
    for group in range(GROUPS):
        place = _place_of(group_scores, group * SIZE, index, index % SIZE == 0)
        scores = tl.where((index // SIZE == group) & (place[:, None] >= TOP_GROUPS), -float("inf"), scores)
    return scores


@triton.jit(do_not_specialize=["num_tokens"])
def _route(
    counts: tensor,
    pairs: tensor,
    expert_ids: tensor,
    weights: tensor,
    scaled_weights: tensor,
    logits: tensor,
    choice_bias: tensor,
    expert_scales: tensor,
    scale: tensor,
    num_tokens: tensor,
    SIGMOID: constexpr,
    GROUPS: constexpr,
    TOP_GROUPS: constexpr,
    EXPERTS: constexpr,
    TOP_K: constexpr,
    E: constexpr,
    T: constexpr,
) -> None:
    """List the tokens that choose one expert: those for which fewer than `TOP_K` others come before it."""
    expert = tl.program_id(0)
    other = tl.arange(0, E)[None, :]
    is_expert = other < EXPERTS
    if expert_scales is not None:
        scale *= tl.load(expert_scales + expert).to(tl.float32)
    count = 0
    for first in range(0, num_tokens, T):
        token = first + tl.arange(0, T)
        row = logits + tl.minimum(token, num_tokens - 1) * EXPERTS
        scores = tl.load(row[:, None] + other, is_expert, other=-float("inf")).to(tl.float32)
        own = tl.load(row + expert).to(tl.float32)
        if SIGMOID:
            scores = tl.sigmoid(scores)
            weight = tl.sigmoid(own) + 0 * tl.sum(scores, 1)  # any NaN spoils the token, as it does in a softmax
            if choice_bias is not None:
                scores += tl.load(choice_bias + other, is_expert, other=0.0)
        else:
            largest = tl.max(scores, 1)
            weight = tl.exp(own - largest) / tl.sum(tl.exp(scores - largest[:, None]), 1)

        scores = tl.where((scores == scores) & is_expert, scores, -float("inf"))
        if SIGMOID and TOP_GROUPS < GROUPS:
            scores = _in_best_groups(scores, other, GROUPS, EXPERTS // GROUPS, TOP_GROUPS)
        choice = _place_of(scores, expert, other, is_expert)
        is_chosen = (token < num_tokens) & (choice < TOP_K)

        pair = token * TOP_K + choice
        place = count + tl.cumsum(is_chosen.to(tl.int32), 0) - 1
        tl.store(pairs + expert * num_tokens + place, pair, is_chosen)
        tl.store(expert_ids + pair, expert, is_chosen)
        tl.store(weights + pair, weight, is_chosen)
        tl.store(scaled_weights + pair, weight * scale, is_chosen)
        count += tl.sum(is_chosen.to(tl.int32))
    tl.store(counts + expert, count)


def route(logits: Tensor, router: RouterConfig, vectors: ExpertVectors = NO_VECTORS) -> Routing:
    """Choose each token's experts from `(tokens, experts)` logits."""
    num_tokens, num_experts = logits.shape
    routing = Routing(
        counts=logits.new_empty(num_experts, dtype=torch.int32),
        pairs=logits.new_empty(num_experts, num_tokens, dtype=torch.int32),
        expert_ids=logits.new_empty(num_tokens, router.top_k, dtype=torch.int32),
        weights=logits.new_empty(num_tokens, router.top_k, dtype=torch.float32),
        scaled_weights=logits.new_empty(num_tokens, router.top_k, dtype=torch.float32),
    )
    padded_experts = triton.next_power_of_2(num_experts)
    launch(
        _route,
        (num_experts,),
        *routing,
        logits,
        vectors.choice_bias,
        vectors.scales,
        float(router.scale),
        num_tokens,
        SIGMOID=router.scoring == "sigmoid",
        GROUPS=router.num_groups,
        TOP_GROUPS=router.top_groups,
        EXPERTS=num_experts,
        TOP_K=router.top_k,
        E=padded_experts,
        T=min(max(_LOGITS_PER_TILE // padded_experts, 2), 32),
    )
    return routing
