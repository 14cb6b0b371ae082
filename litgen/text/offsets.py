"""Where each of a prompt's tokens starts in its text."""

from collections.abc import Sequence

from litgen.text.detokenizer import IncrementalDetokenizer
from litgen.text.tokenizer import Tokenizer


def prompt_offsets(tokenizer: Tokenizer, prompt: str | Sequence[int]) -> list[int]:
    """Return each token's offset in the prompt, or for token ids in their text with its special tokens."""
    if not isinstance(prompt, str):
        detokenizer = IncrementalDetokenizer(tokenizer, skip_special_tokens=False)
        for token in prompt:
            detokenizer.push(token)
        return detokenizer.offsets

    offsets = []
    covered = 0
    for start, end in tokenizer.token_spans(prompt):
        if end == 0:  # a token that the tokenizer adds has no span
            offsets.append(covered)
        else:  # some tokenizers trim a token's leading space from its span
            offsets.append(min(start, covered))
        covered = max(covered, end)
    return offsets
