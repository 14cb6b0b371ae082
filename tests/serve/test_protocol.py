"""Request bodies are taken as they are meant, or refused with the name of the field."""

import pytest

from litgen.serve.errors import ApiError
from litgen.serve.protocol import ChatCompletionRequest, CompletionRequest


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({"stream": "false"}, "stream"),
        ({"stream": 1}, "stream"),
        ({"n": True}, "n"),
        ({"max_tokens": "9"}, "max_tokens"),
        ({"max_tokens": 9.5}, "max_tokens"),
        ({"temperature": True}, "temperature"),
        ({"temperature": "0.5"}, "temperature"),
        ({"stop": ["a", 5]}, "stop"),
        ({"model": 5}, "model"),
        ({"best_of": 2}, "best_of"),
        ({"suffix": "end"}, "suffix"),
        ({"modalities": ["audio"]}, "modalities"),
        ({"prediction": {}}, "prediction"),
        ({"stream_options": []}, "stream_options"),
        ({"stream_options": {"include_usage": 1}}, "stream_options.include_usage"),
        ({"response_format": {"type": "text", "json_schema": {}}}, "response_format.json_schema"),
    ],
    ids=str,
)
@pytest.mark.parametrize("model", [CompletionRequest, ChatCompletionRequest])
def test_a_bad_field_is_named(model, body, param):
    with pytest.raises(ApiError, match=param) as caught:
        model.from_json(body)
    assert caught.value.status == 400
    assert caught.value.to_json()["error"]["param"] == param


@pytest.mark.parametrize(("model", "logprobs"), [(CompletionRequest, True), (ChatCompletionRequest, 1)])
def test_logprobs_has_a_different_type_on_each_endpoint(model, logprobs):
    with pytest.raises(ApiError, match="logprobs cannot be"):
        model.from_json({"logprobs": logprobs})


def test_nulls_and_bookkeeping_change_nothing():
    body = dict.fromkeys([*ChatCompletionRequest.model_fields, "reasoning_effort"])
    body |= {"user": "me", "store": False, "stream_options": {"include_usage": None, "include_obfuscation": False}}
    assert ChatCompletionRequest.from_json(body).model_dump() == ChatCompletionRequest().model_dump()


def test_values_that_ask_for_nothing_unsupported_are_taken():
    body = {"n": 2, "best_of": 2, "logit_bias": {}, "suffix": "", "max_tokens": 9.0, "max_completion_tokens": 9}
    assert CompletionRequest.from_json(body).max_tokens == 9
