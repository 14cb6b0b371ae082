"""The cache of 16-bit integers: its format, the two backends that read and write it, and the models that keep it."""

from dataclasses import replace
from functools import partial
from itertools import pairwise

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from litgen import LLM, SamplingParams
from litgen.ops import cpu, quantized_kv, reference
from litgen.ops.batch import PAGE_SIZE, AttentionSpec, ForwardBatch, build_metadata, page_pool, pages_for
from tests.support import tiny
from tests.support.paging import assert_nan_is_causal, attention_case

CPU = torch.device("cpu")
BACKENDS = pytest.mark.parametrize("backend", [cpu, reference], ids=["cpu", "reference"])
FLOAT16_ERROR = 4e-4  # about half a unit in its last place


@pytest.fixture(autouse=True)
def _seeded():
    """`test_the_avx2_kernels` runs some of these without conftest.py."""
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _on_any_cpu(monkeypatch):
    """Without the instructions, LLVM's generic code has the same results."""
    monkeypatch.setattr(quantized_kv, "_MULTIPLIES_INTEGERS_FAST", True)


def relative_error(found, expected):
    return float((found - expected).norm() / expected.norm())


def quantize(pool):
    keys, values = pool
    num_pages, num_heads, size, _ = keys.shape
    rounded = page_pool(num_pages, num_heads, size, torch.int16, CPU)
    tokens = torch.arange(num_pages * PAGE_SIZE)
    keys = keys.permute(0, 3, 1, 2).flatten(0, 1)
    quantized_kv.write(rounded, tokens // PAGE_SIZE, tokens % PAGE_SIZE, keys, values.transpose(1, 2).flatten(0, 1))
    return rounded


def run_quantized(case, backend):
    """The output, and the pool afterwards in float32."""
    pool = quantize(case.pool)
    batch = ForwardBatch.on(CPU, case.layout)
    batch.set_rotary([case.angles.cos(), case.angles.sin()])
    return backend.attention(case.qkv, batch, pool, case.heads), quantized_kv.dequantize(*pool)


def attend(backend, qkv, positions, pool, spec):
    tables = [[page] for page in range(pages_for(len(qkv)))]
    batch = ForwardBatch.on(CPU, build_metadata(positions, [0] * len(positions), tables))
    batch.set_rotary([qkv.new_zeros(len(positions), 0)] * 2)
    return backend.attention(qkv[positions.start : positions.stop], batch, pool, spec)


@BACKENDS
@pytest.mark.parametrize("heads", [(9, 3, 64, 32), (2, 2, 32, 0), (7, 1, 256, 10)])
@pytest.mark.parametrize("spans", [[(0, 1)], [(0, 170)], [(700, 1), (31, 2), (120, 45), (0, 3)], [(1270, 20)]])
@pytest.mark.parametrize("reach", [(0, False), (8, False), (200, True)])
def test_attention_in_16_bits_is_more_exact_than_in_float16(backend, heads, spans, reach):
    case = attention_case(*heads, spans, *reach)
    expected, expected_pool = case.run(reference.attention)
    found, found_pool = run_quantized(case, backend)
    assert relative_error(found, expected) < FLOAT16_ERROR
    for found_pages, expected_pages in zip(found_pool, expected_pool, strict=True):
        assert torch.equal(found_pages.isnan(), expected_pages.isnan())  # the slots that nothing has written
        assert relative_error(found_pages.nan_to_num(), expected_pages.nan_to_num()) < FLOAT16_ERROR


@pytest.mark.parametrize("dtype", [torch.float32, torch.int16])
@pytest.mark.parametrize("window", [0, 40, 130])
def test_attention_gives_a_token_the_same_bits_in_any_step(dtype, window):
    spec = AttentionSpec(6, 2, 0.2, window, cache_dtype=dtype)
    qkv = torch.randn(1200, 10 * 32)
    pool = tuple(tensor.fill_(torch.nan) for tensor in page_pool(pages_for(1200), 2, 32, torch.float32, CPU))
    if dtype == torch.int16:
        pool = quantize(pool)
    ends = [0, 1, 2, 7, *range(120, 175), 511, *range(650, 701), 1023, 1025, 1200]
    in_steps = [attend(cpu, qkv, range(start, end), pool, spec) for start, end in pairwise(ends)]
    assert torch.equal(torch.cat(in_steps), attend(cpu, qkv, range(1200), None, spec))


def test_attention_in_16_bits_does_not_overflow():
    """Equal keys and values give equal weights, and so the largest sums."""
    found = attend(cpu, torch.ones(256, 3 * 64), range(256), None, AttentionSpec(1, 1, 1.0, cache_dtype=torch.int16))
    torch.testing.assert_close(found, torch.ones(256, 64), atol=3e-4, rtol=0)


@BACKENDS
@pytest.mark.parametrize("scale", [1e-9, 1e9])
def test_keys_and_values_outside_float16s_range_do_not_overflow(backend, scale):
    case = attention_case(1, 1, 64, 0, [(100, 5)])
    factors = torch.tensor([1 / scale, scale, scale]).repeat_interleave(64)
    case = replace(case, qkv=case.qkv * factors, pool=tuple(pages * scale for pages in case.pool))
    assert relative_error(run_quantized(case, backend)[0], case.run(reference.attention)[0]) < FLOAT16_ERROR


@BACKENDS
def test_a_later_token_that_is_not_finite_does_not_spoil_earlier_ones(backend):
    assert_nan_is_causal(lambda case: run_quantized(case, backend)[0], size=32)


@pytest.mark.parametrize("writer", [cpu, reference], ids=["cpu", "reference"])
@BACKENDS
@pytest.mark.parametrize(
    ("column", "bad"), [(32, torch.nan), (32, torch.inf), (32, 1e30), (64, torch.nan), (64, torch.inf)]
)
def test_a_cached_token_that_is_not_finite_stays_so(writer, backend, column, bad):
    """So does a key whose norm is past float32's range."""
    spec = AttentionSpec(1, 1, 1.0)
    qkv = torch.randn(6, 3 * 32)
    qkv[2, column] = bad
    pool = page_pool(1, 1, 32, torch.int16, CPU)
    attend(writer, qkv, range(5), pool, spec)
    assert not attend(backend, qkv, range(5, 6), pool, spec).isfinite().all()


@pytest.fixture
def folder(checkpoint):
    return checkpoint("llama", head_dim=32)


def cache_dtypes(model):
    return [block.attn.kv_cache.k.dtype for block in model.blocks]


@pytest.mark.parametrize(("precision", "dtype"), [("bf16-true", torch.int16), ("32-true", torch.float32)])
@pytest.mark.parametrize("quantize", [None, "int8"])
def test_the_plan_counts_the_cache_that_is_allocated(folder, precision, dtype, quantize):
    with LLM(
        folder, devices="cpu", precision=precision, quantize=quantize, max_seq_length=128, max_batch_size=1
    ) as llm:
        assert set(cache_dtypes(llm.model)) == {dtype}
        buffers = [buffer for name, buffer in llm.model.named_buffers() if "kv_cache" in name]
        assert llm.plan.stages[0].cache_bytes == sum(buffer.nbytes for buffer in buffers)


def test_a_reused_prefix_changes_no_bit(folder):
    params = SamplingParams(temperature=0, max_new_tokens=4, ignore_eos=True, logprobs=1)
    with LLM(folder, devices="cpu", precision="bf16-true", max_seq_length=128) as llm:
        (first,) = llm.generate(list(range(70)), params)
        (second,) = llm.start(list(range(70)), params)
        assert second.result().logprobs == first.logprobs
    assert second._request.num_cached_tokens == 2 * PAGE_SIZE


@pytest.mark.parametrize("gradients", [(False, False), (False, True), (True, False), (True, True)])
def test_either_backend_continues_from_the_other(folder, gradients):
    model = tiny.load(folder).bfloat16()
    ids = torch.randint(100, (2, 45))
    with torch.set_grad_enabled(gradients[0]):
        model(ids[:1, :41], torch.arange(41))
    with torch.set_grad_enabled(gradients[1]):  # a second row grows the cache, which copies its pages
        found = model(torch.stack([ids[0, 41:], ids[1, :4]]), torch.stack([torch.arange(41, 45), torch.arange(4)]))
    assert set(cache_dtypes(model)) == {torch.int16}
    assert found.requires_grad == gradients[1]
    with torch.no_grad():
        assert relative_error(found[0], model.float()(ids)[0, 41:]) < FLOAT16_ERROR


@pytest.mark.parametrize("mode", [partial(FlopCounterMode, display=False), partial(torch.autocast, "cpu")])
@torch.no_grad()
def test_a_mode_reads_and_writes_the_cache(folder, mode):
    model = tiny.load(folder).bfloat16()
    ids = torch.randint(100, (1, 40))
    with mode():
        model(ids[:, :35], torch.arange(35))
        found = model(ids[:, 35:], torch.arange(35, 40))
        expected = model(ids)[:, 35:]
    assert relative_error(found.float(), expected.float()) < max(FLOAT16_ERROR, torch.finfo(found.dtype).eps)


@torch.no_grad()
def test_casting_a_block_rebuilds_the_cache(folder):
    model = tiny.load(folder).bfloat16()
    ids = torch.tensor([[1, 2, 3]])
    model(ids, torch.arange(3))
    model.blocks[0].float()
    assert torch.equal(model(ids, torch.arange(3)), model(ids))
    assert cache_dtypes(model)[:2] == [torch.float32, torch.int16]
