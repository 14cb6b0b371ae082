"""s3:// and http:// checkpoints, from moto's server on loopback."""

import json
import sys
import tempfile
from contextlib import closing
from datetime import timedelta

import boto3
import pytest
import torch
from moto.server import ThreadedMotoServer

from litgen import LLM, LitgenError
from litgen.checkpoints import bucket_destination
from litgen.checkpoints.writing import Writer
from litgen.cli.main import main
from litgen.source import remote
from tests.checkpoints.test_destinations import FILES, MANIFEST, fill, read
from tests.support.tiny import load, random_ids

IDS = random_ids(1, 9)


@pytest.fixture(scope="module")
def endpoint():
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    yield f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    server.stop()


@pytest.fixture
def s3(endpoint, monkeypatch, tmp_path):
    nowhere = str(tmp_path / "absent")
    settings = dict(ENDPOINT_URL=endpoint, ACCESS_KEY_ID="dummy", SECRET_ACCESS_KEY="dummy", DEFAULT_REGION="us-east-1")
    for name, value in (
        settings | dict(EC2_METADATA_DISABLED="true", CONFIG_FILE=nowhere, SHARED_CREDENTIALS_FILE=nowhere)
    ).items():
        monkeypatch.setenv(f"AWS_{name}", value)
    monkeypatch.setattr(remote, "_RANGE_BYTES", 20_000)  # so that a tiny tensor takes several
    client = boto3.client("s3", endpoint_url=endpoint)
    client.create_bucket(Bucket="models")
    return client


def keys(s3, prefix):
    return [entry["Key"] for entry in s3.list_objects_v2(Bucket="models", Prefix=prefix).get("Contents", [])]


@pytest.mark.parametrize("encrypted", [False, True])
def test_saving_and_streaming(s3, checkpoint, tmp_path, monkeypatch, encrypted):
    url, key = f"s3://models/saved-{encrypted}", tmp_path / "key" if encrypted else None
    flags = ["--output_key_file", str(key)] if encrypted else ["--max_shard_size=200KB"]
    assert main(["save", str(checkpoint()), "--output", url, "--quantize=int8", *flags]) == 0
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with LLM(url, key_file=key) as llm:
        assert torch.equal(llm.model(IDS), load(checkpoint(), quantize="int8")(IDS))
        assert not list(tmp_path.rglob("model-rank*"))


def test_overwriting_is_all_or_nothing(s3, checkpoint, monkeypatch):
    def save(name, *flags):
        return main(["save", str(checkpoint(name)), "--output", "s3://models/twice", *flags])

    assert (save("gpt2"), save("llama")) == (0, 1)
    before = keys(s3, "twice/")
    with monkeypatch.context() as patch:
        patch.setattr(Writer, "manifest", lambda *_, **__: open("/dev/full/no"))  # noqa: SIM115
        assert save("llama", "--overwrite") == 1 and keys(s3, "twice/") == before
    assert torch.equal(load("s3://models/twice")(IDS), load(checkpoint("gpt2"))(IDS))
    assert save("llama", "--overwrite") == 0 and len(keys(s3, "twice/")) == len(before)
    assert torch.equal(load("s3://models/twice")(IDS), load(checkpoint())(IDS))
    assert main(["save", "s3://models/twice", "--output", "s3://models/twice/", "--overwrite"]) == 1


def test_a_public_folder_without_credentials(s3, endpoint, checkpoint, monkeypatch):
    for path in checkpoint("gpt2").iterdir():
        s3.put_object(Bucket="models", Key=f"public/{path.name}", Body=path.read_bytes(), ACL="public-read")
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    for url in ("s3://models/public", f"{endpoint}/models/public/", f"{endpoint}/models/public/model.safetensors"):
        assert torch.equal(load(url)(IDS), load(checkpoint("gpt2"))(IDS))
    cut = (checkpoint("gpt2") / "model.safetensors").read_bytes()[:-1]
    s3.put_object(Bucket="models", Key="public/cut.safetensors", Body=cut, ACL="public-read")
    with pytest.raises(LitgenError, match=r"cut\.safetensors is truncated"):
        load("s3://models/public/cut.safetensors")


def test_a_signed_url_stays_secret(s3, checkpoint, capsys):
    s3.put_object(Bucket="models", Key="private.safetensors", Body=(checkpoint() / "model.safetensors").read_bytes())
    url = s3.generate_presigned_url("get_object", {"Bucket": "models", "Key": "private.safetensors"})
    command = ["generate_sequentially", url, "--json", "--model_config"]
    assert main([*command, str(checkpoint())]) == 0 and json.loads(capsys.readouterr().out)["token_ids"]
    assert (main([*command, str(checkpoint("gpt2"))]), main([*command, "x", "--print_config"])) == (1, 0)
    printed = capsys.readouterr()
    assert all("private.safetensors" in text and "Signature" not in text for text in printed)


def test_without_the_extra(s3, monkeypatch):
    monkeypatch.setitem(sys.modules, "s3fs", None)
    with pytest.raises(LitgenError, match=r"pip install '\.\[s3\]'"):
        LLM("s3://models/any")


def test_a_subfolder_is_listed_and_read(s3):
    for name in ("templates/rag.jinja", "templates/deeper/other.jinja", "config.json"):
        s3.put_object(Bucket="models", Key=f"nested/{name}", Body=name.encode())
    store = remote.Remote("s3://models/nested")
    assert store.list_folder("templates") == ["templates/rag.jinja"]
    assert store.list_folder("absent") == []
    assert store.paths(["templates/rag.jinja"])[0].read_text() == "templates/rag.jinja"


def begin(prefix, text, overwrite=False):
    destination = bucket_destination.S3Destination(f"s3://models/{prefix}", overwrite, [])
    fill(destination, text)
    return destination


def finish(destination):
    with closing(destination):
        destination.publish(MANIFEST)


@pytest.mark.parametrize("is_published", [False, True])
def test_the_next_save_cleans_up_after_a_killed_one(s3, is_published):
    prefix = f"killed-{is_published}"
    if is_published:
        finish(begin(prefix, "old"))
    killed = begin(prefix, "killed", overwrite=True)
    if is_published:
        killed.publish(MANIFEST)
    else:
        s3.create_multipart_upload(Bucket="models", Key=f"{prefix}/{FILES[0]}")
    killed._staging.close(keep=True)  # as a kill does: the lock goes and the folder stays
    following = begin(prefix, "next", overwrite=is_published)
    if is_published:
        assert read(f"s3://models/{prefix}") == "killed"
    s3.put_object(Bucket="models", Key=f"{prefix}/notes.txt", Body=b"mine")
    finish(following)
    assert read(f"s3://models/{prefix}") == "next"
    assert len(keys(s3, f"{prefix}/")) == len([*FILES, "litgen.json", "notes.txt"])
    assert not s3.list_multipart_uploads(Bucket="models").get("Uploads")
    assert not killed.staging_dir.exists()


@pytest.mark.parametrize("is_elsewhere", [False, True])
def test_a_running_save_is_left_alone(s3, monkeypatch, is_elsewhere):
    prefix = f"both-{is_elsewhere}"
    slow = begin(prefix, "slow", overwrite=True)
    if is_elsewhere:
        monkeypatch.setattr(bucket_destination, "_machine", lambda _: "another")
    finish(begin(prefix, "fast"))
    assert read(f"s3://models/{prefix}") == "fast"
    finish(slow)
    assert read(f"s3://models/{prefix}") == "slow"
    assert len(keys(s3, f"{prefix}/")) == len(FILES) + 1


def test_a_save_that_was_given_up_on_does_not_publish(s3, monkeypatch):
    stalled = begin("stalled", "stalled", overwrite=True)
    monkeypatch.setattr(bucket_destination, "_machine", lambda _: "another")
    monkeypatch.setattr(bucket_destination, "_ABANDONED_AFTER", timedelta(seconds=-1))
    finish(begin("stalled", "next"))
    with pytest.raises(LitgenError, match="was removed during the save"):
        finish(stalled)
    assert read("s3://models/stalled") == "next"
