import json
import os
import resource
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from litgen import LLM, LitgenError, SamplingParams
from litgen.cli.main import main
from tests.support.adapters import write_adapter
from tests.support.tiny import MODELS, assert_close, edit_json, load, random_ids, write_tokenizer

FIXTURES = Path(__file__).parents[1] / "fixtures"
IDS = random_ids(1, 20)
PROMPTS = ["The llama", "A", "naïve 🦙", "One, two, three, four, five, six, seven"]
LONG = SamplingParams(temperature=0, max_new_tokens=256, ignore_eos=True)
FIRST = "model-rank-0-part-0.safetensors"


def save(checkpoint, output, *flags, status=0):
    assert main(["save", str(checkpoint), "--output", str(output), *map(str, flags)]) == status
    return output


def test_the_same_256_tokens_in_a_new_process(checkpoint, ranks_as_threads, tmp_path):
    base, key, cases = checkpoint("llama-tied"), str(tmp_path / "key"), []
    write_adapter(tmp_path / "a", base, target_modules=["q_proj", "down_proj", "lm_head"])
    for ranks in (1, 2):
        for adapter in (None, tmp_path / "a"):
            with LLM(base, devices="cpu", tensor_parallel=ranks, merge_adapter=adapter) as llm:
                expected = [result.token_ids for result in llm.generate(PROMPTS, LONG)]
                for options in ({"max_shard_size": "100KB"}, {"format": "tensorizer"}, {"output_key_file": key}):
                    llm.save(folder := str(tmp_path / str(len(cases))), **options)
                    cases.append(
                        (folder, {"tensor_parallel": ranks, "key_file": options.get("output_key_file")}, expected)
                    )
    script = f"""
from litgen import LLM, SamplingParams
for folder, options, expected in {cases}:
    with LLM(folder, devices="cpu", **options) as llm:
        assert [result.token_ids for result in llm.generate({PROMPTS}, {LONG})] == expected, folder
"""
    subprocess.run([sys.executable, "-"], input=script.encode(), check=True)


@pytest.mark.parametrize("name", MODELS)
def test_every_family_saved_for_two_ranks_loads_whole(checkpoint, tmp_path, name):
    saved = save(checkpoint(name), tmp_path / "saved", "--tensor_parallel=2")
    assert torch.equal(load(saved, 2)(IDS), load(checkpoint(name))(IDS))


def greedy(folder, **options):
    with LLM(folder, devices="cpu", **options) as llm:
        (result,) = llm.generate(IDS[0], SamplingParams(temperature=0, max_new_tokens=4, logprobs=0, ignore_eos=True))
    return result.logprobs


@pytest.mark.parametrize("quantize", [None, "int8", "int4"])
@pytest.mark.parametrize("ranks", [1, 2])
def test_any_count_of_ranks_loads_it_with_its_adapter(checkpoint, ranks_as_threads, tmp_path, quantize, ranks):
    base = checkpoint("llama-biased", tie_word_embeddings=True)
    write_adapter(tmp_path / "a", base, target_modules=["k_proj", "o_proj", "embed_tokens"])
    flags = [
        f"--tensor_parallel={ranks}",
        f"--merge_adapter={tmp_path / 'a'}",
        *[f"--quantize={quantize}"] * bool(quantize),
    ]
    saved = save(base, tmp_path / "saved", *flags)
    expected = greedy(base, quantize=quantize, merge_adapter=tmp_path / "a", tensor_parallel=ranks)
    for options in ({}, {"tensor_parallel": 3}, {"tensor_parallel": 2, "processes": 2}):
        torch.testing.assert_close(greedy(saved, **options), expected, atol=1e-3 if quantize else 1e-4, rtol=0)
    with LLM(saved) as llm:
        llm.save(tmp_path / "again")
    assert torch.equal(load(tmp_path / "again")(IDS), load(saved)(IDS))


@pytest.mark.parametrize("name", ["gptq-4-reordered", "fp8-blocks"])
def test_a_published_quantisation(tmp_path, name):
    write_tokenizer(tmp_path)
    folder = FIXTURES / "quantised" / name
    assert torch.equal(
        load(save(folder, tmp_path / "saved", "--tokenizer", tmp_path))(IDS % 32), load(folder)(IDS % 32)
    )


def test_a_float16_save_stands_alone_and_can_be_quantised(folder, tmp_path):
    edit_json(folder / "config.json", eos_token_id=[258, 7])
    saved = save(folder, tmp_path / "saved", "--precision=16-true", "--max_shard_size=40KB")
    expected = load(folder)(IDS)
    shutil.rmtree(folder)
    assert max(path.stat().st_size for path in saved.glob("*.safetensors")) <= 40_000
    assert json.loads((saved / "generation_config.json").read_text())["eos_token_id"] == [7, 258]
    with LLM(saved) as llm:
        assert llm.model.lm_head.weight.dtype == torch.float16 and llm.tokenizer.template
    assert 0 < (load(saved, quantize="int8")(IDS) - expected).norm() / expected.norm() < 0.06


def test_shared_storage_is_written_once(checkpoint, tmp_path):
    model = load(checkpoint("llama-tied"))
    first, second, _ = model.transformer.h
    second.mlp.fc_1.weight = first.mlp.fc_1.weight
    second.mlp.proj.weight = torch.nn.Parameter(first.mlp.fc_1.weight.T)
    second.norm_1.weight = torch.nn.Parameter(first.mlp.fc_1.weight[3])
    with LLM.from_model(model, checkpoint()) as llm:
        llm.save(tmp_path / "saved")
    storages = {weight.untyped_storage().data_ptr(): weight.untyped_storage().nbytes() for weight in model.parameters()}
    assert sum(tensor.nbytes for tensor in load_file(tmp_path / "saved" / FIRST).values()) == sum(storages.values())
    assert torch.equal(load(tmp_path / "saved")(IDS), model(IDS))


def _flip(path):
    data = bytearray(path.read_bytes())
    data[len(data) - 5000] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize("flags", [(), ("--format=tensorizer",)], ids=["safetensors", "tensorizer"])
@pytest.mark.parametrize(
    "damage", [Path.unlink, lambda path: os.truncate(path, 50_000), _flip], ids=["gone", "cut", "flip"]
)
def test_a_damaged_part_is_named(checkpoint, tmp_path, flags, damage):
    (part,) = save(checkpoint(), tmp_path / "saved", "--tensor_parallel=2", *flags).glob("model-rank-*1*")
    damage(part)
    with pytest.raises(LitgenError, match=part.name):
        load(part.parent)


def test_format_1_opens_and_a_newer_one_is_refused(tmp_path):
    saved = shutil.copytree(FIXTURES / "format-1", tmp_path / "saved")
    expected = load_file(FIXTURES / "format-1.safetensors")
    assert_close(load(saved)(expected["ids"]), expected["logits"], 1e-3)
    edit_json(saved / "litgen.json", format=2)
    with pytest.raises(LitgenError, match="format 2"):
        load(saved)


def test_keys(checkpoint, tmp_path, caplog):
    key, other = tmp_path / "key", tmp_path / "other"
    saved = save(checkpoint(), tmp_path / "saved", "--output_key_file", key)
    secret = key.read_bytes()
    assert (len(secret), key.stat().st_mode & 0o777) == (32, 0o600) and str(key) in caplog.text
    save(saved, tmp_path / "again", "--key_file", key, "--output_key_file", key)
    assert key.read_bytes() == secret
    row = load(checkpoint()).lm_head.weight[5].numpy().tobytes()
    assert not any(row in path.read_bytes() for path in saved.iterdir())
    assert (
        row
        in next(
            save(saved, tmp_path / "plain", "--key_file", key, "--format=tensorizer").glob("*.tensors")
        ).read_bytes()
    )
    other.write_bytes(bytes(32))
    for folder, given, message in (
        (saved, None, "is encrypted"),
        (saved, other, "key is wrong"),
        (saved, tmp_path / "absent", "Cannot read the key"),
        (saved, saved / "litgen.json", "32 raw bytes"),
        (tmp_path / "plain", key, "not encrypted"),
        (checkpoint(), key, "not encrypted"),
    ):
        with pytest.raises(LitgenError, match=message):
            load(folder, key_file=given)
    assert not (tmp_path / "absent").exists()


def test_what_it_will_not_overwrite(checkpoint, folder, tmp_path, capsys):
    saved, expected = save(folder, tmp_path / "saved"), load(checkpoint("gpt2"))(IDS)
    (tmp_path / "link").symlink_to(saved)
    for source, output, flags, message in (
        (folder, saved, (), "holds a checkpoint already"),
        (saved, tmp_path / "link", ("--overwrite",), "which the save needs"),
        (saved, folder, ("--overwrite",), "not a checkpoint that litgen saved"),
        (folder, tmp_path / "new", ("--output_key_file", tmp_path / "new/key"), "which the save needs"),
    ):
        save(source, output, *flags, status=1)
        assert message in capsys.readouterr().err
    assert torch.equal(load(save(checkpoint("gpt2"), saved, "--overwrite"))(IDS), expected)
    (saved / "notes.txt").touch()
    save(folder, saved, "--overwrite", status=1)
    assert "would lose notes.txt" in capsys.readouterr().err and not list(tmp_path.glob(".*"))


def test_a_kill_or_a_full_disk_harms_nothing(checkpoint, tmp_path):
    saved = save(checkpoint("gpt2"), tmp_path / "saved")
    before = {path.name: path.read_bytes() for path in saved.iterdir()}
    arguments = ["save", str(checkpoint()), "--output", str(saved), "--overwrite"]
    killed = "import os, sys; from litgen.checkpoints.writing import Writer; from litgen.cli.main import main\n"
    killed += "Writer.manifest = lambda *_, **__: os.kill(os.getpid(), 9)\nmain(sys.argv[1:])"
    assert subprocess.run([sys.executable, "-c", killed, *arguments]).returncode == -signal.SIGKILL
    (draft,) = saved.glob("litgen-save-*")
    with pytest.raises(LitgenError, match="not a checkpoint"):
        load(draft)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (300_000, limits[1]))
    try:
        statuses = [main(arguments), main([*arguments, "--format=tensorizer"])]
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert statuses == [1, 1] and not list(tmp_path.glob(".*"))
    assert {path.name: path.read_bytes() for path in saved.iterdir()} == before
