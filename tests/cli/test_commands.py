import io
import json
import subprocess
import sys

from litgen import LLM, SamplingParams

DEFAULTS = SamplingParams(max_new_tokens=50, top_k=50, top_p=1.0, temperature=0.8, seed=1234)


def test_generate_prints_the_prompt_and_the_answer(litgen, checkpoint):
    with LLM(checkpoint()) as llm:
        raw, (chat,) = llm.generate("Hi", DEFAULTS)[0], llm.chat([{"role": "user", "content": "Hi"}], DEFAULTS)
    printed = litgen(
        "generate_sequentially", checkpoint(), "--prompt", "Hi", "--prompt_style", "raw", "--devices", "cpu,cpu"
    )
    assert printed.out == f"Hi{raw.text}\n"
    assert all(fact in printed.err for fact in ("on cpu", "Loaded in", "tokens/s", "Peak memory"))
    lines = litgen("generate_sequentially", checkpoint(), "--prompt", "Hi", "--json", "--num_samples", 2).out.split(
        "\n"
    )
    assert len(lines) == 3 and json.loads(lines[0]) == vars(chat)


def test_generate_with_no_environment_from_stdin_into_head(checkpoint):
    command = f"env -i {sys.executable} -m litgen generate_sequentially {checkpoint()} --prompt - --ignore_eos"
    pipeline = f"set -o pipefail; {command} --max_new_tokens 400 | head -c 6"
    result = subprocess.run(["bash", "-c", pipeline], input="\ufeffnaïve\r\n".encode(), capture_output=True, check=True)
    assert result.stdout.decode() == "naïve" and b"Error" not in result.stderr


def test_chat_keeps_and_clears_its_history(litgen, checkpoint, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO("Hi\nMore\n/clear\nHi\n/exit\nUnread\n"))
    printed = litgen("chat", checkpoint(), "--json", "--temperature", 0, "--max_new_tokens", 4).out
    first, second, third = map(json.loads, printed.split("\n")[:-1])
    assert first == third
    assert second["prompt_token_ids"][: len(first["prompt_token_ids"])] == first["prompt_token_ids"]


def test_bench_needs_only_a_config(litgen, folder):
    for path in folder.iterdir():
        if path.name != "config.json":
            path.unlink()
    flags = ("--random_weights", "--devices", "cpu,cpu", "--new_tokens", 4, "--repeats", 1, "--json")
    figures = json.loads(litgen("bench", folder, *flags).out)
    assert len(figures.pop("stages")) == 3 and len(figures) == 4 and min(figures.values()) > 0
