"""A real server process, through the `openai` client."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import openai
import psutil
import pytest

from litgen import LLM, SamplingParams
from litgen.cli.main import main
from tests.support.adapters import write_adapter
from tests.support.serving import serving
from tests.support.tiny import SMALL, TEMPLATE

MESSAGES = [{"role": "user", "content": "Name three camelids."}]
SCHEMA = {
    "type": "object",
    "properties": {"animal": {"enum": ["llama", "alpaca"]}, "legs": {"type": "integer", "minimum": 0, "maximum": 9}},
    "required": ["animal", "legs"],
    "additionalProperties": False,
}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": SCHEMA}} for name in ("feed", "shear")]
TOOL_TEMPLATE = (
    "{% if tools %}Call {{ tools | map(attribute='function') | map(attribute='name') | join(' ') }} as "
    '<tool_call>{"name": ..., "arguments": ...}</tool_call>{% endif %}' + TEMPLATE
)


def follows_the_schema(text):
    found = json.loads(text)
    return set(found) == {"animal", "legs"} and found["animal"] in ("llama", "alpaca") and found["legs"] in range(10)


def eventually(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.fixture(scope="module")
def server():
    with serving(SMALL, "--max_batch_size=4", "--max_queue=2") as found:
        yield found


@pytest.fixture(scope="module")
def llm():
    with LLM(SMALL, devices="cpu") as llm:
        yield llm


def test_a_completion_streamed_and_not_equals_the_llms(server, llm):
    settings = dict(temperature=0.9, seed=5, top_p=0.9, presence_penalty=0.5, frequency_penalty=0.2)
    expected = llm.generate(["Llamas eat", [504, 1176]], SamplingParams(max_new_tokens=5, num_samples=2, **settings))
    call = dict(model=SMALL, prompt=["Llamas eat", [504, 1176]], max_tokens=5, n=2, **settings)
    whole = server.client.completions.create(**call)
    *chunks, last = server.client.completions.create(**call, stream=True, stream_options={"include_usage": True})
    for index, (choice, result) in enumerate(zip(whole.choices, expected, strict=True)):
        assert (choice.text, choice.finish_reason) == (result.text, "length")
        assert "".join(chunk.choices[0].text for chunk in chunks if chunk.choices[0].index == index) == result.text
    assert whole.usage == last.usage
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (len(expected[0].prompt_token_ids) + 2, 20)


def test_chat_with_parts_stops_and_logprobs(server, llm):
    joined = [{"role": "user", "content": "Name three\ncamelids."}]
    (expected,) = llm.chat(joined, SamplingParams(temperature=0, max_new_tokens=40, stop=[":"], logprobs=2))
    parts = [{"role": "user", "content": [{"type": "text", "text": text} for text in ("Name three", "camelids.")]}]
    call = dict(
        model=SMALL, messages=parts, temperature=0, max_completion_tokens=40, stop=":", logprobs=True, top_logprobs=2
    )
    (whole,) = server.client.chat.completions.create(**call).choices
    chunks = [chunk.choices[0] for chunk in server.client.chat.completions.create(**call, stream=True)]
    assert whole.message.content == "".join(chunk.delta.content or "" for chunk in chunks) == expected.text
    assert whole.finish_reason == chunks[-1].finish_reason == expected.finish_reason
    assert whole.logprobs.content == [entry for chunk in chunks for entry in chunk.logprobs.content]
    assert [[top.logprob for top in entry.top_logprobs] for entry in whole.logprobs.content] == [
        list(scores.values()) for scores in expected.logprobs
    ]


def test_echo_with_the_prompts_logprobs(server, llm):
    (expected,) = llm.generate("Llamas eat hay", SamplingParams(max_new_tokens=0, prompt_logprobs=1))
    (choice,) = server.client.completions.create(
        model=SMALL, prompt="Llamas eat hay", max_tokens=0, echo=True, logprobs=1
    ).choices
    assert choice.text == "".join(choice.logprobs.tokens) == "Llamas eat hay"
    scores = zip(expected.prompt_token_ids, expected.prompt_logprobs, strict=True)
    assert choice.logprobs.token_logprobs == [found and found[token] for token, found in scores]


def test_tokens_that_are_parts_of_characters(server):
    prompt = "A 🦙 eats 漢"
    (choice,) = server.client.completions.create(
        model=SMALL, prompt=prompt, max_tokens=0, echo=True, logprobs=0
    ).choices
    for token, offset in zip(choice.logprobs.tokens, choice.logprobs.text_offset, strict=True):
        assert prompt[offset] in " 🦙漢" if token.startswith("bytes:\\x") else prompt.startswith(token, offset)
    wanted = {"type": "json_schema", "json_schema": {"name": "text", "schema": {"const": prompt}}}
    (choice,) = server.client.chat.completions.create(
        model=SMALL, messages=MESSAGES, response_format=wanted, logprobs=True
    ).choices
    assert (
        b"".join(bytes(entry.bytes) for entry in choice.logprobs.content).decode()
        == choice.message.content
        == f'"{prompt}"'
    )


def test_a_json_schema(server, llm):
    params = SamplingParams(temperature=1.5, seed=1, num_samples=3, json_schema=SCHEMA)
    wanted = {"type": "json_schema", "json_schema": {"name": "animal", "schema": SCHEMA}}
    answer = server.client.chat.completions.create(
        model=SMALL, messages=MESSAGES, temperature=1.5, seed=1, n=3, response_format=wanted
    )
    texts = [choice.message.content for choice in answer.choices]
    assert texts == [result.text for result in llm.chat(MESSAGES, params)] and all(map(follows_the_schema, texts))
    beside = llm.chat([MESSAGES] * 2, [SamplingParams(max_new_tokens=9), replace(params, num_samples=1)])
    assert (beside[1].text, beside[1].finish_reason) == (texts[0], "stop")


def _nested(depth):
    return {"type": "array", "items": _nested(depth - 1)} if depth else {}


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"logit_bias": {"5": 1}}, "logit_bias"),
        ({"temperature": -1}, "temperature"),
        ({"max_tokens": "9"}, "max_tokens"),
        ({"n": 129}, "n times"),
        ({"reasoning_effort": "high"}, "reasoning_effort"),
        ({"tools": TOOLS}, "tools"),
        ({"top_logprobs": 21, "logprobs": True}, "top_logprobs"),
        ({"chat_template_kwargs": {"chat_template": "/etc/hostname"}}, "chat_template_kwargs"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "x"}}]}]}, "content"),
        ({"messages": [{"role": "user", "content": "word " * 9000}]}, "8192"),
        ({"messages": []}, "messages"),
        ({"n": 7}, "at most 6"),
        ({"max_tokens": 4, "max_completion_tokens": 9}, "differ"),
        ({"stream_options": {"continuous_usage_stats": True}}, "stream_options.continuous"),
        ({"stream_options": {"include_usage": "false"}}, "include_usage"),
        ({"chat_template_kwargs": {"enable_thinking": True}}, "enable_thinking"),
        ({"response_format": {"type": "json_object", "schema": SCHEMA}}, "response_format.schema"),
        ({"response_format": {"type": "json_object"}, "stop": ","}, "stop cannot"),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": {"const": 2**64 + 1}}}}, "larger"),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": _nested(40)}}}, "nested"),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": {"$ref": "other.json"}}}}, "schema"),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": {"uniqueItems": True}}}}, "uniqueItems"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_field_that_cannot_be_honoured_is_named_before_streaming(server, fields, named):
    with pytest.raises(openai.BadRequestError, match=named) as error:
        server.client.chat.completions.create(model=SMALL, messages=MESSAGES, stream=True, extra_body=fields)
    assert error.value.type == "invalid_request_error"


def test_models_and_guards(server):
    assert [model.id for model in server.client.models.list()] == [SMALL] == [server.client.models.retrieve(SMALL).id]
    with pytest.raises(openai.NotFoundError):
        server.client.completions.create(model="other", prompt="Hi")
    for headers in ({"Host": "example.test"}, {"Origin": "https://example.test"}, {"Origin": "null"}):
        assert server.fetch("/v1/models", **headers)[0] == 403
    assert [server.fetch("/v1/completions", body)[0] for body in (b"{", b"[" * 100_000, b"[]", b"\xff")] == [400] * 4
    assert server.fetch("/v1/completions", b"{}", **{"Content-Length": str(9 << 20)})[0] == 413
    assert {c.laddr.ip for c in psutil.Process(server.process.pid).net_connections() if c.status == "LISTEN"} == {
        "127.0.0.1"
    }


def test_a_full_queue_and_disconnects(server):
    endless = dict(model=SMALL, prompt="Hi", max_tokens=8000, extra_body={"ignore_eos": True})
    with server.client.completions.create(**endless, n=6, stream=True) as stream:
        next(stream)
        assert (server.metric("running"), server.metric("waiting")) == (4, 2) and server.metric("cache_use") > 0
        with pytest.raises(openai.RateLimitError):
            server.client.completions.create(model=SMALL, prompt="Hi")
    eventually(lambda: server.metric("cache_use") == server.metric("waiting") == 0)
    with pytest.raises(openai.APITimeoutError):
        server.client.completions.create(**endless, timeout=0.5)
    eventually(lambda: server.metric("cache_use") == 0)
    assert min(map(server.metric, ("time_to_first_token_seconds_count", "stage_busy_seconds", "generated_tokens"))) > 0


def test_keys_adapters_tools_and_sigterm(checkpoint, tmp_path):
    write_adapter(tmp_path, checkpoint())
    flags = ("--adapters", f"sql={tmp_path}", "--chat_template", TOOL_TEMPLATE, "--served_model_name=tiny")
    with serving(checkpoint(), *flags, LITGEN_API_KEY="secret-key") as server:
        client = server.client
        assert [server.fetch(path)[0] for path in ("/v1/models", "/metrics", "/health")] == [401, 401, 200]
        assert [model.id for model in client.models.list()] == ["tiny", "sql"]
        with LLM(checkpoint(), adapters={"sql": tmp_path}) as llm:
            (expected,) = llm.generate("private words", SamplingParams(temperature=0, max_new_tokens=16, adapter="sql"))
        assert (
            client.completions.create(model="sql", prompt="private words", temperature=0).choices[0].text
            == expected.text
        )

        call = dict(model="tiny", messages=MESSAGES, tools=TOOLS, seed=0, parallel_tool_calls=False)
        for choice, names in (
            ("required", ("feed", "shear")),
            ({"type": "function", "function": {"name": "shear"}}, ["shear"]),
        ):
            (whole,) = client.chat.completions.create(**call, tool_choice=choice).choices
            (made,) = whole.message.tool_calls
            assert whole.finish_reason == "tool_calls" and made.function.name in names and not whole.message.content
            assert follows_the_schema(made.function.arguments)
            chunks = client.chat.completions.create(**call, tool_choice=choice, stream=True)
            assert [c.function.arguments for chunk in chunks for c in chunk.choices[0].delta.tool_calls or ()] == [
                made.function.arguments
            ]
        history = [*MESSAGES, whole.message, {"role": "tool", "tool_call_id": made.id, "content": "done"}]
        assert client.chat.completions.create(**call | {"messages": history}, max_tokens=1).usage.completion_tokens == 1

        stream = client.completions.create(
            model="tiny", prompt="Hi", max_tokens=500, n=64, stream=True, extra_body={"ignore_eos": True}
        )
        next(stream)
        server.process.terminate()
        assert sum(chunk.choices[0].finish_reason == "length" for chunk in stream) == 64
        logs = server.process.stderr.read()
        assert server.process.wait() == 0 and "private words" not in logs and "secret-key" not in logs


def test_requests_that_outlast_the_deadline_are_told():
    endless = dict(model=SMALL, prompt="Hi", max_tokens=8000, temperature=2, extra_body={"ignore_eos": True})
    with serving(SMALL, "--shutdown_seconds=0") as server, ThreadPoolExecutor() as pool:
        whole = pool.submit(server.client.completions.create, **endless)
        stream = server.client.completions.create(**endless, stream=True)
        eventually(lambda: server.metric("running") == 2)
        server.process.terminate()
        with pytest.raises(openai.APIError, match="shutting down"):
            list(stream)
        assert whole.exception().status_code == 503
        assert "Traceback" not in server.process.stderr.read() and server.process.wait() == 0


def test_a_broken_template_is_found_before_loading(checkpoint, capsys):
    assert main(["serve", str(checkpoint()), "--port=0", "--chat_template={% if %}"]) == 1
    assert "cannot be compiled" in capsys.readouterr().err


def test_health_fails_when_a_rank_dies(checkpoint):
    with serving(checkpoint(), "--processes=2") as server:
        (worker,) = psutil.Process(server.process.pid).children()
        worker.kill()
        eventually(lambda: server.fetch("/health")[0] == 503)
        with pytest.raises(openai.InternalServerError, match="Rank 1"):
            server.client.completions.create(model=checkpoint().name, prompt="Hi")


def test_an_open_address_needs_a_key(checkpoint, capsys, monkeypatch):
    monkeypatch.delenv("LITGEN_API_KEY", raising=False)
    assert main(["serve", str(checkpoint()), "--host=0.0.0.0"]) == 1 and "LITGEN_API_KEY" in capsys.readouterr().err
