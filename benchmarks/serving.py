"""Servers on loopback: their speed beside each other, a soak, and scores through lm-evaluation-harness."""

import asyncio
import json
import random
import socket
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any

import aiohttp
import psutil

from benchmarks import models
from benchmarks.peers import HOME, THREADS, Worker, python_of
from benchmarks.table import Table
from litgen import Tokenizer

_NEW_TOKENS = 64
_SUBJECTS = "bees clocks comets glaciers harbours kites lighthouses maps mills owls pianos rivers salt tea trains wool"
_PROMPTS = [f"The long history of {subject} begins, as every schoolchild knows, with" for subject in _SUBJECTS.split()]


class Server:
    def __init__(self, table: Table, name: str, *command: Any) -> None:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        self.name, self.url = name, f"http://127.0.0.1:{port}"
        with (HOME / "servers.log").open("a") as log:
            command = (*command, "--host=127.0.0.1", f"--port={port}")
            self.process = table.workers.enter_context(subprocess.Popen(command, stdout=log, stderr=log))
        table.workers.callback(self.process.terminate)
        while not asyncio.run(self.get("/v1/models")):
            if self.process.poll() is not None:
                raise SystemExit(f"A server died. See {HOME / 'servers.log'}.")
            time.sleep(0.2)

    async def get(self, path: str) -> str | None:
        with suppress(aiohttp.ClientError):
            async with aiohttp.request("GET", self.url + path, raise_for_status=True) as reply:
                return await reply.text()
        return None

    async def stream(self, session: aiohttp.ClientSession, prompt: str) -> str:
        body = {"model": self.name, "prompt": prompt, "max_tokens": _NEW_TOKENS, "temperature": 0, "stream": True}
        async with session.post(f"{self.url}/v1/completions", json=body, raise_for_status=True) as reply:
            events = [json.loads(line[6:]) async for line in reply.content if line.startswith(b"data: {")]
        return "".join(choice["text"] for event in events for choice in event["choices"])

    async def stream_all(self) -> list[str]:
        async with aiohttp.ClientSession() as session:
            return await asyncio.gather(*(self.stream(session, prompt) for prompt in _PROMPTS))


def _litgen(table: Table, *flags: str) -> Server:
    return Server(table, models.SMALL, sys.executable, "-m", "litgen", "serve", models.SMALL, "--devices=cpu", *flags)


def serving(table: Table) -> None:
    tokenizer, folder = Tokenizer(models.SMALL), str(models.hugging_face("135M"))

    def rate(contender: Server | Worker) -> float:
        if isinstance(contender, Worker):
            prompts = list(map(tokenizer.encode, _PROMPTS))
            return contender.call("sample", prompts=prompts, new_tokens=_NEW_TOKENS, temperature=0)
        time.sleep(0.2)
        start = time.perf_counter()
        texts = asyncio.run(contender.stream_all())
        seconds = time.perf_counter() - start
        return sum(min(len(tokenizer.encode(text)), _NEW_TOKENS) for text in texts) / seconds

    llama_cpp = [python_of("llama_cpp"), "-m", "llama_cpp.server", f"--model={models.gguf('135M')}", "--verbose=false"]
    llama_cpp += [f"--n_threads={THREADS}", "--logits_all=false", "--interrupt_requests=false"]
    transformers = [Path(python_of("transformers_tools")).with_name("transformers"), "serve", folder, "--dtype=float32"]
    batching = ["--continuous-batching", "--cb-block-size=32", "--cb-num-blocks=128", "--cb-max-batch-tokens=256"]
    others = {
        "`LLM.generate`": [table.litgen("135M")],
        "llama-cpp-python's server": [Server(table, "135M", *llama_cpp)],
        "`transformers serve`": [Server(table, folder, *transformers, *batching)],
    }
    ours = _litgen(table, "--no_speculate", "--no_prefix_cache")
    table.compare("135M served, 16 streaming clients", "tokens/s", rate, ours, others)


async def _client(server: Server, draw: random.Random, requests: int, statuses: Counter[int]) -> None:
    async with aiohttp.ClientSession() as session:
        for _ in range(requests):
            fate, prompt = draw.random(), f"{draw.randrange(10**4)}. {draw.choice(_PROMPTS)}"
            body = json.dumps({"prompt": prompt, "max_tokens": 2000 if fate < 0.1 else 8, "stream": fate < 0.6})
            if 0.1 <= fate < 0.2:
                body = draw.choice([body[:-9], body.replace("8,", "-8,"), body.replace("prompt", "prmpt"), "[]"])
            async with session.post(f"{server.url}/v1/completions", data=body) as reply:
                text = await (reply.content.readline() if fate < 0.1 else reply.read())
                statuses[500 if reply.status == 200 and b'{"error"' in text else reply.status] += 1
                if fate < 0.1:
                    reply.close()


def soak(table: Table) -> None:
    """2,048 requests from 64 clients, of which a tenth hang up and a tenth are malformed."""
    server, draw = _litgen(table), random.Random(0)
    statuses: Counter[int] = Counter()

    async def wave() -> int:
        await asyncio.gather(*(_client(server, draw, 8, statuses) for _ in range(64)))
        await asyncio.sleep(1)
        assert "litgen_cache_use_ratio 0.0\n" in (await server.get("/metrics") or ""), "A page has leaked."
        return psutil.Process(server.process.pid).memory_info().rss

    memory = [asyncio.run(wave()) for _ in range(4)]
    assert set(statuses) == {200, 400}, statuses
    table.sizes("135M served, memory after 2,048 requests", "GB", memory[-1], "after 512", memory[0])


def evaluation(table: Table) -> None:
    """A made-up multiple-choice task, scored through the server and by the harness's own transformers back end."""
    draw, server = random.Random(0), _litgen(table)
    questions = []
    for _ in range(50):
        first, second, right = draw.randrange(2, 10), draw.randrange(2, 10), draw.randrange(4)
        choices = [str(first + second + index - right) for index in range(4)]
        questions.append({"question": f"{first} plus {second} is", "choices": choices, "answer": right})

    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "sums.jsonl").write_text("\n".join(map(json.dumps, questions)))
        task = dict(
            task="sums", dataset_path="json", dataset_kwargs={"data_files": {"test": f"{folder}/sums.jsonl"}},
            test_split="test", output_type="multiple_choice", doc_to_text="question", doc_to_choice="choices",
            doc_to_target="answer", metric_list=[{"metric": "acc"}],
        )  # fmt: skip
        Path(folder, "sums.yaml").write_text(json.dumps(task))

        def score(back_end: str, settings: str) -> tuple[float, list[float]]:
            command = [python_of("transformers_tools"), "-m", "lm_eval", "--tasks=sums", f"--include_path={folder}"]
            command += [f"--model={back_end}", f"--model_args={settings}", f"--output_path={folder}/{back_end}"]
            subprocess.run([*command, "--log_samples", "--device=cpu"], check=True, capture_output=True)
            (samples,) = Path(folder, back_end).rglob("samples_*.jsonl")
            rows = list(map(json.loads, samples.read_text().splitlines()))
            scores = [float(answer[0]) for row in rows for answer in row["filtered_resps"]]
            return sum(row["acc"] for row in rows) / len(rows), scores

        ours, our_scores = score("local-completions", f"model={models.SMALL},base_url={server.url}/v1/completions")
        theirs, their_scores = score("hf", f"pretrained={models.SMALL},dtype=float32")
    gap = max(abs(mine - other) for mine, other in zip(our_scores, their_scores, strict=True))
    title = f"135M served, lm-evaluation-harness accuracy (log-likelihoods within {gap:.0e})"
    table.note(title, f"{ours:.2f}", "transformers", f"{theirs:.2f}", ours / theirs)


GROUPS = (serving, soak, evaluation)
