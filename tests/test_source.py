"""The Hub, as a small server on loopback that answers as it does."""

import json
import os
import subprocess
import sys
import threading

import pytest

from litgen import LitgenError
from litgen.source import Source
from tests.support.loopback import Reply, serving

COMMIT, NEWER_COMMIT = "a" * 40, "b" * 40
OPEN_MODEL = """
import sys
from litgen.source import Source, hub, retries
retries._BACKOFF_SECONDS = (0, 0)
hub._HUB_SECONDS_IF_CACHED = float(sys.argv[2])
print(Source("org/model", sys.argv[1]).settings("config.json")["commit"])
"""


def run_with_hub(answer, home, *arguments, token=""):
    """Run Python in a new process, since huggingface_hub reads its settings as it is imported."""
    with serving(answer) as endpoint:
        hub = {"HF_ENDPOINT": endpoint, "HF_HOME": str(home), "HF_HUB_CACHE": str(home / "hub"), "HF_TOKEN": token}
        environment = os.environ | hub | {"HF_HUB_DISABLE_TELEMETRY": "1", "no_proxy": "127.0.0.1"}
        return subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True)


def open_model(answer, home, revision="main", timeout=60):
    return run_with_hub(answer, home, "-c", OPEN_MODEL, revision, str(timeout))


@pytest.fixture
def cached(tmp_path):
    """A cache as transformers leaves it: no listing, and a mark for each file that the Hub did not have."""
    repo = tmp_path / "hub/models--org--model"
    files = {
        "refs/main": COMMIT,
        f"snapshots/{COMMIT}/config.json": json.dumps({"commit": COMMIT}),
        f"snapshots/{COMMIT}/tokenizer_config.json": "{}",
        f".no_exist/{COMMIT}/chat_template.jinja": "",
    }
    for name, text in files.items():
        (repo / name).parent.mkdir(parents=True, exist_ok=True)
        (repo / name).write_text(text)
    return tmp_path


@pytest.mark.parametrize(
    ("status", "token", "message"),
    [(401, "", "no Hugging Face token is set"), (401, "hf_x", "rejected your token"), (403, "hf_x", "its licence")],
)
def test_a_gated_model_says_what_is_missing(tmp_path, status, token, message):
    gate = Reply(status, headers={"X-Error-Code": "GatedRepo"})
    result = run_with_hub(lambda _: gate, tmp_path, "-m", "litgen", "download", "org/gated", token=token)
    assert result.returncode == 1 and message in result.stderr and "Traceback" not in result.stderr


@pytest.mark.parametrize(("status", "revision"), [(429, "main"), (503, "main"), (429, COMMIT)])
def test_a_cached_model_opens_after_one_request_to_an_unavailable_hub(cached, status, revision):
    paths = []

    def answer(request):
        paths.append(request.path)
        return Reply(status)

    result = open_model(answer, cached, revision)
    assert result.stdout.strip() == COMMIT
    assert len([path for path in paths if "org/model" in path]) == 1
    assert f"unavailable ({status}" in result.stderr
    assert "has no generation_config.json, and" in result.stderr


def test_a_cached_model_opens_while_the_hub_is_silent(cached):
    finished = threading.Event()

    def answer(request):
        if "org/model" in request.path:
            finished.wait(120)

    result = open_model(answer, cached, timeout=0.2)
    finished.set()
    assert result.stdout.strip() == COMMIT
    assert "Timeout" in result.stderr


def test_an_unavailable_hub_is_named_if_nothing_is_cached(tmp_path):
    result = open_model(lambda _: Reply(429), tmp_path)
    assert "is not wholly cached, and the Hub cannot be reached (429 Too Many Requests)" in result.stderr


@pytest.mark.parametrize("is_cached", [False, True])
def test_the_newest_commit_is_fetched_and_then_cached(request, tmp_path, is_cached):
    if is_cached:
        request.getfixturevalue("cached")
    config = json.dumps({"commit": NEWER_COMMIT}).encode()
    faults = [] if is_cached else [Reply(429), Reply(503)]

    def answer(request):
        if "/tree/" in request.path:
            listing = [{"type": "file", "path": "config.json", "size": len(config), "oid": "c" * 40}]
            return Reply(200, json.dumps(listing).encode())
        if "/resolve/" in request.path:
            return Reply(200, config, {"X-Repo-Commit": NEWER_COMMIT, "ETag": "c" * 40})
        if "org/model" not in request.path:
            return Reply(404)
        return faults.pop() if faults else Reply(200, json.dumps({"id": "org/model", "sha": NEWER_COMMIT}).encode())

    assert open_model(answer, tmp_path).stdout.strip() == NEWER_COMMIT
    later = open_model(lambda _: Reply(500), tmp_path)
    assert later.stdout.strip() == NEWER_COMMIT
    assert "has no" not in later.stderr


def test_download_fetches_only_what_is_needed_and_then_works_offline(tmp_path):
    def litgen(*arguments, **environment):
        environment = os.environ | {"HF_HOME": str(tmp_path / "home")} | environment
        command = [sys.executable, "-m", "litgen", *arguments]
        return subprocess.run(command, env=environment, capture_output=True, text=True, check=True).stdout

    name = "EleutherAI/pythia-14m"
    litgen("download", name, "--tokenizer_only", "--checkpoint_dir", str(tmp_path))
    assert (tmp_path / name / "tokenizer.json").exists() and not list((tmp_path / name).glob("*model*"))
    files = os.listdir(litgen("download", name).strip())
    assert "model.safetensors" in files and not {"README.md", "pytorch_model.bin"} & set(files)
    output = litgen("generate_sequentially", name, "--max_new_tokens=2", "--ignore_eos", "--json", HF_HUB_OFFLINE="1")
    assert len(json.loads(output)["token_ids"]) == 2
    copied = litgen("download", name, "--checkpoint_dir", str(tmp_path / "copy"), HF_HUB_OFFLINE="1").strip()
    assert sorted(os.listdir(copied)) == sorted(files)


def test_a_local_path_wins_over_a_hub_id(tmp_path, monkeypatch):
    (tmp_path / "EleutherAI/pythia-14m").mkdir(parents=True)
    monkeypatch.chdir(tmp_path)
    assert not Source("EleutherAI/pythia-14m").on_hub


@pytest.mark.parametrize("name", ["./absent", "/no/such/folder", "a/b/c"])
def test_a_missing_path(name):
    with pytest.raises(LitgenError, match="no checkpoint at"):
        Source(name)


def test_a_subfolder_is_listed(tmp_path):
    (tmp_path / "model/templates/deeper").mkdir(parents=True)
    (tmp_path / "model/templates/rag.jinja").touch()
    (tmp_path / "outside.json").touch()
    store = Source(tmp_path / "model").store
    assert store.list_folder("templates") == ["templates/rag.jinja"]
    assert store.list_folder("absent") == []
    assert "templates/rag.jinja" in store
    assert "templates/other.jinja" not in store
    assert "../outside.json" not in store


@pytest.mark.parametrize("read", [Source.settings, Source.digest])
def test_a_broken_link_is_an_error_and_not_an_absent_file(tmp_path, read):
    (tmp_path / "generation_config.json").symlink_to(tmp_path / "deleted")
    with pytest.raises(LitgenError, match=r"Cannot read .*generation_config\.json"):
        read(Source(tmp_path), "generation_config.json")


def test_a_timeout_of_years_downloads(tmp_path):
    years = dict.fromkeys(["HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"], "1500000000")
    code = "from litgen.source.hub import Hub; Hub('EleutherAI/pythia-14m', None, ['config.json'])"
    subprocess.run([sys.executable, "-c", code], env=os.environ | years | {"HF_HUB_CACHE": str(tmp_path)}, check=True)
    assert list(tmp_path.glob("*/snapshots/*/config.json"))
