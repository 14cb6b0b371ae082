"""Where each of a prompt's tokens starts in its text."""

from collections.abc import Sequence
from functools import lru_cache

import tokenizers

from litgen.text.detokenizer import IncrementalDetokenizer
from litgen.text.tokenizer import Tokenizer


@lru_cache(maxsize=1)
def _backend(tokenizer: Tokenizer) -> tokenizers.Tokenizer:
    backend = tokenizers.Tokenizer.from_str(tokenizer.to_json())
    # The JSON does not say whether special tokens in a text are read as plain text (`split_special_tokens`).
    special = "".join(token.content for token in backend.get_added_tokens_decoder().values() if token.special)
    backend.encode_special_tokens = backend.encode(special).ids != tokenizer.encode(special)
    return backend


def prompt_offsets(tokenizer: Tokenizer, prompt: str | Sequence[int]) -> list[int]:
    """Return each token's offset in the prompt, or for token ids in their text with its special tokens."""
    if not isinstance(prompt, str):
        detokenizer = IncrementalDetokenizer(tokenizer, skip_special_tokens=False)
        for token in prompt:
            detokenizer.push(token)
        return detokenizer.offsets

    offsets = []
    covered = 0
    for start, end in _backend(tokenizer).encode(prompt).offsets:
        if end == 0:  # a token that the tokenizer adds has no span
            offsets.append(covered)
        else:  # some tokenizers trim a token's leading space from its span
            offsets.append(min(start, covered))
        covered = max(covered, end)
    return offsets
