"""The Hub, as a small server on loopback that answers as it does."""

import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from litgen import LitgenError
from litgen.source import Source


@pytest.mark.parametrize(
    ("status", "token", "message"),
    [(401, "", "no Hugging Face token is set"), (401, "hf_x", "rejected your token"), (403, "hf_x", "its licence")],
)
def test_a_gated_model_says_what_is_missing(tmp_path, status, token, message):
    class Gate(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(status)
            self.send_header("X-Error-Code", "GatedRepo")
            self.send_header("Content-Length", "0")
            self.end_headers()

        do_HEAD = do_GET

    with HTTPServer(("127.0.0.1", 0), Gate) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        hub = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path), "HF_TOKEN": token}
        command = [sys.executable, "-m", "litgen", "download", "org/gated"]
        result = subprocess.run(command, env=os.environ | hub, capture_output=True, text=True)
        server.shutdown()
    assert result.returncode == 1 and message in result.stderr and "Traceback" not in result.stderr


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
