"""What a checkpoint says about generating: its end tokens and its sampling defaults."""

import warnings

from litgen.errors import LitgenError
from litgen.options import SamplingParams
from litgen.source import Source

_FOLLOWED = ("max_new_tokens", "temperature", "top_k", "top_p", "min_p", "repetition_penalty")
_NOT_FOLLOWED = {  # with the values at which they do nothing
    "suppress_tokens": [], "begin_suppress_tokens": [], "bad_words_ids": [], "no_repeat_ngram_size": 0, "num_beams": 1,
    "typical_p": 1, "min_length": 0, "min_new_tokens": 0, "sequence_bias": [], "stop_strings": [],
}  # fmt: skip


def end_ids(source: Source, tokenizer_end: int | None) -> frozenset[int]:
    config = source.settings("config.json")
    places = (source.settings("generation_config.json"), config, config.get("text_config") or {})
    found = [settings.get("eos_token_id") for settings in places]
    listed = (token for ids in (*found, tokenizer_end) for token in (ids if isinstance(ids, list) else [ids]))
    return frozenset(token for token in listed if token is not None)


def sampling_defaults(source: Source) -> SamplingParams:
    settings = source.settings("generation_config.json")
    if unused := [name for name, neutral in _NOT_FOLLOWED.items() if settings.get(name) not in (None, neutral)]:
        warnings.warn(
            f"litgen does not apply {', '.join(unused)} from the checkpoint's generation config.", stacklevel=2
        )
    values = {name: settings[name] for name in _FOLLOWED if name in settings}
    if settings.get("do_sample") is False:
        values["temperature"] = 0
    if values.get("top_k") == -1:  # vLLM's spelling of "all"
        values["top_k"] = 0
    try:
        return SamplingParams(**values)
    except LitgenError as error:
        raise LitgenError(f"In generation_config.json of {source.name}: {error}") from None
