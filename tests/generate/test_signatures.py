"""The entry points spell out their options for editors and `help()`. The dataclasses define them."""

import inspect
from dataclasses import fields

import pytest

from litgen import LLM, LitgenError, sequential
from litgen.options import (
    LLM_OPTIONS,
    AdapterOptions,
    ContextOptions,
    EngineOptions,
    LLMOptions,
    LoadOptions,
    SaveOptions,
)


def defaults_of(*groups):
    return {field.name: field.default for group in groups for field in fields(group)}


def keyword_defaults(function):
    parameters = inspect.signature(function).parameters.values()
    return {parameter.name: parameter.default for parameter in parameters if parameter.kind is parameter.KEYWORD_ONLY}


def test_llm_takes_every_option():
    assert keyword_defaults(LLM) == defaults_of(*LLM_OPTIONS)


def test_from_model_takes_the_options_that_do_not_concern_loading():
    expected = defaults_of(AdapterOptions, ContextOptions, EngineOptions) | {"chat_template": None}
    assert keyword_defaults(LLM.from_model) == expected


def test_save_takes_the_save_options():
    assert keyword_defaults(LLM.save) == defaults_of(SaveOptions)


def test_sequential_takes_the_load_options():
    expected = defaults_of(LoadOptions) | {"checkpoint": None}
    del expected["devices"]  # it is positional, as in LitGPT
    assert keyword_defaults(sequential) == expected


def test_options_reach_another_process_whole(tmp_path):
    options = LLMOptions.from_dict({"quantize": "int8", "adapters": {"a": tmp_path}, "speculate": False})
    expected = LLMOptions.from_dict({"quantize": "int8", "adapters": {"a": str(tmp_path)}, "speculate": False})
    assert LLMOptions.from_dict(options.to_json()) == expected != LLMOptions()


def test_an_unknown_name_is_not_passed_over():
    with pytest.raises(LitgenError, match="Did you mean quantize"):
        LLMOptions.from_dict({"quantise": "int8"})
