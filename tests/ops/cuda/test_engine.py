"""The whole GPU path, with its streams, events, graphs and kernels, on the adversarial double."""

from dataclasses import replace

import pytest
import torch

from litgen import LLM, LitgenError, SamplingParams
from litgen.executor.pipeline import Pipeline
from litgen.ops import cuda
from litgen.ops.cuda import paged, rowwise, self_check
from tests.support import queued
from tests.support.adapters import assert_follows, write_adapter
from tests.support.gpu_checks import BLOCK_OPTIONS, generate, same_answers, write_model
from tests.support.tiny import assert_close, load, random_ids, theirs

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore::RuntimeWarning")
THREE = ["sim:0", "sim:1", "sim:2"]


@pytest.fixture(scope="module")
def expected():
    return generate(["cpu"])


@pytest.mark.parametrize(
    ("seed", "devices", "speculate"),
    [
        (0, ["sim:0"], True),
        (1, ["sim:0", "sim:0"], False),
        (2, THREE, False),
        (3, ["sim:0", "sim:1", "sim:0"], True),
        (4, ["sim:0", "cpu", "sim:1"], True),
    ],
)
def test_the_right_tokens_in_any_order_of_work(fake_cuda, expected, seed, devices, speculate):
    with fake_cuda(seed) as mode:
        same_answers(generate(devices, speculate=speculate), expected)
    assert mode.runtime.replays


@pytest.mark.parametrize("options", BLOCK_OPTIONS)
def test_every_kind_of_block_is_captured_with_no_wait_for_the_device(fake_cuda, options):
    """The double refuses to synchronise during a capture, which would end in a warning."""
    with fake_cuda() as mode:
        found = generate(["sim:0", "sim:1"], changes=BLOCK_OPTIONS[options])
    assert mode.runtime.replays
    same_answers(found, generate(["cpu"], changes=BLOCK_OPTIONS[options]))


def test_a_sigmoid_router_has_float32_logits_in_a_16_bit_model(fake_cuda, monkeypatch):
    dtypes = set()

    def spy(x, logits, *others, run=cuda.fused_moe):
        dtypes.add((x.dtype, logits.dtype))
        return run(x, logits, *others)

    monkeypatch.setattr(cuda, "fused_moe", spy)
    with fake_cuda() as mode:
        generate(["sim:0"], new_tokens=3, changes=BLOCK_OPTIONS["latent"], precision="16-true")
    assert mode.runtime.replays
    assert dtypes == {(torch.float16, torch.float32)}


def test_adapters_in_captured_steps(fake_cuda, checkpoint, tmp_path):
    base = checkpoint(num_hidden_layers=2, num_attention_heads=2)
    expected = write_adapter(tmp_path, base, target_modules=["v_proj", "embed_tokens"], modules_to_save=["lm_head"])
    params = SamplingParams(temperature=0, max_new_tokens=4, logprobs=5, ignore_eos=True)
    with fake_cuda() as mode, LLM(base, devices="sim:0,sim:1", split=[1, 1], max_batch_size=2) as llm:
        (plain,) = llm.start([1, 2], params)
        plain.wait_for_tokens(1)
        llm.add_adapter("a", tmp_path)
        results = [*llm.generate([1, 2], replace(params, adapter="a")), plain.result()]
    assert mode.runtime.replays
    for result, model in zip(results, (expected, theirs(str(base))), strict=True):
        assert_follows(result, model)


def test_quantised_weights_in_captured_steps(fake_cuda):
    with fake_cuda() as mode:
        found = generate(["sim:0", "sim:1"], quantize="int4")
    assert mode.runtime.replays
    assert [result.token_ids for result in found] == [r.token_ids for r in generate(["cpu"], quantize="int4")]


def test_the_double_catches_a_missing_event(fake_cuda, expected, monkeypatch):
    monkeypatch.setattr(queued.Stream, "wait_event", lambda *_: None)
    monkeypatch.setattr(self_check, "passes", lambda *_: True)
    with fake_cuda(), pytest.raises((AssertionError, LitgenError)):
        same_answers(generate(["sim:0", "sim:1"]), expected)


def test_a_step_is_launched_before_the_last_token_is_read_and_capture_is_lazy(fake_cuda, monkeypatch, tmp_path):
    write_model(tmp_path)
    depths, collect = [], Pipeline.collect
    monkeypatch.setattr(Pipeline, "collect", lambda self: depths.append(len(self._in_flight)) or collect(self))
    with fake_cuda() as mode, LLM(tmp_path, devices="sim:0") as llm:
        llm.generate([1, 2, 3], SamplingParams(temperature=0, max_new_tokens=4))
        assert depths == [2, 2, 2, 1] and mode.runtime.replays == 2 + 3  # of the blocks, and of the head


def test_copies_that_deliver_zeros_go_through_the_host(fake_cuda, expected, tmp_path):
    write_model(tmp_path)
    ids = random_ids(1, 3) % 32
    with fake_cuda(broken=[("sim:0", "sim:1")]):
        with pytest.warns(UserWarning, match="from sim:0 to sim:1 arrive wrong") as said:
            model = load(tmp_path, THREE, "sim:0")
        logits = model(ids).cpu()
        same_answers(generate(THREE), expected)
    assert len(said) == 1
    assert_close(logits, load(tmp_path)(ids))


def _fails(*_, **__):
    raise RuntimeError("ptxas fatal")


@pytest.mark.parametrize(
    ("module", "name", "replacement", "message"),
    [
        (rowwise, "_add_and_norm", None, "add_and_norm kernel does not build"),
        (paged, "_LOG2_E", paged.tl.constexpr(1.0), "attention kernel does not agree"),
        (queued.Graph, "capture_begin", _fails, "without CUDA graphs"),
    ],
)
def test_a_failure_is_said_once_and_costs_only_speed(
    fake_cuda, expected, monkeypatch, module, name, replacement, message
):
    monkeypatch.setattr(self_check, "_passed", set())
    monkeypatch.setattr(module, name, replacement)
    with fake_cuda(), pytest.warns(UserWarning, match=message) as said:
        same_answers(generate(["sim:0"]), expected)
    assert len([warning for warning in said if warning.category is UserWarning]) == 1


@pytest.mark.parametrize(
    "error", [torch.OutOfMemoryError("CUDA out of memory."), RuntimeError("CUDA error: out of memory")]
)
def test_running_out_of_memory_says_what_to_lower(fake_cuda, monkeypatch, error):
    def exhausted(*_):
        raise error

    monkeypatch.setattr(cuda, "activate", exhausted)
    with fake_cuda(), pytest.raises(LitgenError, match=r"out of memory\. Lower max_batch_size"):
        generate(["sim:0"])


def test_a_decode_step_samples_inside_its_graphs(fake_cuda, tmp_path):
    write_model(tmp_path)
    params = SamplingParams(temperature=0.9, top_p=0.8, seed=1, max_new_tokens=8)
    with LLM(tmp_path, devices="cpu") as llm:
        expected = llm.generate([1, 2, 3], params)
    with fake_cuda() as mode, LLM(tmp_path, devices="sim:0", speculate=False) as llm:
        (generation,) = llm.start([1, 2, 3], params)
        generation.wait_for_tokens(3)
        before = mode.runtime.launches
        generation.wait_for_tokens(5)
        assert 0 < mode.runtime.launches - before <= 2 * 6
        assert [generation.result()] == expected


def test_reopening_takes_no_new_streams(fake_cuda, tmp_path):
    write_model(tmp_path)
    num_streams = []
    with fake_cuda() as mode:
        for _ in range(2):
            with LLM(tmp_path, devices="sim:0,sim:1", split=[1, 2]) as llm:
                llm.generate([1], SamplingParams(temperature=0, max_new_tokens=1))
            num_streams.append(len(mode.runtime.streams))
    assert num_streams[0] == num_streams[1]
