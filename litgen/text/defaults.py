"""What a checkpoint says about generating: its end tokens, its sampling defaults and the tokens that it bans."""

import warnings
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from litgen.errors import LitgenError
from litgen.options import SamplingParams
from litgen.source import Settings, Source

_SAMPLING = (
    "max_new_tokens", "min_new_tokens", "temperature", "top_k", "top_p", "min_p",
    "repetition_penalty", "presence_penalty", "frequency_penalty",
)  # fmt: skip
_BANS = ("suppress_tokens", "begin_suppress_tokens", "bad_words_ids", "no_repeat_ngram_size", "min_length")
# The other settings that change what transformers generates, each with the value at which it does nothing.
# Those that only tune beam search are covered by `num_beams`.
_NOT_FOLLOWED: dict[str, object] = {
    "num_beams": 1, "num_return_sequences": 1, "penalty_alpha": 0, "dola_layers": None, "guidance_scale": 1,
    "typical_p": 1, "top_h": None, "epsilon_cutoff": 0, "eta_cutoff": 0,
    "encoder_repetition_penalty": 1, "encoder_no_repeat_ngram_size": 0, "exponential_decay_length_penalty": None,
    "sequence_bias": [], "force_words_ids": [], "constraints": [], "forced_bos_token_id": None,
    "forced_eos_token_id": None, "token_healing": False, "watermarking_config": None, "remove_invalid_values": False,
    "mirostat": 0, "xtc_probability": 0,  # llama.cpp's, in a GGUF file
    "max_time": None, "max_length": 20,  # transformers wrote its own default of 20 into many configs
}  # fmt: skip


@dataclass(frozen=True)
class TokenBans:
    """The tokens that may not be drawn, and when. The names are those of transformers."""

    suppress_tokens: tuple[int, ...] = ()  # never; these include the bad words of one token
    begin_suppress_tokens: tuple[int, ...] = ()  # not as the first new token
    # The last tokens of the longer bad words: by the number of tokens before the last, then by those tokens.
    bad_words: Mapping[int, Mapping[tuple[int, ...], list[int]]] = field(default_factory=dict)
    no_repeat_ngram_size: int = 0
    min_length: int = 0  # no end token until prompt and output together are this long


def end_ids(source: Source, tokenizer_end: int | None) -> frozenset[int]:
    """Collect the end tokens that the configs and the tokenizer name."""
    config = source.settings("config.json")
    places = (source.settings("generation_config.json"), config, config.get("text_config") or {})
    listed = []
    for ids in [*(settings.get("eos_token_id") for settings in places), tokenizer_end]:
        if isinstance(ids, list):
            listed += ids
        else:
            listed.append(ids)
    tokens = [token for token in listed if token is not None]
    return frozenset(_token_ids(tokens, f"eos_token_id of {source.name}"))


def _settings_file(source: Source) -> str:
    return "generation_config.json" if "generation_config.json" in source else "config.json"


def generation_settings(source: Source) -> Settings:
    """Read `generation_config.json`, or without one the generation settings in `config.json`, as transformers does."""
    file = _settings_file(source)
    settings = source.settings(file)
    if file == "generation_config.json":
        return settings
    names = (*_SAMPLING, *_BANS, *_NOT_FOLLOWED, "do_sample", "stop_strings")
    return {name: settings[name] for name in names if name in settings}


def generation_defaults(source: Source, ends: Collection[int], max_seq_length: int) -> tuple[SamplingParams, TokenBans]:
    """Read a checkpoint's sampling defaults and bans, and name in one warning the settings that are not followed."""
    settings = {name: value for name, value in generation_settings(source).items() if value is not None}
    file = _settings_file(source)
    try:
        defaults = _sampling_params(settings)
        bans = _token_bans(settings, ends)
        if "max_new_tokens" in settings or _count(settings, "max_length") >= max_seq_length:
            settings.pop("max_length", None)  # it would have no effect
    except LitgenError as error:
        raise LitgenError(f"In {file} of {source.name}: {error}") from None
    unused = [name for name, neutral in _NOT_FOLLOWED.items() if settings.get(name, neutral) != neutral]
    if unused:
        warnings.warn(f"litgen does not apply {', '.join(unused)} from the checkpoint's {file}.", stacklevel=2)
    return defaults, bans


def _sampling_params(settings: Settings) -> SamplingParams:
    values = {name: settings[name] for name in _SAMPLING if name in settings}
    if settings.get("do_sample") is False:
        values["temperature"] = 0
    if values.get("top_k") == -1:  # vLLM's spelling of "all"
        values["top_k"] = 0
    return SamplingParams(**values, stop=settings.get("stop_strings", ()))


def _token_bans(settings: Settings, ends: Collection[int]) -> TokenBans:
    suppressed = _token_ids(settings.get("suppress_tokens", []), "suppress_tokens")
    words = settings.get("bad_words_ids", [])
    if not isinstance(words, list):
        raise LitgenError(f"bad_words_ids must be a list of lists of token ids, not {words!r:.60}.")
    bad_words: dict[int, dict[tuple[int, ...], list[int]]] = {}
    for entry in words:
        word = _token_ids(entry, "Each of bad_words_ids")
        if len(word) > 1:
            prefix = word[:-1]
            bad_words.setdefault(len(prefix), {}).setdefault(prefix, []).append(word[-1])
        elif word and word[0] not in ends:  # transformers never takes an end token for a bad word
            suppressed += word
    return TokenBans(
        suppress_tokens=suppressed,
        begin_suppress_tokens=_token_ids(settings.get("begin_suppress_tokens", []), "begin_suppress_tokens"),
        bad_words=bad_words,
        no_repeat_ngram_size=_count(settings, "no_repeat_ngram_size"),
        min_length=_count(settings, "min_length"),
    )


def _token_ids(value: object, name: str) -> tuple[int, ...]:
    if not isinstance(value, list) or not all(type(token) is int for token in value):
        raise LitgenError(f"{name} must be a list of token ids, not {value!r:.60}.")
    return tuple(token for token in value if token >= 0)  # a negative id names no token


def _count(settings: Settings, name: str) -> int:
    value = settings.get(name, 0)
    if not isinstance(value, int | float) or value % 1:
        raise LitgenError(f"{name} must be a whole number, not {value!r:.60}.")
    return max(int(value), 0)
