"""Format log-probabilities in the two shapes that OpenAI's endpoints use."""

from litgen.generate.llm import LLM
from litgen.validation import JsonObject

# A token id, with the log-probabilities of the likeliest tokens and of itself. A prompt's first token has none.
ScoredToken = tuple[int, dict[int, float] | None]

_MIN_LOGPROB = -9999.0  # JSON has no infinity


def chat_logprobs(llm: LLM, scored: list[ScoredToken], num_top: int) -> JsonObject:
    """Format them with an entry for each token, as chat completions do."""

    def entry(token: int, logprob: float) -> JsonObject:
        text, data = _text_and_bytes(llm, token)
        return {"token": text, "logprob": max(logprob, _MIN_LOGPROB), "bytes": list(data)}

    content = []
    for token, logprobs in scored:
        assert logprobs is not None  # chat does not echo the prompt
        top = [entry(*candidate) for candidate in list(logprobs.items())[:num_top]]
        content.append(entry(token, logprobs[token]) | {"top_logprobs": top})
    return {"content": content}


def completion_logprobs(llm: LLM, scored: list[ScoredToken], offsets: list[int]) -> JsonObject:
    """Format them as parallel lists, as completions do."""

    def text(token: int) -> str:
        return _text_and_bytes(llm, token)[0]

    token_logprobs: list[float | None] = []
    top_logprobs: list[dict[str, float] | None] = []
    for token, logprobs in scored:
        if logprobs is None:
            token_logprobs.append(None)
            top_logprobs.append(None)
            continue
        token_logprobs.append(max(logprobs[token], _MIN_LOGPROB))
        # In reverse, so that of two tokens with the same text the likelier one stands.
        top_logprobs.append({text(other): max(logprobs[other], _MIN_LOGPROB) for other in reversed(logprobs)})
    return {
        "tokens": [text(token) for token, _ in scored],
        "text_offset": offsets,
        "token_logprobs": token_logprobs,
        "top_logprobs": top_logprobs,
    }


def _text_and_bytes(llm: LLM, token: int) -> tuple[str, bytes]:
    """Return a token's text and bytes. Part of a character gets OpenAI's `bytes:` form as its text."""
    text = llm.tokenizer.token_text(token)
    if "\ufffd" not in text:
        return text, text.encode()
    data = llm.grammars.token_bytes(token)
    return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data), data
