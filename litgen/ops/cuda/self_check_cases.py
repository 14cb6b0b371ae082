"""Made-up steps on which to check the kernels that use the cache, since a first real one may be a single token."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from litgen.ops import reference
from litgen.ops.backend import Projection
from litgen.ops.batch import (
    PAGE_SIZE,
    READ,
    SPAN,
    WRITE,
    AttentionSpec,
    ForwardBatch,
    GatedDeltaSpec,
    LatentSpec,
    build_metadata,
    latent_pool,
    page_pool,
    state_pool,
)
from litgen.ops.cuda import library_attention
from litgen.ops.cuda.latent import LatentAttention
from litgen.ops.cuda.paged import PagedAttention
from litgen.ops.cuda.recurrent import gated_delta_rule
from litgen.ops.cuda.self_check import agree
from litgen.ops.runs import LONGEST_DECODE, Run

_PAGE_TABLE = np.array([2, 0, 4, 3, 1], np.int32)
_NUM_CACHED = 3 * PAGE_SIZE - 2  # the new tokens cross into another page
_DECODE = Run(first_row=0, end_row=4, start=_NUM_CACHED, table=0)
_PROMPT = _DECODE._replace(end_row=LONGEST_DECODE + 6)
_SHORT_WINDOW = 50  # whose edge falls among the cached tokens


def _seeded_randn(device: torch.device) -> Callable[..., Tensor]:
    generator = torch.Generator().manual_seed(0)  # the user's random stream is left alone
    return lambda *shape: torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu").to(device)


def _batch(device: torch.device, run: Run, num_cache_groups: int) -> ForwardBatch:
    """Make a step of one sequence, which reads recurrent state 0 and writes state 1."""
    states = np.full((run.num_rows, 3), -1)
    states[:, SPAN] = 0
    states[0, SPAN] = run.num_rows
    states[0, READ] = 0
    states[-1, WRITE] = 1
    page_tables = _PAGE_TABLE[:, None].repeat(num_cache_groups, 1)
    metadata = build_metadata(range(run.start, run.end), [0] * run.num_rows, page_tables, states=states)
    return ForwardBatch.on(device, metadata)


def recurrence_agrees(weights: Sequence[Tensor], spec: GatedDeltaSpec, *, is_prompt: bool = False) -> bool:
    """Compare the gated delta rule's output, and the state that it writes, with the reference's."""
    device = weights[0].device
    dtype = weights[0].dtype
    run = _PROMPT if is_prompt else _DECODE

    def results_of(operation: Callable[..., Tensor]) -> list[Tensor]:
        randn = _seeded_randn(device)
        windows, states = (tensor.copy_(randn(*tensor.shape)) for tensor in state_pool(2, spec, device))
        widths = (spec.channels, spec.num_value_heads, spec.num_value_heads)
        inputs = [randn(run.num_rows, width).to(dtype) for width in widths]
        out = operation(inputs, weights, _batch(device, run, 1), (windows, states), spec)
        return [out, windows[1].flatten().to(dtype), states[1].flatten().to(dtype)]

    return all(map(agree, results_of(gated_delta_rule), results_of(reference.gated_delta_rule)))


@dataclass(frozen=True)
class AttentionCheck:
    """Compares each way to attend with the reference, on random values that take the same kernels as a real block."""

    spec: AttentionSpec
    head_size: int
    dtype: torch.dtype
    num_rotary_pairs: int
    num_cache_groups: int
    has_sinks: bool

    def all_rows_agree(self, device: torch.device, num_splits: int) -> bool:
        return agree(*self._results(device, _DECODE, lambda step: step.attend_all(num_splits)))

    def decodes_agree(self, device: torch.device, num_splits: int) -> bool:
        return agree(*self._results(device, _DECODE, lambda step: step.attend_decodes((_DECODE,), num_splits)))

    def prompts_agree(self, device: torch.device) -> bool:
        return agree(*self._results(device, _PROMPT, lambda step: step.attend_prompts((_PROMPT,))))

    def library_agrees(self, device: torch.device, kernel: library_attention.Kernel) -> bool:
        """Also check where the window ends, and that a NaN spoils its own token and the later ones alone."""
        check = replace(self, spec=self.spec._replace(window=min(self.spec.window, _SHORT_WINDOW)))

        def attend(step: PagedAttention) -> None:
            library_attention.attend(step, _PROMPT, kernel)

        found, expected = check._results(device, _PROMPT, attend, with_nan=True)
        return agree(found, expected) and torch.equal(found.isnan().any(-1), expected.isnan().any(-1))

    def _rotary_batch(self, device: torch.device, run: Run) -> ForwardBatch:
        batch = _batch(device, run, self.num_cache_groups)
        angles = _seeded_randn(device)(run.num_rows, self.num_rotary_pairs)
        batch.set_rotary([angles.cos(), angles.sin()])
        return batch

    def _results(
        self, device: torch.device, run: Run, attend: Callable[[PagedAttention], None], *, with_nan: bool = False
    ) -> tuple[Tensor, Tensor]:
        """Return the kernels' output and the reference's."""
        spec = self.spec
        randn = _seeded_randn(device)
        batch = self._rotary_batch(device, run)
        pool = page_pool(len(_PAGE_TABLE), spec.num_kv_heads, self.head_size, self.dtype, device)
        keys, values = (tensor.copy_(randn(*tensor.shape)) for tensor in pool)
        qkv = randn(run.num_rows, spec.num_heads + 2 * spec.num_kv_heads, self.head_size)

        key_divisor = spec.scale * self.head_size**0.5  # for scores of the usual size, which rounding does not upset
        keys /= key_divisor
        qkv[:, spec.num_heads : -spec.num_kv_heads] /= key_divisor
        if with_nan:
            qkv[1, : spec.num_heads].fill_(torch.nan)
            qkv[-2, spec.num_heads :].fill_(torch.nan)
        qkv = qkv.flatten(1).to(self.dtype)
        sinks = (randn(spec.num_heads) + 4).to(self.dtype) if self.has_sinks else None  # large enough to matter
        step = PagedAttention(qkv, batch, (keys, values), spec, sinks)
        step.write()
        attend(step)
        return step.result(), reference.attention(qkv, batch, (keys, values), spec, sinks)


@dataclass(frozen=True)
class LatentCheck(AttentionCheck):
    """Does the same for latent attention. `head_size` is the rotary size."""

    interleaved: bool
    plain_size: int
    up_shape: tuple[int, ...]

    def _results(
        self, device: torch.device, run: Run, attend: Callable[[PagedAttention], None], *, with_nan: bool = False
    ) -> tuple[Tensor, Tensor]:
        query_size = self.plain_size + self.head_size
        latent_size = self.up_shape[1]
        spec = LatentSpec(self.spec.num_heads, query_size**-0.5, self.interleaved)
        randn = _seeded_randn(device)
        batch = self._rotary_batch(device, run)
        pool = latent_pool(len(_PAGE_TABLE), self.head_size, latent_size, self.dtype, device)
        keys, latents = (tensor.copy_(randn(*tensor.shape)) for tensor in pool)
        widths = (spec.num_heads * query_size, self.head_size, latent_size)
        inputs = [randn(run.num_rows, width).to(self.dtype) for width in widths]
        up = (randn(*self.up_shape) / latent_size**0.5).to(self.dtype)
        step = LatentAttention(inputs, up, batch, (keys, latents), spec)
        step.write()
        attend(step)
        return step.result(), reference.latent_attention(inputs, Projection(up), batch, (keys, latents), spec)
