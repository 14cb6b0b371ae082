"""A resumed job is the same job, and a job notices its files changing."""

import json
import os
import resource
import shutil
import subprocess
import sys
import warnings
from pathlib import Path

import pytest

from litgen.cli import batch
from litgen.generate.batch.output import OutputFile
from tests.support.adapters import write_adapter

FIXTURES = Path(__file__).parents[1] / "fixtures"


def read(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def keep_lines(path, count):
    path.write_bytes(b"".join(path.read_bytes().splitlines(keepends=True)[:count]))


class Job:
    def __init__(self, litgen, model, folder):
        self._litgen = litgen
        self.model = model
        self.input = folder / "in.txt"
        self.output = folder / "out.jsonl"
        self.record = folder / "out.jsonl.job.json"
        self.input.write_text("one\ntwo\nthree\n")

    @property
    def command(self):
        return ["batch", self.model, "--input", self.input, "--output", self.output, "--max_new_tokens", "4"]

    def run(self, *flags, status=0):
        return self._litgen(*self.command, "--ignore_eos", *flags, status=status).err

    def less_memory(self):
        """Flags that leave room for only a part of the model's context of 512 tokens."""
        (stage,) = json.loads(self._litgen("plan", self.model, "--json").out)["stages"]
        return ["--max_memory", stage["weight_bytes"] + stage["working_bytes"] + stage["cache_bytes"] // 2]

    def forget_context(self):
        self.record.write_text(json.dumps(json.loads(self.record.read_text()) | {"format": 1, "max_seq_length": None}))


@pytest.fixture
def job(litgen, folder, tmp_path):
    return Job(litgen, folder, tmp_path)


@pytest.fixture
def after_first_row(monkeypatch):
    def install(action):
        write = OutputFile.write

        def write_then_act(self, lines):
            write(self, lines)
            monkeypatch.setattr(OutputFile, "write", write)
            action()

        monkeypatch.setattr(OutputFile, "write", write_then_act)

    return install


@pytest.mark.parametrize("long_row", ["x" * 400, "x" * 62])
def test_less_memory_gives_the_same_answers_or_stops(job, long_row):
    job.input.write_text(f"one\ntwo\n{long_row}\n")
    job.run()
    whole = read(job.output)
    keep_lines(job.output, 1)
    refusal = job.run(*job.less_memory(), status=1)
    assert "does not fit" in refusal and "would fit" not in refusal  # neither rounding nor a shorter context is allowed
    assert "began with 512" in job.run("--max_seq_length", 64, status=1)
    assert read(job.output) == whole[:2]
    job.run()
    assert read(job.output) == whole


@pytest.mark.parametrize("is_format_1", [False, True])
def test_more_memory_gives_the_same_answers(job, is_format_1):
    job.input.write_text(("x" * 500 + "\n") * 2)
    assert "2 with errors" in job.run(*job.less_memory(), status=1)
    whole = read(job.output)
    keep_lines(job.output, 1)
    if is_format_1:
        job.forget_context()
    assert "different max_seq_length" in job.run("--max_seq_length", 512, status=1)
    job.run(status=1)
    assert read(job.output) == whole


def test_an_unrecorded_context_is_not_taken_from_less_memory(job):
    job.input.write_text("one\ntwo\n" + "x" * 500)
    job.run()
    whole = read(job.output)
    keep_lines(job.output, 1)
    job.forget_context()
    assert "may have begun with more" in job.run(*job.less_memory(), status=1)
    assert read(job.output) == whole[:2]
    job.run()
    assert read(job.output) == whole


@pytest.mark.parametrize(
    "change", [lambda text: text.replace("old", "new"), lambda text: text[: len(text) // 2], lambda text: text + "more"]
)
def test_a_changed_input_stops_the_job_before_a_wrong_row(job, after_first_row, change):
    text = ("old" + "\n" * 4000) * 30  # longer than a read buffer
    job.input.write_text(text)
    after_first_row(lambda: job.input.write_text(change(text)))
    assert "changed while" in job.run("--max_batch_size", 1, status=1)
    job.input.write_text(text)
    job.run()
    prompts = [row["prompt_token_ids"] for row in read(job.output)]
    assert prompts == [prompts[0]] * 30


def replace_with_copy(path):
    Path(shutil.copy(path, f"{path}.new")).replace(path)


def edit_in_place(path):
    path.write_bytes(path.read_bytes().replace(b"length", b"LENGTH"))


@pytest.mark.parametrize("change", [Path.unlink, replace_with_copy, edit_in_place, lambda path: os.truncate(path, 0)])
def test_a_changed_output_is_noticed(job, after_first_row, change):
    after_first_row(lambda: change(job.output))
    assert "while the job was running" in job.run(status=1)


@pytest.mark.parametrize("change", [Path.unlink, lambda path: path.write_text("{}")])
def test_a_changed_record_is_noticed_and_restored(job, after_first_row, change):
    after_first_row(lambda: change(job.record))
    assert "restored" in job.run(status=1)
    assert "3 rows" in job.run()


def change_last_weight(path):
    with path.open("r+b") as file:
        file.seek(-4, os.SEEK_END)
        file.write(bytes(4))


def test_weights_that_change_between_digest_and_load(job, monkeypatch):
    open_llm = batch.open_llm

    def change_then_open(*arguments):
        change_last_weight(job.model / "model.safetensors")
        return open_llm(*arguments)

    monkeypatch.setattr(batch, "open_llm", change_then_open)
    assert "changed while the model was loading" in job.run(status=1)
    assert read(job.output) == []


def test_weights_that_change_after_loading(job, after_first_row):
    weights = job.model / "model.safetensors"
    after_first_row(weights.touch)
    job.run()
    job.output.unlink()
    after_first_row(lambda: change_last_weight(weights))
    assert "model.safetensors changed" in job.run(status=1)
    assert len(read(job.output)) == 1
    job.output.unlink()
    after_first_row(weights.unlink)
    with pytest.warns(UserWarning, match="removed or replaced"):
        assert "3 rows" in job.run()


def test_an_adapter_given_as_the_checkpoint_is_recorded(job, tmp_path):
    write_adapter(tmp_path / "adapter", job.model)
    job.model = tmp_path / "adapter"
    job.run()
    change_last_weight(job.model / "adapter_model.safetensors")
    assert "different merge_adapter" in job.run(status=1)


def test_a_full_disk_stops_the_job_and_loses_nothing(job):
    job.run()
    whole = job.output.read_bytes()
    job.output.unlink()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    write = OutputFile.write

    def write_with_little_room(self, lines):
        resource.setrlimit(resource.RLIMIT_FSIZE, (len(whole) // 2, limits[1]))
        try:
            write(self, lines)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(OutputFile, "write", write_with_little_room)
        assert "Cannot write" in job.run(status=1)
    job.run()
    assert job.output.read_bytes() == whole


@pytest.mark.parametrize("redirection", ["", ">&- 2>&-"])
def test_closed_streams_change_neither_the_rows_nor_the_status(job, redirection):
    job.input.write_bytes(b"one\n\xff\nthree\n")
    reader, writer = os.pipe()
    os.close(reader)
    command = ["sh", "-c", f'exec "$@" {redirection}', "sh", sys.executable, "-m", "litgen", *job.command, "--json"]
    status = subprocess.run(command, stdout=writer, stderr=writer).returncode
    os.close(writer)
    assert status == 1
    assert ["error" in row for row in read(job.output)] == [False, True, False]


def test_a_bom_from_joining_two_files_changes_nothing(job):
    job.input.write_text("\ufeffhello\r\n\ufeff\r\n\ufeffhello\r\n")
    job.run()
    first, second = read(job.output)
    assert second["id"] == 2
    assert first["prompt_token_ids"] == second["prompt_token_ids"]


def test_deeply_nested_rows_are_bad_rows(job):
    job.input = job.input.with_suffix(".jsonl")
    shapes = ['{"messages": [{"role": "user", "content": "a", "x": %s}]}', '{"prompt": "a", "stop": %s}']
    rows = [shape % ("[" * depth + "]" * depth) for shape in shapes for depth in (600, 950, 1400, 9000)]
    job.input.write_text("\n".join([*rows, '{"prompt": "a"}']))
    assert "9 rows" in job.run(status=1)
    assert ["error" in row for row in read(job.output)] == [True] * 8 + [False]


def test_a_released_job_with_joined_input_and_an_unrecorded_file_resumes_with_one_notice(litgen, tmp_path):
    saved = shutil.copytree(FIXTURES / "job-format-1-joined", tmp_path / "job")  # as litgen 0.1.0 wrote it
    output = saved / "out.jsonl"
    whole = read(output)
    files = ("--tokenizer", saved, "--input", saved / "in.txt", "--output", output)
    command = ("batch", FIXTURES / "litgpt/pythia", *files, "--max_new_tokens", 3)
    assert "different seed" in litgen(*command, "--seed", 1, status=1).err
    with warnings.catch_warnings(record=True, action="always") as notices:
        for _ in range(2):
            keep_lines(output, 1)
            litgen(*command)
            assert read(output) == whole
    (notice,) = [str(notice.message) for notice in notices if "earlier litgen" in str(notice.message)]
    assert "added_tokens.json" in notice
    (saved / "added_tokens.json").write_text("{ }")
    assert "different tokenizer" in litgen(*command, status=1).err


def test_a_format_1_job_resumes_though_its_adapter_has_a_template_of_its_own(job, tmp_path):
    adapter = tmp_path / "adapter"
    write_adapter(adapter, job.model)
    job.run("--merge_adapter", adapter)
    whole = read(job.output)
    keep_lines(job.output, 1)
    job.forget_context()
    (adapter / "chat_template.jinja").write_text("{{ messages[0].content }}")  # which format 1 did not record
    with pytest.warns(UserWarning, match="earlier litgen.*chat_template.jinja"):
        job.run("--merge_adapter", adapter)
    assert read(job.output) == whole


@pytest.mark.parametrize(
    ("quantize", "is_saved", "has_notice"), [("int4", False, True), ("int4", True, False), ("int8", False, False)]
)
def test_a_format_1_job_is_told_if_its_weights_round_differently(job, litgen, tmp_path, quantize, is_saved, has_notice):
    if is_saved:
        litgen("save", job.model, "--output", tmp_path / "saved", "--quantize", quantize)
        job.model = tmp_path / "saved"
    job.run("--quantize", quantize)
    keep_lines(job.output, 1)
    record = json.loads(job.record.read_text())
    record.pop("saved_config", None)
    job.record.write_text(json.dumps(record | {"format": 1}))
    with warnings.catch_warnings(record=True, action="always") as notices:
        job.run("--quantize", quantize)
    assert any("rounding to int4" in str(notice.message) for notice in notices) == has_notice
