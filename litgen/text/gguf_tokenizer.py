"""Build the tokenizer that a GGUF file describes, to give the ids that llama.cpp gives."""

from typing import NamedTuple

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from litgen.errors import LitgenError
from litgen.source.gguf.model import GgufModel
from litgen.source.gguf.text import TokenType, read_vocabulary, token_id
from litgen.text.gguf_pre_tokenizers import PRE_TOKENIZERS

_SPACE = "▁"  # as SentencePiece writes it
_ADDED_TYPES = (TokenType.UNKNOWN, TokenType.CONTROL, TokenType.USER_DEFINED)
_MAX_PIECE_LENGTH = 256  # finding a piece's merges takes the square of this
_CURE = "Set tokenizer to the Hub id or folder of the model that it was converted from."


class GgufTokenizer(NamedTuple):
    backend: Tokenizer
    first: str | None  # the token to put before each text
    last: str | None  # and after it


def _stored_merges(model: GgufModel, vocabulary: dict[str, int]) -> list[tuple[str, str]]:
    """Read the merges, leaving out those of tokens that the quantiser lost."""
    if "tokenizer.ggml.merges" not in model.metadata:
        raise LitgenError(f"{model.name} has no tokenizer.ggml.merges. {_CURE}")
    merges = []
    for merge in model.strings("tokenizer.ggml.merges"):
        left, _, right = merge.partition(" ")
        if left in vocabulary and right in vocabulary and left + right in vocabulary:
            merges.append((left, right))
    return merges


def _byte_level(model: GgufModel, vocabulary: dict[str, int]) -> tuple[Tokenizer, bool]:
    """Build GPT-2's kind. Return it, and whether a text has a start token by default."""
    name = model.get("tokenizer.ggml.pre", "default")
    if name == "default":  # llama.cpp then guesses, and warns that the answers will be worse
        raise LitgenError(f"{model.name} does not name its pre-tokenizer, so its token ids are unknown. {_CURE}")
    if name not in PRE_TOKENIZERS:
        raise LitgenError(f"{model.name} has the pre-tokenizer {name!r}, which is not supported. {_CURE}")
    rule = PRE_TOKENIZERS[name]
    backend = Tokenizer(models.BPE(vocabulary, _stored_merges(model, vocabulary), ignore_merges=rule.whole_words))
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in rule.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    backend.decoder = decoders.ByteLevel()
    return backend, rule.adds_start_token


def _merges_by_score(vocabulary: dict[str, int], types: list[float], scores: list[float]) -> list[tuple[str, str]]:
    """List every way to join two pieces into a third. SentencePiece takes the join that makes the best-scored piece.

    Of equal scores it takes the leftmost, so that a run of spaces grows from its start. Here that is the longest.
    """
    pieces = [
        (-scores[index], -len(piece) if not piece.strip(_SPACE) else 0, index, piece)
        for piece, index in vocabulary.items()
        if types[index] in (TokenType.NORMAL, TokenType.USER_DEFINED) and len(piece) <= _MAX_PIECE_LENGTH
    ]
    return [
        (piece[:cut], piece[cut:])
        for *_, piece in sorted(pieces)
        for cut in range(len(piece) - 1, 0, -1)
        if piece[:cut] in vocabulary and piece[cut:] in vocabulary
    ]


def _with_escaped_spaces(
    model: GgufModel, vocabulary: dict[str, int], merges: list[tuple[str, str]], *, has_prefix: bool
) -> Tokenizer:
    """Build SentencePiece's kind, which merges characters and spells an unknown one in bytes."""
    backend = Tokenizer(models.BPE(vocabulary, merges, byte_fallback=True))
    normalising: list[normalizers.Normalizer] = [normalizers.Replace(" ", _SPACE)]
    decoding = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if has_prefix:
        decoding.append(decoders.Strip(content=" ", left=1))
        if model.get("tokenizer.ggml.metaspace.prepend_scheme", "") == "first":
            backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
        else:
            normalising.append(normalizers.Prepend(_SPACE))  # at the start, and after each special token
    backend.normalizer = normalizers.Sequence(normalising)
    backend.decoder = decoders.Sequence(decoding)
    return backend


def _sentencepiece(model: GgufModel, vocabulary: dict[str, int], types: list[float]) -> Tokenizer:
    scores = model.numbers("tokenizer.ggml.scores")
    if len(scores) != len(types):
        raise LitgenError(f"{model.name} has {len(types)} tokens, but the scores of {len(scores)}. {_CURE}")
    merges = _merges_by_score(vocabulary, types, scores)
    has_prefix = model.get("tokenizer.ggml.add_space_prefix", True)
    return _with_escaped_spaces(model, vocabulary, merges, has_prefix=has_prefix)


def _added_tokens(model: GgufModel, tokens: list[str], types: list[float]) -> list[AddedToken]:
    """List the tokens that are matched whole, before the text is split."""
    name = model.get("general.name", "").lower()
    is_phi3 = "phi-3" in name or "phi3" in name  # its tokens swallow the spaces after them, which no key records
    return [
        AddedToken(
            token,
            special=kind != TokenType.USER_DEFINED,
            normalized=False,
            rstrip=is_phi3 and token not in ("<unk>", "<s>", "<|endoftext|>"),
        )
        for token, kind in zip(tokens, types, strict=True)
        if kind in _ADDED_TYPES and token
    ]


def _wrapping_token(model: GgufModel, tokens: list[str], name: str) -> str:
    index = token_id(model, name)
    if index is None or not 0 <= index < len(tokens):
        raise LitgenError(f"{model.name} puts its {name} token in every text, but has no such token. {_CURE}")
    return tokens[index]


def build_gguf_tokenizer(model: GgufModel) -> GgufTokenizer:
    kind = model.get("tokenizer.ggml.model", "none")
    if kind not in ("gpt2", "llama", "gemma4"):
        raise LitgenError(f"{model.name} has a tokenizer of the kind {kind!r}, which is not supported. {_CURE}")
    tokens, types = read_vocabulary(model)
    size = len(tokens)
    while size and types[size - 1] == TokenType.UNUSED:  # the converter pads it to the rows of the embedding
        size -= 1
    # The quantiser cuts a token short at a NUL character. llama.cpp gives such names to those that are then empty.
    vocabulary = {token or f"[EMPTY_{index}]": index for index, token in enumerate(tokens[:size])}
    if not vocabulary or len(vocabulary) < size:
        raise LitgenError(f"The vocabulary of {model.name} is empty, or has a token twice. {_CURE}")

    if kind == "gpt2":
        backend, adds_start_token = _byte_level(model, vocabulary)
    elif kind == "llama":
        backend, adds_start_token = _sentencepiece(model, vocabulary, types), True
    else:
        backend = _with_escaped_spaces(model, vocabulary, _stored_merges(model, vocabulary), has_prefix=False)
        adds_start_token = True
    backend.add_tokens(_added_tokens(model, tokens, types))
    if kind != "gemma4":  # whose early files turn it off by mistake
        adds_start_token = model.get("tokenizer.ggml.add_bos_token", adds_start_token)
    first = _wrapping_token(model, tokens, "bos") if adds_start_token else None
    last = _wrapping_token(model, tokens, "eos") if model.get("tokenizer.ggml.add_eos_token", False) else None
    return GgufTokenizer(backend, first, last)
