import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from litgen.cli.main import COMMANDS

RUN_FILES = sorted((Path(__file__).parents[2] / "config_hub").glob("*/*.yaml"))


@pytest.fixture
def settings(litgen, tmp_path):
    def parsed(*flags, file=""):
        (tmp_path / "run.yaml").write_bytes(file.encode())
        return yaml.safe_load(
            litgen("generate_sequentially", *flags, "--config", tmp_path / "run.yaml", "--print_config").out
        )

    return parsed


def test_litgpts_defaults(settings):
    expected = dict(num_samples=1, max_new_tokens=50, top_k=50, top_p=1.0, temperature=0.8, seed=1234, sys_prompt=None)
    assert settings().items() >= (expected | {"prompt": "What food do llamas eat?"}).items()


def test_a_flag_beats_the_file_which_beats_the_default(settings):
    file = "speculate: false\ntemperature: 0\nmax-new-tokens: 7\n"
    assert settings(file=file).items() >= dict(speculate=False, temperature=0, max_new_tokens=7).items()
    flagged = settings("--speculate", "--max-new-tokens", 9, file=file)
    assert flagged.items() >= dict(speculate=True, temperature=0, max_new_tokens=9).items()


@pytest.mark.parametrize(
    ("flags", "expected"),
    [([], None), (["--speculate"], True), (["--no-speculate"], False), (["--speculate", "false"], False)],
)
def test_a_switch_that_may_be_left_to_the_model(settings, flags, expected):
    found = settings(*flags, "org/model")
    assert found["speculate"] is expected
    assert found["checkpoint"] == "org/model"
    assert settings(file=yaml.safe_dump(found)) == found


def test_help_says_that_such_a_switch_is_on(litgen):
    text = " ".join(litgen("serve", "-h").out.split())
    assert text.count("On by default") == 2


@pytest.mark.parametrize("text", ["a: b", "42", "[", "###", "null", "[INST]", "-x", "", "naïve\n🦙"])
def test_text_is_taken_literally(settings, text):
    found = settings("--prompt", text, "--sys_prompt", text, f"--stop={text or 'x'}")
    assert (found["prompt"], found["sys_prompt"], found["stop"]) == (text, text, [text or "x"])
    assert settings(file=yaml.safe_dump(found)) == found


def test_a_file_as_people_save_it(settings):
    found = settings(file="\ufeffprompt: 42\r\nsys_prompt: café\r\n\r\nmin_p: 1e-3\r\nsplit: 1,2\r\nstop: no\r\n")
    assert found.items() >= dict(prompt="42", sys_prompt="café", min_p=0.001, split=[1, 2], stop=["no"]).items()
    assert settings(file="seed: 010")["seed"] == 10


@pytest.mark.parametrize(
    ("file", "message"),
    [
        ("temprature: 1", "Did you mean temperature?"),
        ("top_k: many", "top_k"),
        ("top_p: 2", "top_p must be"),
        ("seed: 1\nseed: 2", "given twice"),
        ("prompt: [", "line 1"),
        ("prompt: " + "[" * 5000, "run.yaml"),
    ],
    ids=range(6),
)
def test_a_bad_file_gets_one_line(litgen, tmp_path, file, message):
    (tmp_path / "run.yaml").write_text(file)
    error = litgen("generate_sequentially", "x", "--config", tmp_path / "run.yaml", status=1).err
    assert message in error and error.count("\n") == 1


@pytest.mark.parametrize("path", RUN_FILES, ids=lambda path: path.stem)
def test_the_run_files_parse(litgen, path):
    assert yaml.safe_load(litgen(path.parent.name, "--config", path, "--print_config").out)["checkpoint"]
    assert yaml.safe_load(litgen("plan", "--config", path, "--print_config").out)["checkpoint"]


def test_help_does_without_pytorch_or_pydantic():
    script = f"import sys, litgen.cli.main as m\nfor c in {list(COMMANDS)}: m.main([c, '-h'])\n"
    script += "assert not {'torch', 'pydantic'} & set(sys.modules)"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert result.stdout.startswith("Generation script that partitions layers across devices")
