"""Attention and the gated delta rule on CUDA: choose the kernels for a step, among those that pass their self-check."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from torch import Tensor

from litgen.ops import batched_attention, reference
from litgen.ops.backend import CachePool, Projection
from litgen.ops.batch import AttentionSpec, ForwardBatch, GatedDeltaSpec, LatentSpec, latent_pool, page_pool, state_pool
from litgen.ops.cuda import chunked_delta, library_attention, paged, recurrent, self_check
from litgen.ops.cuda.latent import LatentAttention, as_one_kv_head
from litgen.ops.cuda.paged import PagedAttention
from litgen.ops.cuda.self_check_cases import AttentionCheck, LatentCheck, recurrence_agrees
from litgen.ops.runs import split_runs

_Attend = Callable[[PagedAttention], None]  # fills some rows of the output


def _choose_attention(
    batch: ForwardBatch, check: AttentionCheck, kernel: library_attention.Kernel | None
) -> list[_Attend] | None:
    """Return calls that together attend for every row, or `None` if one of our kernels fails its check.

    `kernel` is the one of PyTorch's that may take long prompts.
    """
    spec = check.spec
    device = batch.cos.device

    def passes(name: str, kernel_variant: object, agrees: Callable[..., bool], *arguments: object) -> bool:
        variant = (replace(check, spec=spec._replace(scale=0)), kernel_variant)
        return self_check.passes(name, variant, device, partial(agrees, device, *arguments))

    decodes, prompts = split_runs(batch)
    if not prompts:
        num_splits = paged.splits_for(len(batch.metadata.positions), spec)
        if not passes("attention", ("all", num_splits > 1), check.all_rows_agree, num_splits):
            return None
        return [partial(PagedAttention.attend_all, num_splits=num_splits)]

    # This also checks the kernel that writes the cache, so that a fault of it is not laid to the library.
    if not passes("attention", "prompts", check.prompts_agree):
        return None
    calls: list[_Attend] = []
    if decodes:
        num_splits = paged.splits_for(sum(run.num_rows for run in decodes), spec)
        if not passes("attention", ("decodes", num_splits > 1), check.decodes_agree, num_splits):
            return None
        calls.append(partial(PagedAttention.attend_decodes, runs=decodes, num_splits=num_splits))

    library_runs = library_attention.choose_runs(prompts, spec)
    if kernel is not None and library_runs and passes("library attention", kernel, check.library_agrees, kernel):
        calls += [partial(library_attention.attend, run=run, kernel=kernel) for run in library_runs]
        prompts = tuple(run for run in prompts if run not in library_runs)
    if prompts:
        calls.append(partial(PagedAttention.attend_prompts, runs=prompts))
    return calls


def _run(step: PagedAttention, calls: list[_Attend]) -> Tensor:
    step.write()
    for attend in calls:
        attend(step)
    return step.result()


def attention(
    qkv: Tensor, batch: ForwardBatch, pool: CachePool | None, spec: AttentionSpec, sinks: Tensor | None = None
) -> Tensor:
    head_size = qkv.shape[-1] // (spec.num_heads + 2 * spec.num_kv_heads)
    if qkv.shape[:-1].numel() != len(batch.cos) or (pool is not None and pool[1].shape[-1] != head_size):
        raise RuntimeError(f"A tensor of shape {tuple(qkv.shape)} does not suit this batch and cache.")
    check = AttentionCheck(
        spec=spec,
        head_size=head_size,
        dtype=qkv.dtype,
        num_rotary_pairs=batch.cos.shape[1],
        num_cache_groups=batch.metadata.page_tables.shape[1],
        has_sinks=sinks is not None,
    )
    kernel = library_attention.kernel_for(qkv, head_size, spec) if sinks is None else None
    calls = _choose_attention(batch, check, kernel)
    if calls is None and sinks is None:
        return batched_attention.attention(qkv, batch, pool, spec)
    if calls is None:
        return reference.attention(qkv, batch, pool, spec, sinks)
    pool = pool or page_pool(len(batch.metadata.page_tables), spec.num_kv_heads, head_size, qkv.dtype, qkv.device)
    return _run(PagedAttention(qkv, batch, pool, spec, sinks), calls)


def latent_attention(
    inputs: Sequence[Tensor], up: Projection, batch: ForwardBatch, pool: CachePool | None, spec: LatentSpec
) -> Tensor:
    queries, keys, latents = inputs
    sizes = (keys.shape[-1], latents.shape[-1])
    suits_pool = pool is None or (pool[0].shape[-2], pool[1].shape[-1]) == sizes
    if any(tensor.shape[:-1].numel() != len(batch.cos) for tensor in inputs) or not suits_pool:
        raise RuntimeError(f"Queries of shape {tuple(queries.shape)} do not suit this batch and cache.")
    assert isinstance(up.weight, Tensor)
    if up.lora is not None:
        self_check.fall_back("adapted latent attention", queries.device, "does not exist")
        return reference.latent_attention(inputs, up, batch, pool, spec)
    check = LatentCheck(
        spec=as_one_kv_head(spec),
        head_size=keys.shape[-1],
        dtype=queries.dtype,
        num_rotary_pairs=batch.cos.shape[1],
        num_cache_groups=batch.metadata.page_tables.shape[1],
        has_sinks=False,
        interleaved=spec.interleaved,
        plain_size=queries.shape[-1] // spec.num_heads - keys.shape[-1],
        up_shape=tuple(up.weight.shape),
    )
    calls = _choose_attention(batch, check, None)
    if calls is None:
        return reference.latent_attention(inputs, up, batch, pool, spec)
    pool = pool or latent_pool(len(batch.metadata.page_tables), *sizes, queries.dtype, queries.device)
    return _run(LatentAttention(inputs, up.weight, batch, pool, spec), calls)


def gated_delta_rule(
    inputs: Sequence[Tensor],
    weights: Sequence[Tensor],
    batch: ForwardBatch,
    pool: CachePool | None,
    spec: GatedDeltaSpec,
) -> Tensor:
    qkv = inputs[0]
    variant = (spec, qkv.dtype)
    if not self_check.passes("recurrence", variant, qkv.device, partial(recurrence_agrees, weights, spec)):
        return reference.gated_delta_rule(inputs, weights, batch, pool, spec)

    chunks_agree = partial(recurrence_agrees, weights, spec, is_prompt=True)
    has_chunks = chunked_delta.pays_off(spec, qkv.device) and chunked_delta.plan_for(batch) is not None
    in_chunks = has_chunks and self_check.passes("chunked recurrence", variant, qkv.device, chunks_agree)
    pool = pool or state_pool(len(qkv), spec, qkv.device)
    return recurrent.gated_delta_rule(inputs, weights, batch, pool, spec, in_chunks=in_chunks)
