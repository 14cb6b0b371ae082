"""What a GGUF file says about text: its special tokens, end tokens, chat templates and sampling defaults."""

from enum import IntEnum

from litgen.errors import LitgenError
from litgen.source.gguf.model import GgufModel
from litgen.source.reading import Settings

_NAMED_TOKENS = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
_SENTENCEPIECE_IDS = {"unknown": 0, "bos": 1, "eos": 2}  # unless the file gives others
# A file records one end token, and at most two more, where its model may have had several. llama.cpp knows the others
# by their text.
_END_TOKENS = frozenset({
    "<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|end|>", "<|return|>",
    "<|call|>", "<end_of_turn>", "<end_of_utterance>", "<eos>", "<turn|>", "<|tool_response>", "<EOT>", "[EOT]",
    "[EOS]", "<\uff5cend▁of▁sentence\uff5c>", "[e~[",
})  # fmt: skip
_SAMPLING = {"temperature": "temp", "top_p": "top_p", "min_p": "min_p", "repetition_penalty": "penalty_repeat"}


class TokenType(IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


def token_id(model: GgufModel, name: str) -> int | None:
    """Return the id of the token that the file calls `name`, such as "bos"."""
    index = model.find(f"tokenizer.ggml.{name}_token_id", int)
    if index is None and model.get("tokenizer.ggml.model", "") == "llama":
        return _SENTENCEPIECE_IDS.get(name)
    return index


def _end_tokens_by_text(tokens: list[str], types: list[float]) -> list[int]:
    ends = {token: index for index, token in enumerate(tokens) if token in _END_TOKENS or token == "</s>"}
    if "</s>" in ends and types[ends["</s>"]] != TokenType.CONTROL:  # in Qwen and Gemma it is only HTML
        del ends["</s>"]
    if "<|return|>" in ends and "<|call|>" in ends:  # in gpt-oss, this one ends each of a turn's several messages
        ends.pop("<|end|>", None)
    return list(ends.values())


def read_vocabulary(model: GgufModel) -> tuple[list[str], list[float]]:
    """Return each token's text and `TokenType`. An end token is a control token, whatever the converter made it."""
    tokens = model.strings("tokenizer.ggml.tokens")
    types = model.numbers("tokenizer.ggml.token_type") or [TokenType.NORMAL] * len(tokens)
    if len(types) != len(tokens):
        raise LitgenError(f"{model.name} has {len(tokens)} tokens, but the types of {len(types)}.")
    for index in _end_tokens_by_text(tokens, types):
        types[index] = TokenType.CONTROL
    return tokens, types


def tokenizer_config(model: GgufModel) -> Settings:
    """Return the model's `tokenizer_config.json`."""
    tokens = model.strings("tokenizer.ggml.tokens")
    ids = {name: token_id(model, theirs) for name, theirs in _NAMED_TOKENS.items()}
    return {name: tokens[index] for name, index in ids.items() if index is not None and 0 <= index < len(tokens)}


def chat_templates(model: GgufModel) -> Settings:
    """Return the model's `chat_template.json`."""
    prefix = "tokenizer.chat_template"
    keys = [key for key in model.metadata if key == prefix or key.startswith(f"{prefix}.")]
    return {"chat_template": {key[len(prefix) + 1 :] or "default": model.require(key, str) for key in keys}}


def generation_config(model: GgufModel) -> Settings:
    """Return the model's `generation_config.json`."""
    tokens, types = read_vocabulary(model)
    named = (token_id(model, name) for name in ("eos", "eot", "eom"))
    ends = {index for index in named if index is not None and index < len(tokens)}
    config: Settings = {name: model.find(f"general.sampling.{key}", float) for name, key in _SAMPLING.items()}
    config |= dict(
        eos_token_id=sorted(ends.union(_end_tokens_by_text(tokens, types))),
        suppress_tokens=model.numbers("tokenizer.ggml.suppress_tokens") or None,
        top_k=model.find("general.sampling.top_k", int),
        mirostat=model.find("general.sampling.mirostat", int),
        xtc_probability=model.find("general.sampling.xtc_probability", float),
    )
    return {name: value for name, value in config.items() if value is not None}
