"""A few rows times a matrix, which is a matter of reading the matrix once at full speed."""

from collections.abc import Hashable
from pathlib import Path

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor
from triton.runtime.cache import get_cache_manager
from triton.testing import do_bench

from litgen.ops.cuda.launch import launch
from litgen.ops.cuda.trust import setting_up

FEW_ROWS = 16
_verdicts: dict[Hashable, bool] = {}


@triton.jit(do_not_specialize=["rows"])
def _product(
    out: tensor, x: tensor, weight: tensor, bias: tensor, rows: tensor,
    OUTPUTS: constexpr, INPUTS: constexpr, M: constexpr, N: constexpr, K: constexpr,
) -> None:  # fmt: skip
    m, n = tl.arange(0, M), tl.program_id(0) * N + tl.arange(0, N)
    sums = tl.zeros((N, M), tl.float32)
    for start in range(0, INPUTS, K):
        k = start + tl.arange(0, K)
        inside = (n < OUTPUTS)[:, None] & (k < INPUTS)[None, :]
        weights = tl.load(weight + n.to(tl.int64)[:, None] * INPUTS + k[None, :], inside, other=0.0)
        values = tl.load(x + m[None, :] * INPUTS + k[:, None], (m < rows)[None, :] & (k < INPUTS)[:, None], other=0.0)
        sums = tl.dot(weights, values, sums, input_precision="ieee")
    if bias is not None:
        sums += tl.load(bias + n, n < OUTPUTS).to(tl.float32)[:, None]
    tl.store(out + m[None, :] * OUTPUTS + n[:, None], sums, (m < rows)[None, :] & (n < OUTPUTS)[:, None])


def product(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """For at most `FEW_ROWS` rows."""
    outputs = len(weight)
    out = x.new_empty(*x.shape[:-1], outputs)
    # Narrow tiles give every multiprocessor work; deep ones keep enough bytes in flight.
    width = 16 if outputs <= 4096 else 32
    tile = {"M": FEW_ROWS, "N": width, "K": 512 // x.itemsize, "num_warps": width // 8, "num_stages": 4}
    grid, rows = (triton.cdiv(outputs, width),), x.shape[:-1].numel()
    launch(_product, grid, out, x, weight, bias, rows, OUTPUTS=outputs, INPUTS=x.shape[-1], **tile)
    return out


def beats_cublas(x: Tensor, weight: Tensor) -> bool:
    """Timed once for each model of card and shape, and kept on disk so that later runs give the same bits."""
    case = (*weight.shape, x.dtype, x.shape[:-1].numel() > 1)
    if (x.device, case) not in _verdicts:
        with setting_up, torch.cuda.device(x.device):
            store = get_cache_manager(_product.cache_key)
            file = f"{torch.cuda.get_device_name()} {case}".replace("/", " ")
            if store.get_file(file) is None:
                ours = do_bench(lambda: product(x, weight, None), 1, 5, return_mode="median")
                theirs = do_bench(lambda: F.linear(x, weight), 1, 5, return_mode="median")
                store.put(str(ours < theirs), file)
            _verdicts[x.device, case] = Path(store.get_file(file)).read_text() == "True"
    return _verdicts[x.device, case]
