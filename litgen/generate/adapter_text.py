"""Tell the user when an unmerged adapter was trained with other text handling than its requests get."""

import json
import warnings

from litgen.errors import LitgenError
from litgen.lora.reader import Adapter
from litgen.source import CONFIG_FILES, Source
from litgen.text.defaults import end_ids
from litgen.text.tokenizer import Tokenizer

_SAMPLE = " A sample, with 1234 digits,\n\n  spaces and \u00e9\u4e16."


def _vocabulary(tokenizer: Tokenizer) -> tuple[object, dict[int, str]]:
    described = json.loads(tokenizer.to_json())
    return described["model"]["vocab"], {token["id"]: token["content"] for token in described["added_tokens"]}


def _differences(adapter: Source, tokenizer: Tokenizer) -> list[str]:
    if all(file in CONFIG_FILES for file in adapter.text_files()):
        return []
    try:
        own = Tokenizer(tokenizer.source.with_adapter(adapter))
    except LitgenError:
        return ["tokenizer"]
    differences = []
    if _vocabulary(own) != _vocabulary(tokenizer) or own.encode(_SAMPLE) != tokenizer.encode(_SAMPLE):
        differences.append("tokenizer")
    if own.template.text != tokenizer.template.text:
        differences.append("chat template")
    if end_ids(own.source, own.eos_id) - end_ids(tokenizer.source, tokenizer.eos_id):
        differences.append("end tokens")
    return differences


def warn_if_text_differs(name: str, adapter: Adapter, tokenizer: Tokenizer) -> None:
    """Warn if the adapter's folder has a tokenizer, template or end tokens that differ from those in use."""
    assert adapter.source is not None
    if differences := _differences(adapter.source, tokenizer):
        warnings.warn(
            f"The adapter {name!r} has its own {' and '.join(differences)}, but its requests use the base model's. "
            "To use the adapter's, give it as the checkpoint or as merge_adapter.",
            stacklevel=3,
        )
