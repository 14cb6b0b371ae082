import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from litgen import Tokenizer
from litgen.text.stream import TextStream
from tests.support.tiny import SMALL


def streamed(decode, tokens, stop=(), prompt=()):
    stream = TextStream(decode, prompt, stop)
    stopped = any(stream.push(token) for token in tokens) or stream.finish()
    return stream.pieces, stopped


@pytest.fixture(scope="module")
def tokenizer():
    return Tokenizer(SMALL)


def test_pieces_are_whole_characters(tokenizer):
    pieces, _ = streamed(tokenizer.decode, tokenizer.encode("naïve 🦙 漢字"))
    assert "".join(pieces) == "naïve 🦙 漢字" and len(pieces) > 3


@given(st.lists(st.integers(0, 400), max_size=40))
def test_any_tokens_join_to_the_unstreamed_text(tokenizer, tokens):
    assert "".join(streamed(tokenizer.decode, tokens)[0]) == tokenizer.decode(tokens)


def test_metaspace_keeps_the_space_after_the_prompt():
    words = ["▁Hello", "▁big", "▁", "world", "<0xE6>", "<0xBC>", "<0xA2>"]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({word: i for i, word in enumerate(words)}, []))
    steps = tokenizers.decoders
    tokenizer.decoder = steps.Sequence(
        [steps.Replace("▁", " "), steps.ByteFallback(), steps.Fuse(), steps.Strip(" ", 1)]
    )
    assert "".join(streamed(tokenizer.decode, [1, 2, 3, 4, 5, 6] * 4, prompt=[0])[0]) == " big world漢" * 4


@pytest.mark.parametrize(
    ("stop", "text", "stopped"),
    [(["ick bro"], "The qu", True), (["fox!"], "The quick brown fox", False), (["own", "k b"], "The quic", True)],
)
def test_stop_strings(tokenizer, stop, text, stopped):
    pieces, found = streamed(tokenizer.decode, tokenizer.encode("The quick brown fox"), stop)
    assert ("".join(pieces), found) == (text, stopped)
