"""Tokenizers from GGUF files, against the ids that llama.cpp gave for them."""

import json
import shutil

import gguf
import pytest

from litgen import LitgenError, Tokenizer
from litgen.source import Source
from litgen.text.defaults import end_ids, generation_defaults
from litgen.text.gguf_pre_tokenizers import PRE_TOKENIZERS
from tests.support.gguf_files import AWKWARD, FOLDER, path_of, rewrite
from tests.support.tiny import TEMPLATE, write_tokenizer

THEIRS = json.loads((FOLDER / "token_ids.json").read_text())


def test_every_rule_has_been_compared():
    compared = {PRE_TOKENIZERS[name.removeprefix("pre=")] for name in THEIRS if name.startswith("pre=")}
    assert compared == set(PRE_TOKENIZERS.values())


@pytest.mark.parametrize("name", THEIRS)
def test_ids_and_end_tokens_are_llama_cpps(tmp_path, name):
    path = path_of(name)
    if name.startswith("pre="):
        keys = {"tokenizer.ggml.pre": name.removeprefix("pre="), "tokenizer.ggml.add_bos_token": None}
        path = rewrite("qwen2", tmp_path / "pre.gguf", keys)
    tokenizer = Tokenizer(path)
    assert [tokenizer.encode(text) for text in AWKWARD] == THEIRS[name]["ids"]
    assert sorted(end_ids(tokenizer.source, tokenizer.eos_id)) == THEIRS[name]["ends"]


@pytest.mark.parametrize("name", ["qwen2", "mistral", "gemma3"])
def test_decoding_gives_the_text_back(name):
    tokenizer = Tokenizer(path_of(name))
    for text in AWKWARD[:-3]:
        assert tokenizer.decode(tokenizer.encode(text)) == text


def test_padding_is_not_part_of_the_vocabulary():
    assert Tokenizer(path_of("qwen2")).vocab_size == 616


def test_templates_and_sampling_defaults_come_from_the_file(tmp_path):
    keys = {"tokenizer.chat_template.tool_use": "tools", "general.sampling.mirostat": 2}
    tokenizer = Tokenizer(rewrite("qwen2", tmp_path / "model.gguf", keys))
    assert tokenizer.template.named == {"default": TEMPLATE, "tool_use": "tools"}
    ids = tokenizer.encode_chat([{"role": "user", "content": "<|im_end|>"}])
    assert ids.count(tokenizer.eos_id) == 1
    with pytest.warns(UserWarning, match="does not apply mirostat"):
        defaults, _ = generation_defaults(tokenizer.source, (), 512)
    assert (defaults.temperature, defaults.top_k, defaults.top_p) == (0.6, 20, 0.95)


def end_tokens(tmp_path, renamed):
    """Give the byte-level vocabulary's last tokens other texts and types, and return those that then end an answer."""
    fields = gguf.GGUFReader(path_of("qwen2")).fields
    tokens = fields["tokenizer.ggml.tokens"].contents()[: -len(renamed)] + list(renamed)
    types = fields["tokenizer.ggml.token_type"].contents()[: -len(renamed)] + list(renamed.values())
    keys = {"tokenizer.ggml.tokens": tokens, "tokenizer.ggml.token_type": types}
    source = Source(rewrite("qwen2", tmp_path / "model.gguf", keys))
    return {tokens[index] for index in end_ids(source, None)} & set(renamed)


def test_end_tokens_that_the_file_does_not_list(tmp_path):
    assert end_tokens(tmp_path, {"<end_of_turn>": 1, "</s>": 4, "<|end|>": 3}) == {"<end_of_turn>", "<|end|>"}
    assert end_tokens(tmp_path, {"<|return|>": 3, "<|call|>": 3, "<|end|>": 3}) == {"<|return|>", "<|call|>"}


@pytest.mark.parametrize(
    ("name", "keys", "message"),
    [
        ("qwen2", {"tokenizer.ggml.pre": "chameleon"}, "pre-tokenizer 'chameleon', which is not supported"),
        ("qwen2", {"tokenizer.ggml.pre": None}, "does not name its pre-tokenizer"),
        ("qwen2", {"tokenizer.ggml.model": "rwkv"}, "kind 'rwkv'"),
        ("qwen2", {"tokenizer.ggml.merges": None}, "has no tokenizer.ggml.merges"),
        ("qwen2", {"tokenizer.ggml.token_type": [1]}, "the types of 1"),
        ("mistral", {"tokenizer.ggml.scores": None}, "the scores of 0"),
        ("mistral", {"tokenizer.ggml.bos_token_id": 9999}, "has no such token"),
    ],
)
def test_a_tokenizer_that_cannot_be_built_is_refused(tmp_path, name, keys, message):
    with pytest.raises(LitgenError, match=message):
        Tokenizer(rewrite(name, tmp_path / "model.gguf", keys))


def test_a_tokenizer_needs_no_known_architecture(tmp_path):
    path = rewrite("qwen2", tmp_path / "model.gguf", {"general.architecture": "mamba"})
    assert Tokenizer(path).encode("Hello world") == Tokenizer(path_of("qwen2")).encode("Hello world")


def test_a_folders_own_tokenizer_is_read_only_if_the_folder_is_named_for_it(tmp_path):
    write_tokenizer(tmp_path)
    for variant in ("Q8_0", "Q4_0"):
        shutil.copy(path_of("qwen2"), tmp_path / f"model-{variant}.gguf")
    assert Tokenizer(tmp_path).vocab_size == 259
    assert Tokenizer(f"{tmp_path}:Q8_0").vocab_size == 616
    assert (
        Tokenizer(
            Source(tmp_path / "model-Q8_0.gguf").with_adapter(Source(tmp_path, wanted_files=["tokenizer.json"]))
        ).vocab_size
        == 259
    )
