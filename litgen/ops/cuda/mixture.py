"""A mixture of experts whose shapes do not depend on the choices, so that the host never has to read them.

Four kernels do the work: one lists each expert's pairs (`routing.py`), two products gather those rows, and one sums
each token's results.
"""

from functools import partial

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from litgen.ops import reference
from litgen.ops.backend import NO_VECTORS, ClampedSwiGLU, ExpertVectors, Gate, Projection, RouterConfig
from litgen.ops.cuda import launch as launching
from litgen.ops.cuda.launch import launch
from litgen.ops.cuda.matmul import sum_parts
from litgen.ops.cuda.packed import Matrix, as_matrix, has_order
from litgen.ops.cuda.routing import Routing, route
from litgen.ops.cuda.rowwise import activate, apply_activation
from litgen.ops.cuda.tiles import choose_expert_tile, product_tile, tile_outputs
from litgen.ops.packed import Packed, Weight

_MIN_GROUPED_TOKENS = 257  # more than any captured step has
_MAX_GROUPS = 1023  # PyTorch's limit


@triton.jit
def _add_bias(sums: tensor, bias: tensor, n: tensor) -> tensor:
    if bias is not None:
        sums += tl.load(bias + n).to(tl.float32)[:, None]
    return sums


@triton.jit(do_not_specialize=["num_tokens"])
def _expert_gemm(
    out: tensor,  # (pairs, OUTPUTS)
    x: tensor,
    matrix: Matrix,
    gate: Matrix,
    bias: tensor,
    gate_bias: tensor,
    counts: tensor,
    pairs: tensor,
    weights: tensor,
    num_tokens: tensor,
    ACTIVATION: constexpr,  # `None` if there is no gate
    ALPHA: constexpr,  # with `LIMIT`, a `ClampedSwiGLU`, or `None`
    LIMIT: constexpr,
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
            factor = _add_bias(factor, gate_bias, stacked_n)
            if LIMIT is None:
                factor = apply_activation(factor, ACTIVATION)
            else:
                factor = tl.where(factor > LIMIT, LIMIT, factor)  # which keeps a NaN
                factor *= tl.sigmoid(ALPHA * factor)
            factor = factor.to(x.dtype.element_ty)
        sums = _add_bias(product_tile(matrix, stacked_n, x, m, is_live, 0, matrix.INPUTS, K), bias, stacked_n)
        if LIMIT is not None:
            sums = tl.where(sums > LIMIT, LIMIT, tl.where(sums < -LIMIT, -LIMIT, sums)) + 1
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
    layer: Projection,
    routing: Routing,
    height: int,
    *,
    gate: Gate | None = None,
    clamp: ClampedSwiGLU | None = None,
    weigh: bool = False,
) -> Tensor:
    """Multiply each pair's row of `x`, which has one for each token or each pair, by its expert's part of a matrix."""
    weight = layer.weight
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
        None if gate is None else as_matrix(gate.projection.weight),
        layer.bias,
        None if gate is None else gate.projection.bias,
        routing.counts,
        routing.pairs,
        routing.scaled_weights if weigh else None,
        num_tokens,
        ACTIVATION=None if gate is None else gate.activation,
        ALPHA=None if clamp is None else float(clamp.alpha),
        LIMIT=None if clamp is None else float(clamp.limit),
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


def _activate(gate: Tensor, up: Tensor, router: RouterConfig) -> Tensor:
    if router.clamp is None:
        return activate(gate, router.activation, up)
    return reference.activate_experts(gate, up, router)


def fused_moe(
    x: Tensor,
    logits: Tensor,
    fc_1: Weight,
    fc_2: Weight,
    proj: Weight,
    router: RouterConfig,
    vectors: ExpertVectors = NO_VECTORS,
    *,
    height: int,
) -> Tensor:
    """Run the experts with our own products, in tiles of `height` rows."""
    rows = x.flatten(0, -2)
    routing = route(logits.flatten(0, -2), router, vectors)
    product = partial(_expert_product, routing=routing, height=height)
    gate = Projection(fc_1, vectors.fc_1_bias)
    up = Projection(fc_2, vectors.fc_2_bias)
    if has_order(fc_1) or has_order(fc_2):  # each needs the inputs in an order of its own
        hidden = _activate(product(rows, gate), product(rows, up), router)
    else:
        hidden = product(rows, up, gate=Gate(gate, router.activation), clamp=router.clamp)
    results = product(hidden, Projection(proj, vectors.proj_bias), weigh=True)
    return _sum_choices(results, routing, router).view(x.shape)


def suits_grouped_mm(x: Tensor, logits: Tensor, matrices: tuple[Weight, ...], vectors: ExpertVectors) -> bool:
    """Say whether this is a prompt that PyTorch's grouped product takes. On other cards it waits for the device."""
    if x.dtype != torch.bfloat16 or launching.capability(x.device) != (9, 0):
        return False
    if x.shape[:-1].numel() < _MIN_GROUPED_TOKENS or logits.shape[-1] > _MAX_GROUPS:
        return False
    if any(bias is not None for bias in (vectors.fc_1_bias, vectors.fc_2_bias, vectors.proj_bias)):
        return False
    return all(isinstance(matrix, Tensor) and matrix.shape[-1] % 8 == 0 for matrix in matrices)


def grouped_moe(
    x: Tensor,
    logits: Tensor,
    fc_1: Tensor,
    fc_2: Tensor,
    proj: Tensor,
    router: RouterConfig,
    vectors: ExpertVectors = NO_VECTORS,
) -> Tensor:
    """Run the experts with PyTorch's grouped product, on rows that are sorted by expert. It takes no biases."""
    routing = route(logits.flatten(0, -2), router, vectors)
    ends = routing.counts.cumsum(0, dtype=torch.int32)
    sorted_pairs = routing.expert_ids.flatten().argsort(stable=True)

    def product(rows: Tensor, stacked: Tensor) -> Tensor:
        return F.grouped_mm(rows, stacked.contiguous().unflatten(0, (len(ends), -1)).mT, offs=ends)

    rows = x.flatten(0, -2).index_select(0, sorted_pairs // router.top_k)
    hidden = _activate(product(rows, fc_1), product(rows, fc_2), router)
    results = product(hidden, proj).mul_(routing.scaled_weights.view(-1, 1).index_select(0, sorted_pairs))
    by_pair = torch.empty_like(results).index_copy_(0, sorted_pairs, results)
    return _sum_choices(by_pair, routing, router).view(x.shape)
