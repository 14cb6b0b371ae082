"""Servers that fail or refuse, as mocks on loopback that answer as HTTP servers and S3 do."""

import random
from types import SimpleNamespace
from urllib.parse import urlsplit

import pytest

from litgen import LitgenError
from litgen.source import Source, remote, retries
from tests.support.loopback import Reply, serving

SETTINGS, TEMPLATE = "generation_config.json", "additional_chat_templates/tool_use.jinja"
WEIGHTS = random.Random(0).randbytes(5000)
FILES = {"config.json": b"{}", SETTINGS: b'{"top_k": 7}', TEMPLATE: b"tools", "model.safetensors": WEIGHTS}


def denial(code="AccessDenied", message="Access Denied", status=403):
    return Reply(status, f"<Error><Code>{code}</Code><Message>{message}</Message></Error>".encode())


def lacking(action):
    return denial(message=f"User: someone is not authorized to perform: {action} on resource: something")


class Store:
    def __init__(self):
        self.files = dict(FILES)
        self.missing = Reply(404)
        self.faults = {}  # by file, or by file and range: the replies to give before the right one
        self.waits = []

    def always(self, file, reply):
        self.faults[file] = [reply] * 1000

    def answer(self, request):
        file = urlsplit(request.path).path.removeprefix("/bucket/model/")
        span = request.headers.get("Range")
        if faults := self.faults.get((file, span)) or self.faults.get(file):
            return faults.pop(0)
        if file not in self.files:
            return self.missing
        if span is None:
            return Reply(200, self.files[file])
        first, last = map(int, span.removeprefix("bytes=").split("-"))
        return Reply(206, self.files[file][first : last + 1])


@pytest.fixture
def store(monkeypatch, tmp_path):
    store = Store()
    monkeypatch.setattr(retries, "time", SimpleNamespace(sleep=store.waits.append))
    monkeypatch.setattr(remote, "_RANGE_BYTES", 1000)
    with serving(store.answer) as endpoint:
        environment = {
            "AWS_ENDPOINT_URL": endpoint,
            "AWS_ACCESS_KEY_ID": "dummy",
            "AWS_SECRET_ACCESS_KEY": "dummy",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": str(tmp_path / "absent"),
            "AWS_SHARED_CREDENTIALS_FILE": str(tmp_path / "absent"),
            "no_proxy": "127.0.0.1",
        }
        for name, value in environment.items():
            monkeypatch.setenv(name, value)
        store.urls = {"http": f"{endpoint}/bucket/model", "s3": "s3://bucket/model"}
        yield store


def read_weights(url):
    return Source(url).to_read(["model.safetensors"])[0].read(len(WEIGHTS))


@pytest.mark.parametrize("fault", [Reply(408), Reply(429), Reply(500), Reply(503), None])
def test_a_transient_fault_does_not_hide_a_file(store, fault):
    source = Source(store.urls["http"])
    store.faults[SETTINGS] = [fault] * 4
    assert SETTINGS in source
    store.faults[SETTINGS] = [fault] * 2
    assert source.settings(SETTINGS) == {"top_k": 7}


def test_a_lasting_fault_is_named_after_bounded_waits(store):
    store.always(SETTINGS, Reply(503))
    with pytest.raises(LitgenError, match=rf"{SETTINGS}.*503"):
        Source(store.urls["http"]).settings(SETTINGS)
    assert store.waits == [0.5, 1, 2, 4]


@pytest.mark.parametrize(("asked", "waited"), [("7", 7), ("86400", 30), ("soon", 0.5)])
def test_retry_after_is_followed_within_a_limit(store, asked, waited):
    store.faults[SETTINGS] = [Reply(429, headers={"Retry-After": asked})] * 2
    assert SETTINGS in Source(store.urls["http"])
    assert store.waits == [waited]


@pytest.mark.parametrize("scheme", ["http", "s3"])
@pytest.mark.parametrize("fault", [Reply(429), Reply(503), Reply(206, b"cut", {"Content-Length": 1000}), None])
def test_a_failed_range_is_read_again(store, scheme, fault):
    faults = store.faults["model.safetensors", "bytes=2000-2999"] = [fault]
    assert read_weights(store.urls[scheme]) == WEIGHTS
    assert not faults


@pytest.mark.parametrize("scheme", ["http", "s3"])
def test_a_refused_range_is_an_error_at_once(store, scheme):
    store.always(("model.safetensors", "bytes=2000-2999"), denial())
    with pytest.raises(LitgenError, match=r"Cannot read .*model\.safetensors"):
        read_weights(store.urls[scheme])
    assert not store.waits


@pytest.mark.parametrize("scheme", ["http", "s3"])
@pytest.mark.parametrize("named", ["", "/model.safetensors"])
def test_a_refused_file_is_not_absent(store, scheme, named):
    store.always(SETTINGS, denial())
    with pytest.raises(LitgenError, match=rf"{SETTINGS} is refused \((403|AccessDenied)"):
        Source(store.urls[scheme] + named).settings(SETTINGS)


@pytest.mark.parametrize(
    ("scheme", "refusal", "reason"),
    [
        ("http", Reply(401), "401 Unauthorized"),
        ("http", Reply(403), "403 Forbidden"),
        ("s3", denial(), "AccessDenied"),
        ("s3", denial("InvalidAccessKeyId"), "InvalidAccessKeyId"),
        ("s3", denial("NoSuchBucket", "The specified bucket does not exist", 404), "bucket does not exist"),
    ],
)
def test_a_server_that_refuses_everything_is_named(store, scheme, refusal, reason):
    store.files.clear()
    store.missing = refusal
    with pytest.raises(LitgenError, match=reason):
        Source(store.urls[scheme])


@pytest.mark.parametrize(
    ("scheme", "missing"), [("http", denial()), ("s3", denial()), ("s3", lacking("s3:ListBucket"))]
)
def test_a_prefix_opens_without_permission_to_list(store, scheme, missing):
    store.missing = missing
    with pytest.warns(UserWarning, match="taken to be absent") as notices:
        source = Source(store.urls[scheme])
        assert "quantize_config.json" not in source
    assert len([notice for notice in notices if notice.category is UserWarning]) == 1
    assert source.settings(SETTINGS) == {"top_k": 7}
    assert source.store.list_folder("additional_chat_templates") == []
    assert source.store.paths([TEMPLATE])[0].read_text() == "tools"


@pytest.mark.filterwarnings("ignore:.*taken to be absent")
@pytest.mark.parametrize("refusal", [lacking("s3:GetObject"), lacking("kms:Decrypt"), denial("InvalidObjectState")])
def test_a_refusal_is_told_by_its_reason_without_permission_to_list(store, refusal):
    store.missing = lacking("s3:ListBucket")
    store.always(SETTINGS, refusal)
    with pytest.raises(LitgenError, match=f"{SETTINGS} is refused"):
        Source(store.urls["s3"]).settings(SETTINGS)


def test_a_signature_need_not_cover_the_neighbours_but_must_cover_its_file(store):
    url = f"{store.urls['http']}/model.safetensors?Signature=secret"
    store.files = {"model.safetensors": WEIGHTS}
    store.missing = Reply(403)
    assert "config.json" not in Source(url)
    store.files.clear()
    with pytest.raises(LitgenError, match=r"model\.safetensors is refused \(403") as raised:
        Source(url).settings("config.json")
    assert "secret" not in str(raised.value)


def test_a_name_cannot_leave_the_checkpoint(store):
    store.missing = Reply(200, b"anything")
    assert "../other.json" not in Source(store.urls["http"] + "/model.safetensors")
