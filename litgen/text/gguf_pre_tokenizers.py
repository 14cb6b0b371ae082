"""How each byte-level vocabulary splits text into words. A GGUF file has only the name of its rule."""

from typing import NamedTuple


class PreTokenizer(NamedTuple):
    patterns: tuple[str, ...]  # each splits the pieces that those before it left
    whole_words: bool = False  # a word that is in the vocabulary is one token, whatever the merges say
    adds_start_token: bool = False  # unless the file says


_CONTRACTIONS = "'s|'t|'re|'ve|'m|'ll|'d"
_BEFORE_WORD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_DIGIT = r"\p{N}"
_THREE_DIGITS = r"\p{N}{1,3}"
_GPT2 = _CONTRACTIONS + r"| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)"


def _like_gpt4(numbers: str, letters: str = r"\p{L}") -> str:
    return rf"(?i:{_CONTRACTIONS})|{_BEFORE_WORD}[{letters}]+|{numbers}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_SPACES}"


def _by_case(numbers: str, ending: str = "") -> str:
    """Start a new word at each capital. In llama.cpp only ASCII's letters have a case here."""
    upper = r"[\p{L}\p{M}&&[^a-z]]"
    lower = r"[\p{L}\p{M}&&[^A-Z]]"
    words = f"{_BEFORE_WORD}{upper}*{lower}+{ending}|{_BEFORE_WORD}{upper}+{lower}*{ending}"
    return rf"{words}|{numbers}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


_LLAMA3 = _like_gpt4(_THREE_DIGITS)
_QWEN35 = _like_gpt4(_DIGIT, letters=r"\p{L}\p{M}")
_HAN_AND_KANA = "[\u4e00-\u9fa5\u3040-\u30ff]+"
_DEEPSEEK3 = r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + _SPACES
_DEEPSEEK_CODER = (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[\u0800-\u9fa5\uac00-\ud7ff&&[^\\s]]+", _DIGIT)
_BLOOM = " ?[^(\\s|.,!?\u2026\u3002\uff0c\u3001\u0964\u06d4\u060c)]+"

_NAMES = {
    PreTokenizer((_GPT2,)): ("gpt-2", "phi-2", "mpt", "olmo", "jais", "gigachat", "a.x-4.0", "mellum", "trillion"),
    PreTokenizer((_DIGIT, _GPT2)): ("smollm", "starcoder", "refact", "command-r", "codeshell", "exaone", "minerva-7b"),
    PreTokenizer((r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}")): ("falcon",),
    PreTokenizer((_BLOOM,)): ("bloom", "poro-chat", "gpt3-finnish"),
    PreTokenizer((_BLOOM, _DIGIT)): ("viking",),
    PreTokenizer((_LLAMA3,)): ("dbrx", "smaug-bpe", "chatglm-bpe"),
    PreTokenizer((_LLAMA3,), whole_words=True): ("glm4", "glm5"),
    PreTokenizer((_LLAMA3,), whole_words=True, adds_start_token=True): (
        "llama-bpe", "llama3", "llama-v3", "falcon3", "midm-2.0",
    ),
    PreTokenizer((_like_gpt4(_DIGIT),)): ("qwen2", "deepseek-r1-qwen", "megrez", "kormo", "stablelm2"),
    PreTokenizer((_QWEN35,)): ("qwen35",),
    PreTokenizer((_by_case(_DIGIT),), whole_words=True, adds_start_token=True): ("tekken", "pixtral"),
    PreTokenizer((_by_case(_THREE_DIGITS, f"(?i:{_CONTRACTIONS})?"),)): ("gpt-4o", "llama4", "minimax-m2"),
    PreTokenizer((_THREE_DIGITS, _HAN_AND_KANA, _DEEPSEEK3)): ("deepseek-v3",),
    PreTokenizer(_DEEPSEEK_CODER): ("deepseek-coder",),
}  # fmt: skip
PRE_TOKENIZERS = {name: rule for rule, names in _NAMES.items() for name in names}  # by `tokenizer.ggml.pre`
