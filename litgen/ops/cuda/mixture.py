"""A mixture of experts whose shapes do not depend on the choices, so that the host never has to read them."""

import torch
from torch import Tensor

from litgen.ops.backend import RouterConfig
from litgen.ops.cuda import matmul, rowwise
from litgen.ops.packed import Weight
from litgen.ops.reference import route


def fused_moe(
    x: Tensor, logits: Tensor, fc_1: Weight, fc_2: Weight, proj: Weight, router: RouterConfig, height: int
) -> Tensor:
    """Sort the rows by expert, run three grouped products in tiles of `height` rows, and sum each token's results."""
    expert_ids, weights = route(logits, router)
    sorted_experts, pairs = expert_ids.flatten().sort(stable=True)  # a pair is one of a token's choices
    starts = torch.searchsorted(sorted_experts, torch.arange(logits.shape[-1] + 1, device=x.device), out_int32=True)
    rows = x.flatten(0, -2).index_select(0, pairs // router.top_k)
    gate, up = (matmul.gemm(rows, matrix, None, height, starts) for matrix in (fc_1, fc_2))
    results = matmul.gemm(rowwise.activate(gate, router.activation, up), proj, None, height, starts)
    by_token = torch.empty_like(results).index_copy_(0, pairs, results).view(*weights.shape, -1)
    return (by_token * weights[..., None]).sum(1).to(x.dtype).view(x.shape)
