"""A mixture of experts whose shapes do not depend on the choices, so that the host never has to read them.

A pair is one of a token's choices, numbered `token * top_k + choice`. Four kernels do the work: one lists each expert's
pairs, two products gather those rows, and one sums each token's results.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from litgen.ops.backend import RouterConfig
from litgen.ops.cuda import launch as launching
from litgen.ops.cuda.launch import launch
from litgen.ops.cuda.matmul import sum_parts
from litgen.ops.cuda.packed import Matrix, as_matrix, has_order
from litgen.ops.cuda.rowwise import activate, apply_activation
from litgen.ops.cuda.tiles import choose_expert_tile, product_tile, tile_outputs
from litgen.ops.packed import Packed, Weight

_LOGITS_PER_TILE = 2048
_MIN_GROUPED_TOKENS = 257  # more than any captured step has
_MAX_GROUPS = 1023  # PyTorch's limit


class Routing(NamedTuple):
    """Where each token goes."""

    counts: Tensor  # (experts,) how many pairs each has
    pairs: Tensor  # (experts, tokens) each one's pairs, in order, and then rubbish
    expert_ids: Tensor  # (tokens, top_k)
    weights: Tensor  # (tokens, top_k) float32, not yet normalised


@triton.jit(do_not_specialize=["num_tokens"])
def _route(
    counts: tensor,
    pairs: tensor,
    expert_ids: tensor,
    weights: tensor,
    logits: tensor,
    num_tokens: tensor,
    EXPERTS: constexpr,
    TOP_K: constexpr,
    E: constexpr,
    T: constexpr,
) -> None:
    """List the tokens that choose one expert: those for which fewer than `TOP_K` others come before it."""
    expert = tl.program_id(0)
    other = tl.arange(0, E)[None, :]
    count = 0
    for first in range(0, num_tokens, T):
        token = first + tl.arange(0, T)
        is_live = token < num_tokens
        row = logits + tl.minimum(token, num_tokens - 1) * EXPERTS
        scores = tl.load(row[:, None] + other, other < EXPERTS, other=-float("inf")).to(tl.float32)
        own = tl.load(row + expert).to(tl.float32)
        largest = tl.max(scores, 1)
        probability = tl.exp(own - largest) / tl.sum(tl.exp(scores - largest[:, None]), 1)

        # A tie goes to the lower expert and NaN comes last, so that every token makes exactly `TOP_K` pairs.
        scores = tl.where(scores == scores, scores, -float("inf"))
        own = tl.where(own == own, own, -float("inf"))[:, None]
        comes_before = (scores > own) | ((scores == own) & (other < expert))
        choice = tl.sum(comes_before.to(tl.int32), 1)
        is_chosen = is_live & (choice < TOP_K)

        pair = token * TOP_K + choice
        place = count + tl.cumsum(is_chosen.to(tl.int32), 0) - 1
        tl.store(pairs + expert * num_tokens + place, pair, is_chosen)
        tl.store(expert_ids + pair, expert, is_chosen)
        tl.store(weights + pair, probability, is_chosen)
        count += tl.sum(is_chosen.to(tl.int32))
    tl.store(counts + expert, count)


def route(logits: Tensor, top_k: int) -> Routing:
    """Choose each token's experts from `(tokens, experts)` logits."""
    num_tokens, num_experts = logits.shape
    routing = Routing(
        counts=logits.new_empty(num_experts, dtype=torch.int32),
        pairs=logits.new_empty(num_experts, num_tokens, dtype=torch.int32),
        expert_ids=logits.new_empty(num_tokens, top_k, dtype=torch.int32),
        weights=logits.new_empty(num_tokens, top_k, dtype=torch.float32),
    )
    padded_experts = triton.next_power_of_2(num_experts)
    tile = {"E": padded_experts, "T": min(max(_LOGITS_PER_TILE // padded_experts, 2), 32)}
    launch(_route, (num_experts,), *routing, logits, num_tokens, EXPERTS=num_experts, TOP_K=top_k, **tile)
    return routing


@triton.jit(do_not_specialize=["num_tokens"])
def _expert_gemm(
    out: tensor,  # (pairs, OUTPUTS)
    x: tensor,
    matrix: Matrix,
    gate: Matrix,
    counts: tensor,
    pairs: tensor,
    weights: tensor,
    num_tokens: tensor,
    ACTIVATION: constexpr,  # `None` if there is no gate
    PAIRS_PER_ROW: constexpr,  # of `x`
    OUTPUTS: constexpr,
    EXPERTS: constexpr,
    E: constexpr,
    M: constexpr,
    N: constexpr,
    K: constexpr,
) -> None:
    # Each expert's pairs make their own tiles. Find whose this one is.
    e = tl.arange(0, E)
    pair_counts = tl.load(counts + e, e < EXPERTS, other=0)
    tile_counts = tl.cdiv(pair_counts, M)
    is_earlier = tl.cumsum(tile_counts, 0) <= tl.program_id(1)
    expert = tl.sum(is_earlier.to(tl.int32))
    if expert < EXPERTS:
        first = (tl.program_id(1) - tl.sum(tl.where(is_earlier, tile_counts, 0))) * M
        place = first + tl.arange(0, M)
        is_live = place < tl.load(counts + expert)
        pair = tl.load(pairs + expert * num_tokens + place, is_live, other=0)
        m = pair // PAIRS_PER_ROW
        n, is_real = tile_outputs(OUTPUTS, N)
        stacked_n = expert * OUTPUTS + n
        if ACTIVATION is not None:
            factor = product_tile(gate, stacked_n, x, m, is_live, 0, matrix.INPUTS, K)
            factor = apply_activation(factor, ACTIVATION).to(x.dtype.element_ty)
        sums = product_tile(matrix, stacked_n, x, m, is_live, 0, matrix.INPUTS, K)
        if ACTIVATION is not None:
            sums *= factor
        if weights is not None:
            sums *= tl.load(weights + pair)[None, :]
        tl.store(out + pair.to(tl.int64)[None, :] * OUTPUTS + n[:, None], sums, is_real[:, None] & is_live[None, :])


def _in_stored_order(x: Tensor, weight: Packed, routing: Routing) -> Tensor:
    """Give each pair a row, with its inputs in the order of its expert's columns."""
    assert weight.order is not None
    expert_ids = routing.expert_ids.flatten()
    orders = weight.order.expand(len(routing.counts), -1).index_select(0, expert_ids)  # (pairs, inputs)
    return x.gather(1, orders.view(len(x), -1)).view(orders.shape)


def _expert_product(
    x: Tensor,
    weight: Weight,
    routing: Routing,
    height: int,
    *,
    gate: Weight | None = None,
    activation: str | None = None,
    weigh: bool = False,
) -> Tensor:
    """Multiply each pair's row of `x`, which has one for each token or each pair, by its expert's part of a matrix."""
    num_experts, num_tokens = routing.pairs.shape
    num_pairs = routing.weights.numel()
    num_outputs = len(weight) // num_experts
    if isinstance(weight, Packed) and weight.order is not None:
        x = _in_stored_order(x, weight, routing)
    tile = choose_expert_tile(x, weight, height)
    most_tiles = min(num_pairs, triton.cdiv(num_pairs, height) + num_experts - 1)
    out = x.new_empty(num_pairs, num_outputs)
    launch(
        _expert_gemm,
        (triton.cdiv(num_outputs, tile.N), most_tiles),
        out,
        x,
        as_matrix(weight),
        None if gate is None else as_matrix(gate),
        routing.counts,
        routing.pairs,
        routing.weights if weigh else None,
        num_tokens,
        ACTIVATION=activation,
        PAIRS_PER_ROW=num_pairs // len(x),
        OUTPUTS=num_outputs,
        EXPERTS=num_experts,
        E=triton.next_power_of_2(num_experts),
        **tile._asdict(),
    )
    return out


def _sum_choices(results: Tensor, routing: Routing, router: RouterConfig) -> Tensor:
    """Add up each token's weighted results."""
    parts = results.view(*routing.weights.shape, -1)
    return sum_parts(parts, results.dtype, routing.weights if router.normalise else None)


def fused_moe(
    x: Tensor, logits: Tensor, fc_1: Weight, fc_2: Weight, proj: Weight, router: RouterConfig, height: int
) -> Tensor:
    """Run the experts with our own products, in tiles of `height` rows."""
    rows = x.flatten(0, -2)
    routing = route(logits.flatten(0, -2), router.top_k)
    if has_order(fc_1) or has_order(fc_2):  # each needs the inputs in an order of its own
        gate = _expert_product(rows, fc_1, routing, height)
        hidden = activate(gate, router.activation, _expert_product(rows, fc_2, routing, height))
    else:
        hidden = _expert_product(rows, fc_2, routing, height, gate=fc_1, activation=router.activation)
    results = _expert_product(hidden, proj, routing, height, weigh=True)
    return _sum_choices(results, routing, router).view(x.shape)


def suits_grouped_mm(x: Tensor, logits: Tensor, matrices: tuple[Weight, ...]) -> bool:
    """Say whether this is a prompt that PyTorch's grouped product takes. On other cards it waits for the device."""
    if x.dtype != torch.bfloat16 or launching.capability(x.device) != (9, 0):
        return False
    if x.shape[:-1].numel() < _MIN_GROUPED_TOKENS or logits.shape[-1] > _MAX_GROUPS:
        return False
    return all(isinstance(matrix, Tensor) and matrix.shape[-1] % 8 == 0 for matrix in matrices)


def grouped_moe(x: Tensor, logits: Tensor, fc_1: Tensor, fc_2: Tensor, proj: Tensor, router: RouterConfig) -> Tensor:
    """Run the experts with PyTorch's grouped product, on rows that are sorted by expert."""
    routing = route(logits.flatten(0, -2), router.top_k)
    ends = routing.counts.cumsum(0, dtype=torch.int32)
    sorted_pairs = routing.expert_ids.flatten().argsort(stable=True)

    def product(rows: Tensor, stacked: Tensor) -> Tensor:
        return F.grouped_mm(rows, stacked.contiguous().unflatten(0, (len(ends), -1)).mT, offs=ends)

    rows = x.flatten(0, -2).index_select(0, sorted_pairs // router.top_k)
    hidden = activate(product(rows, fc_1), router.activation, product(rows, fc_2))
    results = product(hidden, proj).mul_(routing.weights.view(-1, 1).index_select(0, sorted_pairs))
    by_pair = torch.empty_like(results).index_copy_(0, sorted_pairs, results)
    return _sum_choices(by_pair, routing, router).view(x.shape)
