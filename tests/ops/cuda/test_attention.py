"""Each way to attend on CUDA against the reference: our kernels, PyTorch's fused ones, and the batched fallback."""

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from litgen.ops import batched_attention, reference
from litgen.ops.batch import AttentionSpec, build_metadata
from litgen.ops.cuda import launch, library_attention, mixers, paged
from litgen.ops.runs import Run
from tests.support.attention_kernels import paged_attention
from tests.support.gpu_checks import close
from tests.support.paging import DEVICE, assert_nan_is_causal, attention_case, record_launches

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore::RuntimeWarning")
aten = torch.ops.aten
MIXED_STEP = [(70, 1), (40, 35), (30, 3), (0, 50)]


@pytest.fixture(autouse=True)
def launches(monkeypatch):
    monkeypatch.setattr(paged, "_PROGRAMS", 16)
    return record_launches(monkeypatch)


def assert_agrees(case, attention, dtype=torch.float32):
    out, pool = case.run(attention, dtype, DEVICE)
    expected, expected_pool = case.run(reference.attention)
    for found, wanted in zip((out, *pool), (expected, *expected_pool), strict=True):
        close(found, wanted, dtype)


def test_a_decode_step_is_two_kernels(launches):
    case = attention_case(4, 1, 16, 8, [(130, 1), (5, 1)])
    assert_agrees(case, mixers.attention)
    launches.clear()
    case.run(mixers.attention, device=DEVICE)
    assert launches == ["_rotate_and_write", "_attend"]


@pytest.mark.parametrize(("ratio", "window"), [(1, 0), (3, 40), (4, 0), (17, 2)])
def test_drafts_of_any_length_at_any_row(ratio, window):
    case = attention_case(ratio, 1, 16, 4, [(62, 3), (0, 1), (29, 6), (95, 2)], window, sloped=bool(window))
    assert_agrees(case, paged_attention(3))


@pytest.mark.parametrize("attention", [mixers.attention, batched_attention.attention])
def test_padding_inside_and_between_sequences(attention):
    case = attention_case(2, 1, 16, 8, [(0, 5), (0, 3)])
    case.layout.positions[:] = [-1, 0, 1, -1, 2, -1, 0, 1, -1]
    assert_agrees(case, attention)


@pytest.mark.parametrize("attention", [mixers.attention, batched_attention.attention])
@pytest.mark.parametrize(("writer", "num_read"), [((30, 2), 1), ((0, 34), 1), ((30, 2), 33)])
def test_a_sequence_reads_a_page_that_another_fills_in_the_same_step(attention, writer, num_read):
    case = attention_case(2, 1, 16, 8, [writer, (32, num_read)])
    reader_table = case.layout.page_table_offsets[-2]
    case.layout.page_tables[reader_table] = case.layout.page_tables[0]
    assert_agrees(case, attention)

    # The reader's rows come first, so that any order of programs but the right one reads NaN.
    expected, _ = case.run(reference.attention)
    order = np.roll(np.arange(len(case.qkv)), -writer[1])
    layout = case.layout
    case.layout = build_metadata(layout.positions[order], layout.page_table_offsets[order], layout.page_tables)
    case.qkv = case.qkv[order]
    case.angles = case.angles[order]
    close(case.run(attention, device=DEVICE)[0], expected[order], torch.float32)


@pytest.mark.parametrize("attention", [paged_attention(2), batched_attention.attention], ids=["kernel", "batched"])
def test_a_nan_in_a_draft_spoils_no_earlier_token(attention, monkeypatch):
    monkeypatch.setattr(batched_attention, "LONGEST_DECODE", 64)
    assert_nan_is_causal(lambda case: case.run(attention, device=DEVICE)[0])


@pytest.mark.parametrize("window", [0, 20])
def test_a_prompt_leaves_the_decoding_rows_their_splits(window, monkeypatch):
    case = attention_case(4, 1, 16, 8, MIXED_STEP, window)
    grids = []
    run = launch.run
    monkeypatch.setattr(launch, "run", lambda kernel, grid, *rest: grids.append(grid) or run(kernel, grid, *rest))
    assert_agrees(case, mixers.attention, torch.float16)
    assert grids[-2:] == [(2, 1, 4), (7, 1, 1)]  # the draft's three rows are one tile


def _attend_from_bottom_right(q, k, v, scale, num_earlier):
    """Attend on (batch, tokens, heads, head size). A token sees itself and `num_earlier` keys, or all if that is -1."""
    k = k.repeat_interleave(q.shape[2] // k.shape[2], 2)
    v = v.repeat_interleave(q.shape[2] // v.shape[2], 2)
    offset = k.shape[1] - q.shape[1]
    is_seen = torch.ones(q.shape[1], k.shape[1], dtype=torch.bool).tril(offset)
    if num_earlier >= 0:
        is_seen = is_seen.triu(offset - num_earlier)
    scores = torch.einsum("bqhd,bkhd->bhqk", q.float(), k.float()) * scale
    weights = scores.masked_fill(~is_seen, -torch.inf).softmax(-1)
    return torch.einsum("bhqk,bkhd->bqhd", weights, v.float()).to(q.dtype)


class FusedKernelsOnCPU(TorchDispatchMode):
    """Stands in for the two CUDA operators. PyTorch still checks the calls against their signatures."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if DEVICE == "cpu" and op is aten._flash_attention_forward.default:
            q, k, v, *_, is_causal, _ = args
            assert is_causal
            return (_attend_from_bottom_right(q, k, v, kwargs["scale"], kwargs["window_size_left"]), *[q] * 4)
        if DEVICE == "cpu" and op is aten._efficient_attention_forward.default:
            q, k, v, *_, mask_type = args
            assert mask_type == 2
            assert k.shape[2] == q.shape[2]
            out = _attend_from_bottom_right(q, k, v, kwargs["scale"], kwargs.get("window_size", 0) - 1)
            return (out, *[q] * 3, 0, 0)
        return op(*args, **kwargs)


@pytest.fixture
def use_library(monkeypatch):
    def use(kernel):
        monkeypatch.setattr(library_attention, "kernel_for", lambda *_: kernel)

    monkeypatch.setattr(library_attention, "_FEWEST_KEYS", 1)
    with FusedKernelsOnCPU():
        yield use


@pytest.mark.parametrize("window", [0, 7])
@pytest.mark.parametrize("kernel", [library_attention.flash_attention, library_attention.efficient_attention])
def test_prompts_through_the_library_a_few_heads_at_a_time(kernel, window, use_library, monkeypatch):
    if kernel is library_attention.flash_attention and launch.capability(torch.device(DEVICE)) < (8, 0):
        pytest.skip("this card has no FlashAttention")
    calls = []
    use_library(lambda q, k, *rest: calls.append((len(q), k.shape[1])) or kernel(q, k, *rest))
    monkeypatch.setattr(library_attention, "_KEYS_PER_QUERY_HEAD", 14 if window else 25)
    assert_agrees(attention_case(6, 3, 16, 8, MIXED_STEP, window), mixers.attention, torch.float16)
    assert {(35, 2), (35, 1)} < set(calls)
    assert sum(num_heads for num_rows, num_heads in calls if num_rows == 50) == 3


@pytest.mark.parametrize("fault", ["top left", "hides NaN"])
def test_a_library_that_fails_its_check_leaves_prompts_to_our_kernel(fault, use_library, launches):
    def faulty(q, k, v, spec):
        if fault == "top left":
            return library_attention.efficient_attention(q, k[: len(q)], v[: len(q)], spec)
        return library_attention.efficient_attention(q, k, v, spec).nan_to_num()

    use_library(faulty)
    with pytest.warns(UserWarning, match="library attention"):
        assert_agrees(attention_case(2, 1, 16, 8, [(40, 35)]), mixers.attention)
    assert launches[-2:] == ["_rotate_and_write", "_attend"]


def test_the_library_takes_the_costliest_prompts_that_fit_in_working_memory():
    spec = AttentionSpec(num_heads=32, num_kv_heads=8, scale=1.0)
    runs = [Run(0, 100, start, 0) for start in (0, *range(1000, 10_000, 1000), 32_000, 33_000)]
    chosen = library_attention.choose_runs(tuple(runs), spec)
    assert [run.start for run in chosen] == [32_000, *range(9000, 2000, -1000)]
    assert library_attention.choose_runs((runs[0], runs[-1]), spec._replace(window=4096)) == [runs[-1]]


@pytest.mark.parametrize(("window", "sloped"), [(0, False), (0, True), (20, True)])
@pytest.mark.parametrize("keys_per_head", [30, 4096])
def test_the_batched_fallback(window, sloped, keys_per_head, monkeypatch):
    monkeypatch.setattr(batched_attention, "_KEYS_PER_QUERY_HEAD", keys_per_head)
    assert_agrees(attention_case(6, 2, 10, 3, [*MIXED_STEP, (0, 1)], window, sloped), batched_attention.attention)


def test_with_no_compiler_a_step_takes_as_many_operations_for_any_number_of_streams(monkeypatch):
    class Counting(TorchDispatchMode):
        count = 0

        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            self.count += 1
            return op(*args, **(kwargs or {}))

    def no_compiler(*_):
        raise RuntimeError("Failed to find C compiler.")

    monkeypatch.setattr(launch, "run", no_compiler)
    with pytest.warns(UserWarning, match="C compiler"):
        assert_agrees(attention_case(4, 2, 16, 8, [(40, 1)] * 8), mixers.attention)
    counts = []
    for num_streams in (8, 64):
        case = attention_case(4, 2, 16, 8, [(stream, 1) for stream in range(num_streams)])
        with Counting() as counting:
            case.run(mixers.attention, device=DEVICE)
        counts.append(counting.count)
    assert counts[0] == counts[1]
