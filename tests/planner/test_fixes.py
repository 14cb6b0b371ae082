"""Every fix that a refusal offers is taken by what refused, and the model then runs."""

import re

import pytest
import torch

from litgen import GPT, LLM, Config, LitgenError, sequential
from litgen.cli.main import main
from litgen.planner import budgets


def fixes_in(refusal):
    offered = re.search(r"would fit with (.*)\.$", str(refusal))[1].split(", or with ")
    return [re.sub(r" \(.*\)", "", fix).split() for fix in offered]


def as_keywords(fix):
    keywords = {flag.removeprefix("--"): value for flag, value in zip(fix[::2], fix[1::2], strict=True)}
    if "split" in keywords:
        keywords["split"] = [int(size) for size in keywords["split"].split(",")]
    if "max_seq_length" in keywords:
        keywords["max_seq_length"] = int(keywords["max_seq_length"])
    return keywords


@pytest.fixture
def free_bytes(monkeypatch):
    """Give every device but the CPU so many bytes."""

    def limit(size):
        monkeypatch.setattr(budgets, "free_memory", lambda device: 1 << 34 if device.type == "cpu" else size)

    return limit


def test_a_command_runs_with_each_fix(checkpoint, simulated, free_bytes, capsys):
    with LLM(checkpoint(), devices="sim:0", max_batch_size=1, max_seq_length=512) as llm:
        free_bytes((llm.plan.stages[0].total_bytes - 20_000) * 10 // 9)
    command = ["generate_sequentially", str(checkpoint()), "--devices=sim:0", "--max_seq_length=512"]
    command += ["--max_batch_size=1", "--max_new_tokens=2", "--prompt=a"]
    assert main(command) == 1
    fixes = fixes_in(capsys.readouterr().err)
    assert [fix[0] for fix in fixes] == ["--max_seq_length", "--quantize", "--quantize", "--devices"]
    for fix in fixes:
        assert main(command + fix) == 0


def test_sequential_runs_with_each_fix(checkpoint, simulated, free_bytes):
    def load(**changes):
        with torch.device("meta"):
            model = GPT(Config.from_checkpoint(checkpoint()))
        options = {"max_seq_length": 512, "devices": 2, "checkpoint": checkpoint()} | changes
        return sequential(model, "sim:0", **options)

    with LLM(checkpoint(), devices="sim:0,sim:1", split=[1, 2], max_batch_size=1, max_seq_length=512) as llm:
        free_bytes((llm.plan.stages[0].total_bytes - 20_000) * 10 // 9)
    with pytest.raises(LitgenError) as refusal:
        load()
    fixes = fixes_in(refusal.value)
    assert {fix[0] for fix in fixes} >= {"--max_seq_length", "--quantize"}
    for fix in fixes:
        assert load(**as_keywords(fix))(torch.tensor([[1, 2]], device="sim:0")).shape[:2] == (1, 2)


def test_a_model_that_stays_in_place_is_offered_only_a_shorter_context(checkpoint, monkeypatch):
    with LLM(checkpoint(), devices="cpu", max_batch_size=1, max_seq_length=512) as llm:
        model = llm.model
        (stage,) = llm.plan.stages
    free = stage.total_bytes * 10 // 9 - stage.weight_bytes - stage.cache_bytes // 2
    monkeypatch.setattr(budgets, "free_memory", lambda _: free)
    with pytest.raises(LitgenError) as refusal:
        LLM.from_model(model, checkpoint(), max_batch_size=1, max_seq_length=512)
    (fix,) = fixes_in(refusal.value)
    with LLM.from_model(model, checkpoint(), max_batch_size=1, **as_keywords(fix)) as llm:
        assert llm.max_seq_length == int(fix[1]) < 512
