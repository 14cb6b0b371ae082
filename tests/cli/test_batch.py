import json
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

from litgen import LLM, SamplingParams
from litgen.generate.batch.output import OutputFile

ROWS = [
    {"id": "a", "prompt": "naïve", "temperature": 0},
    {"messages": [{"role": "user", "content": "Hi"}], "num_samples": 2},
    {"prompt": [1, 2, 3], "max_new_tokens": 2.0},
    {"prompt": "last"},
]


def read(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


@pytest.fixture
def job(litgen, checkpoint, tmp_path):
    def run(*flags, text=None, name="in.jsonl", output="out.jsonl", status=0):
        text = "".join(json.dumps(row) + "\n" for row in ROWS) if text is None else text
        (tmp_path / name).write_bytes(text.encode())
        files = ("--input", tmp_path / name, "--output", tmp_path / output)
        printed = litgen("batch", checkpoint(), *files, "--max_new_tokens", 5, *flags, status=status)
        return printed.err if status else read(tmp_path / output)

    return run


def test_rows_come_in_order_with_their_own_options(job, checkpoint):
    lines = job()
    assert [line["id"] for line in lines] == ["a", 2, 2, 3, 4] and len(lines[3]["token_ids"]) == 2
    with LLM(checkpoint()) as llm:
        assert lines[0] == {
            "id": "a",
            **vars(llm.generate("naïve", SamplingParams(temperature=0, max_new_tokens=5))[0]),
        }


def test_bad_rows_do_not_stop_the_job(job, tmp_path):
    bad = ["{", "[1]", '{"prompt": ""}', '{"prompt": "x", "top_p": 7}', '{"promt": "x"}', "[" * 100_000]
    bad += ['{"prompt": "x", "prompt": "y"}', '{"messages": [{"role": "System", "content": "x"}]}']
    assert "8 with errors" in job(text="\n".join([*bad, '{"prompt": "x"}']), status=1)
    assert ["error" in line for line in read(tmp_path / "out.jsonl")] == [True] * 8 + [False]


def test_a_file_as_people_save_it(job):
    saved = job(text="\ufeffone\r\n\r\n  \r\ntwö", name="saved.txt", output="saved.jsonl")
    assert saved == job(text="one\ntwö\n", name="clean.txt") and len(saved) == 2


def test_shards_add_up_to_the_whole(job):
    shards = [job("--shard", f"{index}/2", output=f"{index}.jsonl") for index in (0, 1)]
    whole = job()
    assert shards == [[whole[0], whole[3]], [whole[1], whole[2], whole[4]]]


def test_resuming_from_any_cut_on_other_devices(job, tmp_path):
    job()
    whole = (tmp_path / "out.jsonl").read_bytes()
    ends = [index + 1 for index, byte in enumerate(whole) if byte == 10]
    for cut in (0, 9, *ends, ends[1] + 9, ends[2] - 1):
        (tmp_path / "out.jsonl").write_bytes(whole[:cut])
        job("--devices", "cpu,cpu")
        assert (tmp_path / "out.jsonl").read_bytes() == whole


def test_resuming_after_kill_9(litgen, checkpoint, tmp_path):
    (tmp_path / "in.txt").write_text("".join(f"row {number}\n" for number in range(1500)))
    command = ["batch", checkpoint(), "--input", tmp_path / "in.txt", "--max_new_tokens", "8", "--output"]
    output = tmp_path / "killed.jsonl"
    with subprocess.Popen([sys.executable, "-m", "litgen", *command, output, "--max_batch_size", "1"]) as process:
        while process.poll() is None and not (output.exists() and output.stat().st_size):
            time.sleep(0.01)
        process.kill()
    assert 0 < output.read_bytes().count(b"\n") < 1500
    litgen(*command, output)
    litgen(*command, tmp_path / "whole.jsonl")
    assert output.read_bytes() == (tmp_path / "whole.jsonl").read_bytes()


def test_another_jobs_output_is_left_alone(job, tmp_path):
    before = job()
    assert "different seed" in job("--seed", 1, status=1)
    assert "different input" in job(text='{"prompt": "other"}', status=1)
    with OutputFile(tmp_path / "out.jsonl"):
        assert "Another process" in job(status=1)
    assert "no job is recorded" in job(output="in.jsonl", status=1)
    assert read(tmp_path / "out.jsonl") == before and read(tmp_path / "in.jsonl") == ROWS


def test_a_job_recorded_in_format_1_resumes(litgen, tmp_path):
    fixtures = Path(__file__).parents[1] / "fixtures"
    saved = shutil.copytree(fixtures / "job-format-1", tmp_path / "job")
    files = ("--input", saved / "in.txt", "--output", saved / "out.jsonl")
    printed = litgen("batch", fixtures / "litgpt/pythia", "--tokenizer", saved, *files, "--max_new_tokens", 3, "--json")
    assert json.loads(printed.out).items() >= {"resumed": 1, "rows": 2}.items()


def test_options_that_would_do_nothing_or_the_wrong_thing(job):
    template = ("--chat_template", "{{ messages[0].content }}!")
    assert "no row has messages" in job(*template, text="Hi\n", name="in.txt", status=1)
    assert "real files" in job("--output", "-", status=1)
    assert len(job(*template, "--shard", "0/2")) == 2
