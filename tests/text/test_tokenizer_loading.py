"""Folders of tokenizer files, read beside `AutoTokenizer`, and again after litgen has saved them."""

import io
import json
import pickle
import subprocess
import sys
from functools import cache

import pytest
import sentencepiece
import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers import AutoTokenizer

from litgen import LLM, LitgenError, SamplingParams, Tokenizer
from litgen.text.tokenizer_saving import save_tokenizer
from tests.support.tiny import edit_json, write_checkpoint

CORPUS = ["llamas eat grass and hay in 2024", "the user isn't in the hills", "alpacas live in herds"] * 9
TEXTS = ["llamas eat", " hay  in 2024\n\n🦙 isn't", "</s>user <s> hay", "a<|endoftext|> b<x>c <y> d<z>", "<bos>a<eos>"]
SPECIAL = {"special": True, "normalized": False, "lstrip": False, "rstrip": False, "single_word": False}
PLAIN = SPECIAL | {"special": False}


def byte_level():
    backend = tokenizers.Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    special = ["<|endoftext|>", "<|padding|>"]
    trainer = trainers.BpeTrainer(vocab_size=290, special_tokens=special, initial_alphabet=alphabet)
    backend.train_from_iterator(CORPUS, trainer)
    return backend


def llama_style():
    """A tokenizer with the steps of Llama 2's file."""
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁aehlmrstuy", "▁h", "▁u", "▁l"]
    merges = [("▁", "h"), ("▁", "u"), ("▁", "l")]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    backend = tokenizers.Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True))
    backend.add_special_tokens(pieces[:3])
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", left=1)]
    backend.decoder = decoders.Sequence(steps)
    return backend


@cache
def sentencepiece_model():
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS), model_writer=model, vocab_size=300, model_type="bpe", byte_fallback=True,
        minloglevel=2, normalization_rule_name="identity", num_threads=1,
    )  # fmt: skip
    return model.getvalue()


def write_json(folder, **files):
    for name, settings in files.items():
        (folder / f"{name}.json").write_text(json.dumps(settings))


def assert_reads_like_transformers(folder):
    theirs = AutoTokenizer.from_pretrained(folder)
    ours = Tokenizer(folder)
    saved = folder / "saved"
    saved.mkdir()
    save_tokenizer(ours, saved)
    for tokenizer in (ours, Tokenizer(saved), pickle.loads(pickle.dumps(ours))):
        assert tokenizer.named_tokens == theirs.special_tokens_map
        assert (tokenizer.eos_id, tokenizer.vocab_size) == (theirs.eos_token_id, len(theirs))
        for text in TEXTS:
            ids = theirs.encode(text)
            assert tokenizer.encode(text) == ids, text
            assert tokenizer.decode(ids) == theirs.decode(ids, skip_special_tokens=True), text


DECLARATIONS = {
    "added_tokens_decoder": {
        "tokenizer_config": {
            "added_tokens_decoder": {290: {"content": "<x>"} | SPECIAL, 291: {"content": "<y>"} | PLAIN}
        }
    },
    "a gap in the ids": {"tokenizer_config": {"added_tokens_decoder": {295: {"content": "<x>"} | SPECIAL}}},
    "flags that differ": {
        "tokenizer_config": {"added_tokens_decoder": {0: {"content": "<|endoftext|>"} | SPECIAL | {"rstrip": True}}}
    },
    "added_tokens.json": {"added_tokens": {"<y>": 291, "<x>": 290}, "special_tokens_map": {"eos_token": "<y>"}},
    "named tokens": {"tokenizer_config": {"pad_token": "<x>", "image_token": "<z>", "eos_token": "<y>"}},
    "additional": {"tokenizer_config": {"additional_special_tokens": ["<y>", "<x>"]}},
    "additional in the map": {"special_tokens_map": {"additional_special_tokens": ["<y>", "<x>"]}},
    "extra as a list": {"tokenizer_config": {"extra_special_tokens": ["<y>"]}},
    "extra by name": {"tokenizer_config": {"extra_special_tokens": {"boi_token": "<y>"}}},
    "the map wins": {
        "tokenizer_config": {"eos_token": "<x>"},
        "special_tokens_map": {"eos_token": {"content": "<y>", "lstrip": True, "normalized": False}},
    },
    "the decoder supersedes older files": {
        "tokenizer_config": {"eos_token": "<x>", "added_tokens_decoder": {}},
        "special_tokens_map": {"eos_token": "<y>"},
        "added_tokens": {"<z>": 290},
    },
    "a plain token as the end": {
        "tokenizer_config": {"eos_token": "<x>", "added_tokens_decoder": {290: {"content": "<x>"} | PLAIN}}
    },
    "split_special_tokens": {"tokenizer_config": {"split_special_tokens": True}},
    "add_bos_token beside the file": {"tokenizer_config": {"add_bos_token": True, "bos_token": "<|endoftext|>"}},
    "a class's defaults": {"tokenizer_config": {"tokenizer_class": "GPT2TokenizerFast"}},
    "a null cancels a default": {"tokenizer_config": {"tokenizer_class": "GPT2Tokenizer", "bos_token": None}},
    "a model type's class": {"config": {"model_type": "gpt_neox"}},
    "add_prefix_space": {"tokenizer_config": {"tokenizer_class": "GPT2Tokenizer", "add_prefix_space": True}},
    "Llama's class on bytes": {"tokenizer_config": {"tokenizer_class": "LlamaTokenizerFast", "legacy": False}},
}  # fmt: skip


@pytest.mark.parametrize("files", DECLARATIONS.values(), ids=DECLARATIONS)
def test_tokens_declared_beside_tokenizer_json(tmp_path, files):
    byte_level().save(str(tmp_path / "tokenizer.json"))
    write_json(tmp_path, **{"config": {"model_type": "llama"}} | files)
    assert_reads_like_transformers(tmp_path)


@pytest.mark.parametrize("model_type", ["llama", "mistral", "phi3"])
@pytest.mark.parametrize("settings", [{}, {"legacy": False}, {"legacy": True}, {"add_prefix_space": False}], ids=str)
def test_the_dummy_space_of_llamas_class(tmp_path, model_type, settings):
    llama_style().save(str(tmp_path / "tokenizer.json"))
    settings = settings | {"tokenizer_class": "LlamaTokenizer"}
    write_json(tmp_path, tokenizer_config=settings, config={"model_type": model_type})
    assert_reads_like_transformers(tmp_path)


def test_a_files_own_splitting_rules_outlast_its_class(tmp_path):
    backend = byte_level()
    backend.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Digits(True), backend.pre_tokenizer])
    backend.save(str(tmp_path / "tokenizer.json"))
    write_json(tmp_path, tokenizer_config={"tokenizer_class": "GPT2Tokenizer"})
    assert Tokenizer(tmp_path).encode("in 2024") == backend.encode("in 2024").ids


def test_add_prefix_space_reaches_into_a_sequence_of_steps(tmp_path):
    backend = byte_level()
    backend.pre_tokenizer = pre_tokenizers.Sequence([backend.pre_tokenizer])
    backend.save(str(tmp_path / "tokenizer.json"))
    write_json(tmp_path, tokenizer_config={"tokenizer_class": "GPT2Tokenizer", "add_prefix_space": True})
    assert_reads_like_transformers(tmp_path)


@pytest.mark.parametrize("model_type", ["llama", "mistral"])
def test_only_a_sentencepiece_model(tmp_path, model_type):
    (tmp_path / "tokenizer.model").write_bytes(sentencepiece_model())
    settings = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True}
    write_json(tmp_path, tokenizer_config=settings, added_tokens={"<x>": 300}, config={"model_type": model_type})
    assert_reads_like_transformers(tmp_path)


@pytest.mark.parametrize(
    "files",
    [
        {"tokenizer_config": {"tokenizer_class": "Qwen2Tokenizer"}},
        {"config": {"model_type": "qwen2"}, "added_tokens": {"<x>": 290}},
        {"config": {"model_type": "opt"}, "added_tokens": {"<x>": 290}, "tokenizer_config": {"add_eos_token": True}},
    ],
    ids=["Qwen's class", "Qwen's model type", "OPT"],
)
def test_only_a_vocabulary_and_merges(tmp_path, files):
    byte_level().model.save(str(tmp_path))
    write_json(tmp_path, **files)
    assert_reads_like_transformers(tmp_path)


def test_a_conversion_names_the_extra_that_it_needs(tmp_path, monkeypatch):
    (tmp_path / "tokenizer.model").write_bytes(sentencepiece_model())
    monkeypatch.setitem(sys.modules, "sentencepiece", None)
    with pytest.raises(LitgenError, match=r"tokenizer\.model needs the transformers extra"):
        Tokenizer(tmp_path)


def test_a_damaged_sentencepiece_model_is_an_error(tmp_path):
    (tmp_path / "tokenizer.model").write_bytes(b"\xff damaged")
    write_json(tmp_path, tokenizer_config={"tokenizer_class": "LlamaTokenizer"})
    with pytest.raises(LitgenError, match="tokenizer files"):
        Tokenizer(tmp_path)


def test_tokenizer_json_loads_without_transformers_or_torch(tmp_path):
    llama_style().save(str(tmp_path / "tokenizer.json"))
    write_json(tmp_path, tokenizer_config={"tokenizer_class": "LlamaTokenizer"})
    code = "import sys, litgen; litgen.Tokenizer(sys.argv[1]); assert not {'torch', 'transformers'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code, tmp_path], check=True)


def test_a_token_that_only_the_config_lists_can_be_drawn(tmp_path):
    write_checkpoint(tmp_path, "llama", vocab_size=272)
    edit_json(tmp_path / "tokenizer_config.json", added_tokens_decoder={259: {"content": "<x>"} | PLAIN})
    edit_json(tmp_path / "generation_config.json", suppress_tokens=list(range(259)))
    with LLM(tmp_path) as llm:
        assert llm.generate("a", SamplingParams(temperature=0, max_new_tokens=2))[0].text == "<x><x>"


def test_a_converted_tokenizer_guides_json_and_is_saved_whole(tmp_path, monkeypatch):
    folder = write_checkpoint(tmp_path / "model", "llama", vocab_size=304)
    (folder / "tokenizer.json").unlink()
    (folder / "tokenizer.model").write_bytes(sentencepiece_model())
    write_json(folder, tokenizer_config={"tokenizer_class": "LlamaTokenizer", "add_bos_token": True})
    expected = AutoTokenizer.from_pretrained(folder)(TEXTS)["input_ids"]
    with LLM(folder) as llm:
        (result,) = llm.generate("a", SamplingParams(json_schema={"const": "eat hay"}))
        assert json.loads(result.text) == "eat hay"
        llm.save(tmp_path / "saved")
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert list(map(Tokenizer(tmp_path / "saved").encode, TEXTS)) == expected


def test_saving_over_a_checkpoint_spares_a_users_tokenizer_file(checkpoint, tmp_path):
    with LLM(checkpoint()) as llm:
        llm.save(tmp_path / "saved")
        (tmp_path / "saved" / "tokenizer.model").write_bytes(b"mine")
        with pytest.raises(LitgenError, match=r"would lose tokenizer\.model"):
            llm.save(tmp_path / "saved", overwrite=True)
