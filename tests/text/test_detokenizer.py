"""The streamed text against what the `tokenizers` library decodes from all the tokens at once."""

import random

import pytest
import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors, trainers

from litgen import Tokenizer
from litgen.text.detokenizer import IncrementalDetokenizer
from litgen.text.offsets import prompt_offsets
from tests.support.tiny import edit_json, write_tokenizer

WORDS = ["a", "The", " quick", " brown", " fox", " ", "  ", "\n", ".", " naïve", "😀", "🦙", "漢", "字", "<|turn|>"]
CORPUS = ["The quick brown fox.  a naïve fox", "a quick   fox."] * 4
SPECIAL = ["<unk>", "<s>", "<|turn|>"]


def byte_level():
    tokenizer = tokenizers.Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.post_processor = processors.ByteLevel(trim_offsets=True)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=290, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator([*CORPUS, "😀漢字 😀🦙" * 9], trainer)  # so that tokens straddle characters
    return tokenizer


def byte_fallback():
    """As in Llama 2 and Mistral, where a newline is a byte token."""
    pieces = [*(f"<0x{byte:02X}>" for byte in range(256)), *"▁aThequickbrownfx.", "▁▁", "▁f", "▁fo", "▁fox"]
    vocabulary = {piece: index for index, piece in enumerate(dict.fromkeys(["<s>", *pieces]))}
    merges = [("▁", "f"), ("▁f", "o"), ("▁fo", "x"), ("▁", "▁")]
    tokenizer = tokenizers.Tokenizer(models.BPE(vocabulary, merges, byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    return tokenizer


def metaspace():
    tokenizer = tokenizers.Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    tokenizer.decoder = decoders.Metaspace()
    tokenizer.train_from_iterator([*CORPUS, "\n😀🦙漢字"], trainers.BpeTrainer(vocab_size=45, show_progress=False))
    return tokenizer


@pytest.fixture(scope="module", params=[byte_level, byte_fallback, metaspace])
def tokenizer(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    made = request.param()
    made.add_special_tokens(SPECIAL)
    made.save(str(folder / "tokenizer.json"))
    return Tokenizer(folder)


def detokenize(tokenizer, tokens, prompt=(), stop=()):
    detokenizer = IncrementalDetokenizer(tokenizer, prompt, stop)
    stopped = any(map(detokenizer.push, tokens)) or detokenizer.finish()
    return "".join(detokenizer.pieces), stopped, detokenizer.offsets


def ids_of(tokenizer, text):
    return tokenizer.encode(text, add_special_tokens=False)


def random_text(draw):
    return "".join(draw.choices(WORDS, k=draw.randint(1, 12)))


def random_tokens(tokenizer, draw):
    """Those of a text, with some dropped and some put in that are stray bytes, special or past the vocabulary."""
    tokens = ids_of(tokenizer, random_text(draw))[draw.randint(0, 1) :]
    for _ in range(draw.choice([0, 0, 1, 9])):
        at = draw.randint(0, len(tokens))
        tokens[at : at + draw.randint(0, 1)] = [draw.randrange(tokenizer.vocab_size + 3)]
    return tokens


def test_any_tokens_give_their_decoded_text(tokenizer):
    draw = random.Random(0)
    for _ in range(600):
        tokens = random_tokens(tokenizer, draw)
        text, _, offsets = detokenize(tokenizer, tokens)
        assert text == tokenizer.decode(tokens), tokens
        assert len(offsets) == len(tokens)
        assert offsets == sorted(offsets) and all(offset <= len(text) for offset in offsets)


def test_any_tokens_continue_a_prompt_as_they_would_a_plain_word(tokenizer):
    draw = random.Random(1)
    word = ids_of(tokenizer, "a")
    for _ in range(600):
        prompt = tokenizer.encode("a" + random_text(draw))
        tokens = random_tokens(tokenizer, draw)
        assert "a" + detokenize(tokenizer, tokens, prompt)[0] == tokenizer.decode(word + tokens), (prompt, tokens)


def test_a_text_may_be_cut_into_prompt_and_output_at_any_token(tokenizer):
    draw = random.Random(2)
    for _ in range(100):
        tokens = tokenizer.encode(random_text(draw))
        whole = tokenizer.decode(tokens)
        done = ""  # the prompt's whole characters
        for cut in range(len(tokens)):
            done = max(done, tokenizer.decode(tokens[:cut]).rstrip("\ufffd"), key=len)
            assert done + detokenize(tokenizer, tokens[cut:], tokens[:cut])[0] == whole, (tokens, cut)


def test_each_offset_is_the_end_of_the_whole_characters_before_it(tokenizer):
    draw = random.Random(3)
    for _ in range(100):
        tokens = ids_of(tokenizer, random_text(draw))
        lengths = [len(tokenizer.decode(tokens[:cut]).rstrip("\ufffd")) for cut in range(len(tokens))]
        assert detokenize(tokenizer, tokens)[2] == [max(lengths[: cut + 1]) for cut in range(len(tokens))], tokens


def test_the_text_ends_at_the_first_stop_string_to_be_completed(tokenizer):
    draw = random.Random(4)
    for _ in range(400):
        tokens = ids_of(tokenizer, random_text(draw))
        whole = tokenizer.decode(tokens)
        stop = [(whole + "?")[draw.randint(0, len(whole)) :][: draw.randint(1, 6)] for _ in range(2)]
        matches = [(whole.find(text) + len(text), whole.find(text)) for text in stop if text in whole]
        expected = (whole[: min(matches)[1]], True) if matches else (whole, False)
        assert detokenize(tokenizer, tokens, stop=stop)[:2] == expected, (tokens, stop)


@pytest.mark.parametrize(
    ("stop", "expected"),
    [
        ("<|turn|>", ("fox.\n", True)),
        (".\n<|turn|>", ("fox", True)),
        ("<|turn|>a", ("fox.\n", True)),
        ("\na", ("fox.", True)),
        ("<|turn|>x", ("fox.\na.", False)),
        ("turn", ("fox.\na.", False)),
    ],
)
def test_a_stop_string_sees_the_special_tokens_that_it_spells_out(tokenizer, stop, expected):
    tokens = [*ids_of(tokenizer, "fox.\n"), *map(tokenizer.token_to_id, ["<s>", "<|turn|>", "a", "."])]
    assert detokenize(tokenizer, tokens, stop=[stop])[:2] == expected


def test_text_is_delivered_and_stopped_without_delay(tokenizer):
    detokenizer = IncrementalDetokenizer(tokenizer, stop=["\n"])
    assert not any(map(detokenizer.push, ids_of(tokenizer, "a 🦙 fox")))
    assert "".join(detokenizer.pieces) == "a 🦙 fox"
    assert detokenizer.push(ids_of(tokenizer, "a\n")[-1])


def test_newlines_after_an_emoji_and_a_newline(tokenizer):
    prompt = tokenizer.encode("a😀\n")
    assert detokenize(tokenizer, prompt[-1:] * 3, prompt)[0] == "\n\n\n"


def test_a_prompts_offsets_point_at_its_tokens(tokenizer):
    draw = random.Random(5)
    for _ in range(100):
        text = "a" + random_text(draw)
        tokens = tokenizer.encode(text)
        for prompt, echo in ((text, text), (tokens, tokenizer.decode(tokens, skip_special_tokens=False))):
            for token, offset in zip(tokens, prompt_offsets(tokenizer, prompt), strict=True):
                spelling = tokenizer.token_text(token).strip(" ")  # a dummy space is in no text
                assert offset <= len(echo)
                if "\ufffd" not in spelling and spelling != "<s>":
                    assert echo[offset:].lstrip(" ").startswith(spelling), (prompt, token)


def test_a_prompts_offsets_where_special_tokens_are_read_as_text(tmp_path):
    write_tokenizer(tmp_path)
    edit_json(tmp_path / "tokenizer_config.json", split_special_tokens=True)
    assert prompt_offsets(Tokenizer(tmp_path), "a<|start|>") == list(range(10))
