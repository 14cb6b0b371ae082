"""Naming a GGUF model, and reading its header: in a folder, at a URL and on the Hub."""

import hashlib
import json
import re
import shutil
import struct

import gguf
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from litgen import Config, LitgenError, Tokenizer
from litgen.cli.main import main
from litgen.source import Source
from litgen.source.gguf import header
from litgen.source.gguf.names import choose_model, list_models
from tests.support.gguf_files import FOLDER, path_of
from tests.support.loopback import Reply, serving
from tests.support.tiny import load
from tests.test_source import COMMIT, run_with_hub

PARTS = sorted(FOLDER.glob("split-*.gguf"))
LISTING = [
    "README.md", "mmproj-F16.gguf", "imatrix_unsloth.gguf", "mtp-Model-Q8_0.gguf", "Model-BF16.gguf", "Model.f16.gguf",
    "Model-Q4_K_M.gguf", "Model-UD-Q4_K_M.gguf", "Model-UD-Q4_K_XL.gguf", "Model-IQ4_NL.gguf", "Model-Q4_0.gguf",
    "Model-Q4_0-00001-of-00002.gguf", "Model-Q4_0-00002-of-00002.gguf", "Q8_0/Model-Q8_0-00001-of-00002.gguf",
]  # fmt: skip


def same_weights(first, second):
    ours, theirs = load(first).state_dict(), load(second).state_dict()
    return ours.keys() == theirs.keys() and all(torch.equal(ours[name], theirs[name]) for name in ours)


@pytest.mark.parametrize(
    ("variant", "file"),
    [
        ("Q4_K_M", "Model-Q4_K_M.gguf"),
        ("ud-q4_k_m", "Model-UD-Q4_K_M.gguf"),
        ("Q4_K_XL", "Model-UD-Q4_K_XL.gguf"),
        ("F16", "Model.f16.gguf"),
        ("Q4_0", "Model-Q4_0.gguf"),
        ("Q8_0", "Q8_0/Model-Q8_0-00001-of-00002.gguf"),
        ("Model-BF16.gguf", "Model-BF16.gguf"),
    ],
)
def test_a_variant_names_one_model(variant, file):
    assert choose_model(list_models(LISTING), variant, "org/repo") == file


@pytest.mark.parametrize(("variant", "problem"), [(None, "holds several GGUF models"), ("Q4_K", "has no variant Q4_K")])
def test_otherwise_the_variants_are_listed(variant, problem):
    with pytest.raises(LitgenError, match=f"{problem}. Name one, as in org/repo:Q4_K_M. It has BF16, IQ4_NL, Q4_0, "):
        choose_model(list_models(LISTING), variant, "org/repo")


def test_two_models_of_one_variant_are_named_by_file():
    with pytest.raises(LitgenError, match=r"as in here/a-Q8_0\.gguf"):
        choose_model(["a-Q8_0.gguf", "b-Q8_0.gguf"], "Q8_0", "here/")


def test_a_folder_means_its_one_model(tmp_path, folder):
    (tmp_path / "repo/Q8_0").mkdir(parents=True)
    for part in PARTS:
        shutil.copy(part, tmp_path / "repo/Q8_0")
    shutil.copy(path_of("llama"), tmp_path / "repo/mmproj-F16.gguf")
    (tmp_path / "repo/config.json").write_text('{"model_type": "opt"}')
    for name in ("repo", "repo:q8_0", "repo/Q8_0", f"repo/Q8_0/{PARTS[0].name}", f"repo/Q8_0/{PARTS[-1].name}"):
        assert same_weights(tmp_path / name, path_of("qwen2"))

    shutil.copy(path_of("qwen2"), folder / "model-Q8_0.gguf")
    assert Source(folder).gguf is None
    assert Source(f"{folder}:Q8_0").weight_files() == ["model-Q8_0.gguf"]


def test_a_file_is_known_by_its_contents_too(tmp_path):
    assert same_weights(shutil.copy(path_of("qwen2"), tmp_path / "sha256-0123"), path_of("qwen2"))


@pytest.mark.parametrize("name", ["absent.gguf", "./absent/model.gguf", "./absent:Q4_0"])
def test_a_missing_file_is_not_looked_for_on_the_hub(name):
    with pytest.raises(LitgenError, match="no checkpoint at"):
        Source(name)


def test_a_split_set_must_be_whole_and_keep_its_names(tmp_path):
    for part in PARTS[:-1]:
        shutil.copy(part, tmp_path)
    with pytest.raises(LitgenError, match=f"lacks {PARTS[-1].name}"):
        load(tmp_path)
    shutil.copy(PARTS[0], tmp_path / PARTS[-1].name)
    with pytest.raises(LitgenError, match=r"split\.no 0 and split\.count 3"):
        load(tmp_path)
    with pytest.raises(LitgenError, match=r"names that llama\.cpp gave them"):
        load(shutil.copy(PARTS[0], tmp_path / "renamed.gguf"))


def test_the_header_is_as_the_gguf_package_reads_it(monkeypatch):
    monkeypatch.setattr(header, "_READ_BYTES", 7)
    ours = Source(path_of("phi3")).gguf
    theirs = gguf.GGUFReader(path_of("phi3"))
    for key, value in ours.metadata.items():
        value = value.decode() if hasattr(value, "decode") else value
        expected = theirs.fields[key].contents()
        assert (np.float32(value) if isinstance(value, float) else value) == expected
    assert len(ours.metadata) == theirs.fields["GGUF.kv_count"].contents()
    assert {name: (info.start, info.nbytes, info.ggml_type) for name, info in ours.tensors.items()} == {
        tensor.name: (tensor.data_offset, tensor.n_bytes, tensor.tensor_type.name) for tensor in theirs.tensors
    }


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: data[:-100], "its tensors need"),
        (lambda data: data[:3000], "runs past its end"),
        (lambda data: b"", "runs past its end"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (lambda data: b"<!DOCTYPE html>", "is not a GGUF file"),
        (lambda data: b"GGUF\x01\0\0\0" + data[8:], "version 1 of GGUF"),
        (lambda data: b"GGUF\0\0\0\x03" + data[8:], "big-endian"),
        (lambda data: data[:8] + struct.pack("<Q", 1 << 60) + data[16:], "more than the limit"),
    ],
)
def test_a_damaged_file_is_named(tmp_path, change, message):
    (tmp_path / "model.gguf").write_bytes(change(path_of("qwen2").read_bytes()))
    with pytest.raises(LitgenError, match=message):
        Config.from_checkpoint(tmp_path / "model.gguf")


@settings(max_examples=60)
@given(position=st.integers(0, 1200), value=st.integers(0, 255))
def test_any_changed_byte_of_the_settings_is_read_or_refused(tmp_path_factory, position, value):
    data = bytearray(path_of("llama").read_bytes())
    data[position] = value
    path = tmp_path_factory.getbasetemp() / "changed.gguf"
    path.write_bytes(data)
    try:
        assert Config.from_checkpoint(path).vocab_size == 640
        assert Tokenizer(path).vocab_size == 616
    except LitgenError as error:
        assert "changed.gguf" in str(error) or "config" in str(error)


def answer_range(request, data, headers=None):
    match = re.fullmatch(r"bytes=(\d+)-(\d+)", request.headers.get("Range", ""))
    if match is None:
        return Reply(200, data, headers or {})
    return Reply(206, data[int(match[1]) : int(match[2]) + 1], headers or {})


def test_a_split_set_at_a_url():
    def answer(request):
        path = FOLDER / request.path.lstrip("/")
        return answer_range(request, path.read_bytes()) if path.is_file() else Reply(404)

    with serving(answer) as address:
        assert same_weights(f"{address}/{PARTS[0].name}", path_of("qwen2"))


def test_random_weights_cannot_stand_for_a_quantised_file(capsys):
    assert main(["bench", str(path_of("qwen2")), "--random_weights"]) == 1
    assert "Random weights cannot stand" in capsys.readouterr().err


ON_THE_HUB = """
import json, sys
from litgen.cli.main import main
from litgen.source.gguf import header
header._READ_BYTES = 1 << 13
for command in json.loads(sys.argv[1]):
    print(main(command))
"""


def test_on_the_hub_a_plan_reads_only_headers_and_a_run_fetches_one_variant(tmp_path):
    files = {"Model-Q4_K_M.gguf": path_of("llama").read_bytes(), "config.json": b"{}"}
    files |= {f"Q8_0/{part.name}": part.read_bytes() for part in PARTS}
    sent = []

    def answer(request):
        if "/tree/" in request.path:
            listing = [
                {"type": "file", "path": name, "size": len(data), "oid": "c" * 40} for name, data in files.items()
            ]
            return Reply(200, json.dumps(listing).encode())
        if "/resolve/" in request.path and "Range" in request.headers:  # as the Hub sends one on to its CDN
            return Reply(302, headers={"Location": request.path.replace("/resolve/", "/cdn/")})
        if f"/{COMMIT}/" not in request.path:
            return Reply(200, json.dumps({"id": "org/model", "sha": COMMIT}).encode())
        name = request.path.partition(f"/{COMMIT}/")[2].replace("%2F", "/")
        reply = answer_range(
            request, files[name], {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha1(files[name]).hexdigest()}
        )
        if request.command == "GET":
            sent.append((name, reply.status, len(reply.body)))
        return reply

    def litgen(*commands, answer=answer):
        return run_with_hub(answer, tmp_path, "-c", ON_THE_HUB, json.dumps(commands))

    result = litgen(
        ["plan", "org/model:Q4_K_M", "--json"], ["plan", "org/model/Model-Q4_K_M.gguf"], ["plan", "org/model"]
    )
    assert json.loads(result.stdout.splitlines()[0])["download_bytes"] == len(files["Model-Q4_K_M.gguf"])
    assert result.stdout.endswith("\n0\n1\n") and "as in org/model:Q4_K_M" in result.stderr
    assert all(status == 206 and size <= 1 << 14 for name, status, size in sent if name.endswith(".gguf"))
    assert not list(tmp_path.rglob("*.gguf"))

    result = litgen(["generate_sequentially", "org/model:Q8_0", "--max_new_tokens=1"], ["download", "org/model:Q8_0"])
    status, path, _ = result.stdout.splitlines()[-3:]
    assert status == "0" and same_weights(path, path_of("qwen2")), result.stderr
    assert sorted(path.name for path in tmp_path.rglob("*.gguf")) == [part.name for part in PARTS]

    def gated(request):
        return Reply(401, b"{}", {"X-Error-Code": "GatedRepo"}) if "/resolve/" in request.path else answer(request)

    result = litgen(["download", "org/model:Q8_0"], ["plan", "org/model:Q4_K_M"], answer=gated)
    assert result.stdout.endswith(".gguf\n0\n1\n") and "is gated" in result.stderr
    result = litgen(["download", "org/model:Q8_0"], answer=lambda _: Reply(503))
    assert result.stdout.endswith(".gguf\n0\n")
