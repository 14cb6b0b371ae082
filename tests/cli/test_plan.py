import json
import re
import shutil
import subprocess
import sys
from unittest.mock import Mock

import pytest

from litgen import LLM, LitgenError
from litgen.model.weights import base_weights
from litgen.ops import bandwidth
from litgen.planner import budgets
from tests.support.tiny import SMALL

LLAMA_70B = dict(
    model_type="llama", hidden_size=8192, intermediate_size=28672, num_hidden_layers=80, num_attention_heads=64,
    num_key_value_heads=8, vocab_size=128256, max_position_embeddings=131072, torch_dtype="bfloat16",
)  # fmt: skip


@pytest.fixture
def plan(litgen, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_70B))

    def run(devices, memory, *flags):
        found = json.loads(litgen("plan", tmp_path, "--devices", devices, "--max_memory", memory, *flags, "--json").out)
        found["split"] = [stage["blocks"] for stage in found["stages"]]
        for stage in found["stages"] if found["fits"] else ():
            assert stage["weight_bytes"] + stage["cache_bytes"] + stage["working_bytes"] <= stage["usable_bytes"]
        return found

    return run


def test_equal_cards_balance_the_head(plan):
    found = plan("0,1,2", "80GiB")
    assert (found["split"], found["max_seq_length"]) == ([26, 27, 27], 131072)
    assert sum(stage["weight_bytes"] for stage in found["stages"]) == 2 * 70_553_706_496
    assert all(stage["usable_bytes"] < 79 << 30 for stage in found["stages"])


def test_the_longest_context_that_fits(plan):
    longest = plan("0,1,2,3", "40GiB")["max_seq_length"]
    assert plan("0,1,2,3", "40GiB", "--max_seq_length", longest)["fits"]
    assert not plan("0,1,2,3", "40GiB", "--max_seq_length", longest + 32)["fits"]


def test_the_cpu_takes_only_what_fits_on_no_gpu(plan):
    assert plan("[cuda:0,cuda:1,cpu]", "[48GiB,24GiB,64GiB]", "--quantize", "int4")["split"][2] == 0
    found = plan("[cuda:0,cuda:1,cpu]", "[48GiB,24GiB,128GiB]")
    assert found["fits"] and found["split"][0] > found["split"][1] > 0 and found["split"][2] > 0
    assert f"{found['split'][2]} of 80 blocks fit on no GPU" in found["advice"] and "--quantize int4" in found["advice"]


@pytest.mark.parametrize(
    ("devices", "memory", "flags", "changed"),
    [
        ("0,1", "48GiB,48GiB", (), ["quantize", "quantize", "devices max_memory"]),
        ("cuda:0", "12GB", (), ["devices max_memory"]),
        (
            "cuda:0",
            "80GiB",
            ("--quantize", "int8", "--max_seq_length", 99999),
            ["max_seq_length", "quantize", "devices"],
        ),
        ("0,1", "80GiB", ("--split", "70,10"), ["split", "quantize", "quantize"]),
        ("0,cpu", "12GiB,12GiB", (), []),
        ("0,1", "24GiB", ("--processes", 2, "--max_seq_length", 131072), ["max_seq_length quantize"]),
    ],
)
def test_every_fix_fits(plan, devices, memory, flags, changed):
    found = plan(devices, memory, *flags)
    assert not found["fits"] and found["shortfall_bytes"] > 0
    assert [" ".join(fix[::2]).replace("--", "") for fix in found["fixes"]] == changed
    for fix in found["fixes"]:
        assert " ".join(fix) in found["advice"]
        fixed = plan(devices, memory, *flags, *fix)
        assert fixed["fits"] and fixed["fixes"] == []


def test_advice_names_only_a_context_that_is_asked_for_or_given(plan):
    found = plan("0,1", "24GiB")
    named = re.findall(r"context of (\d+) tokens", found["advice"])
    assert list(map(int, named)) == [plan("0,1", "24GiB", *fix)["max_seq_length"] for fix in found["fixes"]]
    assert "context of 5000 tokens: it is" in plan("cuda:0", "24GiB", "--max_seq_length", 5000)["advice"]


@pytest.mark.parametrize("size", ["24", "24,12", "24GiB,24564", "1.5"])
def test_a_size_needs_a_unit(litgen, size):
    assert "needs a unit" in litgen("plan", "unread", "--max_memory", size, status=1).err


def test_a_count_with_no_gpu_is_said_to_be_the_cpu(plan, monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    assert re.search("for the CPU.*--devices cuda:0,cuda:1", plan("2", "200GiB,200GiB")["advice"])
    assert plan("cuda:0,cuda:1", "200GiB,200GiB")["advice"] is None


# Llama 70B's weights, in bytes: a block, and the head.
BLOCK = 2 * 855_654_400
HEAD = 2 * 128256 * 8192


def test_the_estimate_adds_the_time_of_each_stage(plan):
    found = plan("0,1,cpu", "80GiB", "--split", "30,40,10", "--bandwidth", "900GB/s,2TB/s,50GB/s")
    seconds = (30 * BLOCK + HEAD) / 900e9 + 40 * BLOCK / 2e12 + 10 * BLOCK / 50e9
    assert found["decode_tokens_per_second"] == pytest.approx(0.8 / seconds)


@pytest.mark.parametrize(("devices", "num_at_once"), [("0,1", 2), ("cpu", 1)])
def test_ranks_read_at_once_unless_they_share_a_device(plan, devices, num_at_once):
    found = plan(devices, "200GiB", "--tensor_parallel", 2, "--bandwidth", "1TB/s")
    assert found["decode_tokens_per_second"] == pytest.approx(0.8e12 / (80 * BLOCK / num_at_once + HEAD), rel=1e-3)


def test_one_bandwidth_is_for_the_cards_and_the_cpu_is_measured(plan):
    card, cpu = plan("cuda:99,cpu", "24GiB,200GiB", "--bandwidth", "936GB/s")["bandwidths"]
    assert (card["bytes_per_second"], card["is_measured"]) == (936e9, False)
    assert cpu["is_measured"] and cpu["bytes_per_second"] > 0


def test_no_estimate_without_a_figure_or_a_fit(plan):
    assert plan("cuda:99", "200GiB")["decode_tokens_per_second"] is None
    assert plan("0,cpu", "12GiB", "--bandwidth", "936GB/s")["decode_tokens_per_second"] is None


@pytest.mark.parametrize(
    ("name", "stand_in"), [("free_memory", lambda _: 1 << 20), ("zeros", Mock(side_effect=OSError))]
)
def test_a_plan_survives_a_device_that_cannot_be_measured(plan, monkeypatch, name, stand_in):
    monkeypatch.setattr(bandwidth, name, stand_in)
    monkeypatch.setattr("litgen.generate.plan_report.measure_bandwidth", bandwidth.measure_bandwidth.__wrapped__)
    found = plan("cpu", "200GiB")
    assert found["fits"] and found["decode_tokens_per_second"] is None


@pytest.mark.parametrize(
    ("given", "message"),
    [("936", "936GB/s"), ("fast", "takes sizes"), ("1TB/s,1TB/s", "2 entries for the devices cpu")],
)
def test_a_bad_bandwidth_is_refused(litgen, checkpoint, given, message):
    assert message in litgen("plan", checkpoint(), "--devices", "cpu", "--bandwidth", given, status=1).err


def test_the_drawing(litgen, checkpoint):
    printed = litgen("plan", checkpoint(), "--devices", "cuda:0,cuda:1", "--max_memory", "20MB").out
    assert re.search(r"cuda:1 +[█▓▒·]{40}  blocks 1-2", printed) and "The cache holds" in printed


@pytest.mark.parametrize("quantize", [None, "int8", "int4"])
def test_the_planned_bytes_are_the_real_ones(checkpoint, simulated, quantize):
    with LLM(checkpoint("llama-tied"), devices="sim:0,sim:1", quantize=quantize, max_seq_length=100) as llm:
        for stage in llm.plan.stages:
            caches = [buffer for name, buffer in llm.model.named_buffers() if "kv_cache" in name]
            for tensors, planned in (
                (base_weights(llm.model).values(), stage.weight_bytes),
                (caches, stage.cache_bytes),
            ):
                assert sum(tensor.nbytes for tensor in tensors if tensor.device == stage.device) == planned


def test_the_predicted_memory_is_within_a_tenth_of_the_peak():
    script = f"""
import psutil, litgen.ops.cpu
from litgen import LLM, SamplingParams
from litgen.planner.memory_estimate import process_bytes
bare = psutil.Process().memory_info().rss
llm = LLM({SMALL!r}, devices="cpu", max_seq_length=1024, max_batch_size=1)
llm.generate([1] * 1000, SamplingParams(ignore_eos=True))
peak = int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) * 1024
print((process_bytes(llm.model.config) + llm.plan.stages[0].total_bytes) / (peak - bare))
"""
    if sys.platform != "linux":
        pytest.skip("reads /proc")
    for _ in range(2):  # the first run may compile kernels
        ratio = float(subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stdout)
    assert 0.9 < ratio < 1.1


@pytest.fixture
def unfetched(tmp_path, monkeypatch):
    """A Hub cache that must stay without weights."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    yield "EleutherAI/pythia-14m"
    assert not list(tmp_path.rglob("*.safetensors"))


def test_too_little_memory_is_refused_before_fetching(unfetched):
    with pytest.raises(LitgenError, match=r"MiB short\. It would fit with --quantize int8"):
        LLM(unfetched, devices="cpu", max_memory="22MiB", max_batch_size=1)


def test_too_little_disk_is_refused_before_fetching(unfetched, monkeypatch):
    usage = shutil.disk_usage(".")._replace(free=10 << 20)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(LitgenError, match=r"does not fit on the disk .* MiB short"):
        LLM(unfetched, devices="cpu")


@pytest.mark.filterwarnings("error")
def test_auto_says_before_fetching_that_blocks_go_to_the_cpu(unfetched, monkeypatch):
    monkeypatch.setattr("litgen.planner.devices.gpu_count", lambda: 1)
    monkeypatch.setattr("litgen.planner.devices.resolve_device", lambda *_, **__: budgets.torch.device("mps"))
    monkeypatch.setattr(budgets, "free_memory", lambda device: (1 << 34) if device.type == "cpu" else 500_000_000)
    with pytest.raises(UserWarning, match=r"fit on no GPU.*download is \d+\.\d MiB.*--quantize int8"):
        LLM(SMALL, max_batch_size=1)


def test_stages_on_one_device_share_its_shortfall(plan):
    found = plan("cpu,cpu", "100GiB")
    used = sum(stage[f"{part}_bytes"] for stage in found["stages"] for part in ("weight", "cache", "working"))
    assert used - sum(stage["usable_bytes"] for stage in found["stages"]) == pytest.approx(
        found["shortfall_bytes"], abs=2
    )
