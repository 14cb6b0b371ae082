"""Decode and prefill, with each of the engine's features."""

import random
import statistics
from contextlib import ExitStack
from itertools import product

from benchmarks import models, shapes
from benchmarks.peers import Worker
from benchmarks.simulation import least_busy_share
from benchmarks.table import PREFILL_DTYPES, Table
from litgen.generate.bench import DECODE_PROMPT_TOKENS, random_prompts

VOCABULARY = 49152
PASSAGE = (
    "The harbour town woke late on the day of the fair. Fishing boats that had come in before dawn lay quiet along the "
    "quay, and gulls fought over what the crews had left behind. By nine o'clock the first carts were rolling down "
    "from the hill farms with cheese, wool and early apples, and the innkeeper had carried his benches into the "
    "square. Nobody noticed the stranger who stepped off the ferry with a wooden case under one arm, asked the way "
    "to the lighthouse, and set off along the cliff path without waiting for the answer."
)
QUOTING = f"Repeat the following text exactly, changing only 'apples' to 'pears'.\n\n{PASSAGE}"
FREE_FORM = "Explain how a sailing boat can travel against the wind."


def prefill(worker: Worker) -> float:
    return 256 / worker.call("complete", prompts=random_prompts(1, 256, VOCABULARY), new_tokens=1)


def memory(table: Table) -> None:
    for size, quantize in product(("135M", "1B"), (None, "int8", "int4")):
        title = f"{size} {quantize or '16-bit'}"
        with Worker("litgen", models.hugging_face(size), quantize=quantize, max_batch_size=1) as ours:
            prefill(ours)
            used = ours.call("memory", tokens=256)
        table.sizes(f"{title} peak memory", "GB", used["peak"], "weights and cache", used["weights"] + used["cache"])
        table.sizes(f"{title} peak memory", "GB", used["peak"], "planned", used["planned"] + used["cache"])
        if quantize:
            theirs = models.gguf(size, models.GGUF_KINDS[quantize]).stat().st_size
            table.sizes(f"{title} weights", "GB", used["weights"], "llama.cpp", theirs)


def families(table: Table) -> None:
    prompts = random_prompts(1, DECODE_PROMPT_TOKENS, VOCABULARY)
    for kind in shapes.NATIVE | shapes.GENERAL:
        folder, is_native = shapes.config_folder(kind), kind in shapes.NATIVE
        with ExitStack() as stack:
            ours = stack.enter_context(Worker("litgen", folder, random=True))
            peers = [
                Worker("transformers", folder, dtype=dtype, random=True)
                for dtype in (PREFILL_DTYPES if is_native else ["bfloat16"])
            ]
            theirs = {"transformers": list(map(stack.enter_context, peers))}
            if not is_native:
                table.decode(f"{kind} decode, general path", prompts, 24, ours, theirs)
                continue
            table.compare(f"{kind} prefill of 256", "tokens/s", prefill, ours, theirs)
            rate = statistics.median(ours.call("decode", prompts=prompts, new_tokens=24) for _ in range(table.rounds))
            table.weights_read(kind, rate, ours)


def overheads(table: Table) -> None:
    prompts, plain = random_prompts(1, DECODE_PROMPT_TOKENS, VOCABULARY), table.litgen("135M")
    table.decode("135M decode, 4 stages", prompts, 128, table.litgen("135M", devices=4), {"1 stage": [plain]})
    sampled = table.litgen("135M", sampling={"temperature": 0.8, "top_k": 50, "seed": 1234})
    table.decode("135M decode, default sampling", prompts, 128, sampled, {"greedy": [plain]})


def adapters(table: Table) -> None:
    folders = {str(seed): str(models.adapter(seed)) for seed in range(4)}
    base, prompts = {"the base model": [table.litgen("135M")]}, random_prompts(16, DECODE_PROMPT_TOKENS, VOCABULARY)
    peft = [
        Worker("transformers", models.hugging_face("135M"), dtype=d, adapter=folders["0"])
        for d in ("float32", "bfloat16")
    ]
    for title, streams, used, others in (
        ("one stream", 1, ["0"], {"PEFT": list(map(table.workers.enter_context, peft))}),
        ("16 streams over 4", 16, list(folders), {}),
        ("loaded and unused", 1, [None], {}),
    ):
        ours = table.litgen("135M", adapters=folders, sampling={"adapters": used})
        table.decode(f"135M adapters, {title}", prompts[:streams], 64, ours, base | others)


def processes(table: Table) -> None:
    alone = dict(threads=1, pinned=True, max_seq_length=4096, max_batch_size=16)
    one, two = {"1 process": [table.litgen("1B", **alone)]}, table.litgen("1B", processes=2, **alone)
    prompts = random_prompts(16, 4, VOCABULARY)
    table.decode("1B, 2 processes, one stream", prompts[:1], 12, two, one)
    table.decode("1B, 2 processes, 16 streams", prompts, 12, two, one)
    even, long = table.litgen("1B", processes=2, split=[8, 8], **alone), random_prompts(1, 2048, VOCABULARY)
    table.compare(
        "1B, 2 processes, a prompt of 2,048",
        "tokens/s",
        lambda worker: 2048 / worker.call("complete", prompts=long, new_tokens=1),
        even,
        one,
        warm_up=lambda worker: worker.call("complete", prompts=prompts[:1], new_tokens=1),
    )
    peak, share = even.call("second_rank_memory", tokens=2048)
    table.sizes("1B, the second process's peak memory", "GB", peak, "its share", share)


def many_prompts(table: Table) -> None:
    draw = random.Random(0)
    prompts = [[draw.randrange(VOCABULARY) for _ in range(draw.randint(8, 96))] for _ in range(200)]
    folder = models.hugging_face("135M")
    sizes = [
        table.workers.enter_context(Worker("transformers", folder, dtype="float32", batch_size=n)) for n in (32, 67)
    ]
    table.compare(
        "135M, 200 prompts, 32 new each",
        "tokens/s",
        lambda worker: 6400 / worker.call("complete", prompts=prompts, new_tokens=32),
        table.litgen("135M", speculate=True, prefix_cache=True),
        {"transformers": sizes},
    )


def speculation(table: Table) -> None:
    on, off = table.litgen("135M", speculate=True), table.litgen("135M")
    peers = table.peers("135M", "llama.cpp") | {
        "llama.cpp with lookup": table.peers("135M", "llama.cpp", lookup=7)["llama.cpp"]
    }
    for title, text, others in (("quoting its prompt", QUOTING, peers), ("free-form", FREE_FORM, {})):
        prompt, answer = off.call("answer", text=text, most=128)
        assert on.call("answer", text=text, most=128)[1] == answer
        table.decode(f"135M decode, {title}", [prompt], len(answer) - 1, on, others | {"no speculation": [off]})


def long_context(table: Table) -> None:
    shared, draw = random_prompts(1, 2000, VOCABULARY)[0], random.Random(0)

    def first_token(worker: Worker) -> float:
        return 1 / worker.call("complete", prompts=[shared + draw.sample(range(VOCABULARY), 16)], new_tokens=1)

    warm, cold = table.litgen("135M", prefix_cache=True), table.litgen("135M")
    table.compare("135M first token, 2,000 shared", "per s", first_token, warm, {"cold": [cold]})


def simulation(table: Table) -> None:
    for stages in (4, 8):
        busy = statistics.median(least_busy_share(stages) for _ in range(table.rounds))
        table.note(f"Simulation: {stages} stages, 32 streams", f"{busy:.0%} busy", "always busy", "100%", busy)


GROUPS = (
    memory,
    families,
    adapters,
    processes,
    overheads,
    many_prompts,
    speculation,
    long_context,
    simulation,
)
