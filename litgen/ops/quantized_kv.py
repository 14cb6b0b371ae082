"""The quantised format of a KV cache, in plain PyTorch: integers, and a float32 step for each token and head.

A pool is still two buffers, and their integer dtype says that they have this format. One head's part of a page is its
integers followed by its `PAGE_SIZE` steps, so whatever copies or counts pages needs to know nothing more.

The integers lie as a dot-product instruction reads them: the neighbours that it sums share a 32-bit word. Those are
channels for keys, `(channel groups, tokens, group)`, and tokens for values, `(token groups, channels, group)`.
A token is rounded by itself, so it never depends on the tokens around it. If it is not finite, neither is its step.
"""

import torch
from torch import Tensor

from litgen.ops.backend import CachePool
from litgen.ops.batch import PAGE_SIZE, WORD_BYTES
from litgen.ops.memory import compute_dtype

_MAX_HEAD_SIZE = 256
KEY_NORM = 32700  # times the norm of a rounded query, it is under 2**31
LARGEST_VALUE = 8191  # which leaves room in 32 bits for the weights of many tokens
TINY = 1e-30  # keeps the step of a vector of zeros from being zero
_HEAD_SIZE_MULTIPLE = 32  # the CPU's integer kernels work on whole vectors
_MULTIPLIES_INTEGERS_FAST = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")


def cache_dtype(device: torch.device, weights: torch.dtype, head_size: int) -> torch.dtype:
    """Return the dtype of the keys and values that a layer with such weights keeps."""
    has_kernel = device.type == "cpu" and head_size % _HEAD_SIZE_MULTIPLE == 0 and head_size <= _MAX_HEAD_SIZE
    if has_kernel and _MULTIPLIES_INTEGERS_FAST and weights.itemsize == 2:
        return torch.int16
    return compute_dtype(device, weights)


def is_quantized(pool: CachePool) -> bool:
    return not pool[0].is_floating_point()


def _split(pages: Tensor) -> tuple[Tensor, Tensor]:
    """View pages as `(pages, KV heads, words, group)` integers and `(pages, KV heads, PAGE_SIZE)` steps."""
    group = WORD_BYTES // pages.dtype.itemsize
    words = pages.unflatten(-1, (-1, group))
    return words[:, :, :-PAGE_SIZE], pages.view(torch.float32)[:, :, -PAGE_SIZE:]


def _round(x: Tensor, steps: Tensor, dtype: torch.dtype) -> Tensor:
    return (x / steps[..., None]).nan_to_num(0).round().to(dtype)


def write(pool: CachePool, pages: Tensor, slots: Tensor, keys: Tensor, values: Tensor) -> None:
    """Round `(tokens, KV heads, head size)` float32 keys and values, and store each token in its page and slot."""
    integers, all_steps = _split(pool[0])
    group = integers.shape[-1]
    steps = (keys.square().sum(-1) + TINY).sqrt() / KEY_NORM
    rounded = _round(keys, steps, integers.dtype)
    integers.unflatten(2, (-1, PAGE_SIZE))[pages, :, :, slots] = rounded.unflatten(-1, (-1, group))
    all_steps[pages, :, slots] = steps

    integers, all_steps = _split(pool[1])
    steps = (values.abs().amax(-1) + TINY) / LARGEST_VALUE
    rounded = _round(values, steps, integers.dtype)
    integers.unflatten(2, (PAGE_SIZE // group, -1))[pages, :, slots // group, :, slots % group] = rounded
    all_steps[pages, :, slots] = steps


def dequantize(keys: Tensor, values: Tensor) -> CachePool:
    """Turn pages of keys and values into the float32 pages of a plain cache."""
    integers, steps = _split(keys)
    by_channel = integers.unflatten(2, (-1, PAGE_SIZE)).transpose(3, 4).flatten(2, 3)
    plain_keys = by_channel * steps[:, :, None, :]

    integers, steps = _split(values)
    by_token = integers.unflatten(2, (PAGE_SIZE // integers.shape[-1], -1)).transpose(3, 4).flatten(2, 3)
    return plain_keys, by_token * steps[:, :, :, None]
