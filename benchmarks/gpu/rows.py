"""The rows of the report, most important first. To add one, add an entry to `make_rows`."""

import traceback
from dataclasses import replace
from functools import partial

import torch

from benchmarks.gpu import speed
from benchmarks.gpu.compare import DEFAULT_SAMPLING, SAMPLED, compare
from benchmarks.gpu.models import LLAMA_1B, LLAMA_8B, QWEN3_30B
from benchmarks.gpu.runner import Row
from litgen.options import PRECISIONS
from tests.support import gpu_checks

CARD = "cuda:0"


def _check_kernels(dtype: torch.dtype) -> str:
    checks = [check for name, check in vars(gpu_checks).items() if name.startswith("check_")]
    failures = []
    for check in checks:
        try:
            with torch.no_grad():
                check(CARD, dtype)
        except Exception:  # the other kernels still tell something
            traceback.print_exc()
            failures.append(check.__name__)
    assert not failures, ", ".join(failures)
    return f"{len(checks)} checks"


def _check_mixed_blocks() -> str:
    for options in gpu_checks.BLOCK_OPTIONS.values():
        found = gpu_checks.generate([CARD] * 3, 60, options)
        gpu_checks.same_answers(found, gpu_checks.generate(["cpu"], 60, options))
    return "the CPU's tokens"


def make_rows() -> list[Row]:
    """List the rows for this machine's cards."""
    card = torch.cuda.get_device_properties(0)
    is_large = card.total_memory >= 20 << 30
    precision = "bf16-true" if card.major >= 8 else "16-true"
    half = PRECISIONS[precision]
    check = partial(compare, precision=precision)
    small = LLAMA_1B.with_layers(2)
    wide = LLAMA_8B.with_layers(2)
    experts = QWEN3_30B.with_layers(2)
    context = 16000
    if not is_large:  # the float32 reference has to fit
        wide = replace(wide, vocab_size=32000)
        experts = replace(experts, vocab_size=32000, num_experts=32)
        context = 4000
    two_cards = [CARD, f"cuda:{min(1, torch.cuda.device_count() - 1)}"]
    pair = ",".join(two_cards)

    rows = [
        Row(f"8B's width, {half}", partial(check, wide, [CARD])),
        Row("8B's width, int4", partial(check, wide, [CARD], quantize="int4")),
        Row("Default sampling", partial(check, small, [CARD], params=SAMPLED)),
        Row(f"{experts.num_experts} experts", partial(check, experts, [CARD])),
        Row("Split over cuda:0,cpu", partial(check, small, [CARD, "cpu"], split=[1, 1])),
        Row(f"Two processes on {pair}", partial(check, small, two_cards, split=[1, 1], processes=2)),
        Row("LoRA", partial(check, small, [CARD], lora=True)),
        Row(f"A context of {context:,}", partial(check, small, [CARD], prompt_lengths=(context, 37))),
    ]
    if torch.cuda.device_count() > 1:
        rows.append(Row(f"Split over {pair}", partial(check, small, two_cards, split=[1, 1])))
        rows.append(Row(f"Tensor parallel on {pair}", partial(check, small, two_cards, tensor_parallel=2)))
    sampled_decode = partial(speed.decode, **DEFAULT_SAMPLING)
    batched_decode = partial(speed.decode, streams=64)
    return [
        *rows,
        Row(f"Speed: 8B, {half}", partial(speed.measure, LLAMA_8B, speed.decode, target=165)),
        Row("Speed: 1B, default sampling", partial(speed.measure, LLAMA_1B, sampled_decode, target=750)),
        Row("Speed: 8B, int4", partial(speed.measure, LLAMA_8B, speed.decode, target=300, quantize="int4")),
        Row("Speed: Qwen3-30B-A3B", partial(speed.measure, QWEN3_30B, speed.decode, target=270)),
        Row("Speed: 8B, 64 streams", partial(speed.measure, LLAMA_8B, batched_decode, target=8000)),
        Row("Speed: 8B, a prompt of 4,096", partial(speed.measure, LLAMA_8B, speed.prefill, target=36000)),
        Row("Every kind of block, three stages, float32", _check_mixed_blocks),
        Row(f"Kernels at odd shapes, {half}", partial(_check_kernels, getattr(torch, half)), needs_graphs=False),
    ]
