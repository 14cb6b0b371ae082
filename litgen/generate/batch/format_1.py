"""Resume a job whose record has format 1, which covers fewer files and leaves out a context that memory chose."""

import re
from collections.abc import Iterable

from litgen.generate.batch.output import OutputLine
from litgen.generate.batch.record import JobRecord
from litgen.generate.batch.rows import Row
from litgen.generate.batch.spec import JobSpec
from litgen.source import VOCABULARY_FILES, Source
from litgen.text.defaults import generation_settings
from litgen.text.template import ChatTemplate
from litgen.text.tokenizer import Tokenizer
from litgen.validation import JsonObject

_RECORDED_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "prompt_style.yaml",
    "generation_config.json",
    "config.json",
    "quantize_config.json",
    "quant_config.json",
    "model_config.yaml",
)
# Settings that such a job ignored in generation_config.json, and those that it ignored only in config.json.
_IGNORED_SETTINGS = (
    "min_new_tokens",
    "presence_penalty",
    "frequency_penalty",
    "stop_strings",
    "suppress_tokens",
    "begin_suppress_tokens",
    "bad_words_ids",
    "no_repeat_ngram_size",
    "min_length",
)
_IGNORED_IN_CONFIG = ("max_new_tokens", "temperature", "top_k", "top_p", "min_p", "repetition_penalty", "do_sample")


def _text_digests(source: Source) -> dict[str, str]:
    names = list(_RECORDED_FILES)
    if "tokenizer.json" not in source:
        names += ["vocab.json", "merges.txt"]
    return {name: source.digest(name) for name in names if name in source}


def identity_in_format_1(identity: JsonObject, record: JobRecord, spec: JobSpec) -> JsonObject:
    """Describe the present job as format 1 would have, for comparison with `record`."""
    source = spec.source
    text_options = spec.llm_options.text
    base = source
    if source.adapter is not None:  # its own tokenizer files were not read
        base = Source.from_json(source.to_json() | {"adapter": None})
    text_source = base
    old = {name: value for name, value in identity.items() if name != "saved_config"}
    old["checkpoint"] = {name: identity["checkpoint"][name] for name in source.weight_files()} | _text_digests(base)
    if text_options.tokenizer:
        text_source = Source(text_options.tokenizer, wanted_files=VOCABULARY_FILES)
        old["tokenizer"] = _text_digests(text_source)
    if text_options.chat_template is None:
        old["chat_template"] = ChatTemplate(text_source, None).text
        if record.identity.get("chat_template") is None:  # it may be in a file that was not read
            old["chat_template"] = None
    return old


def reasons_to_differ(identity: JsonObject, old: JsonObject, source: Source) -> list[str]:
    """List the files and settings that are followed now, and were not when the job began."""
    reasons = []
    for group in ("checkpoint", "tokenizer"):
        reasons += [name for name, digest in identity[group].items() if old[group].get(name) != digest]
    settings = generation_settings(source)
    reasons += [name for name in _IGNORED_SETTINGS if settings.get(name)]
    if "generation_config.json" not in source:
        reasons += [name for name in _IGNORED_IN_CONFIG if settings.get(name) is not None]
    return list(dict.fromkeys(reasons))


def rounds_to_int4(spec: JobSpec) -> bool:
    """Tell whether the weights are rounded to int4 as they load, which gave other codes when the job began."""
    manifest = spec.source.manifest
    has_saved_codes = manifest is not None and any("packing" in entry for entry in manifest["weights"].values())
    return spec.llm_options.load.quantize == "int4" and not has_saved_codes


def uses_yarn(source: Source) -> bool:
    """Tell whether the model has YaRN, which did not lengthen the default context."""
    config = source.settings("config.json")
    config = config.get("text_config") or config
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    return "yarn" in (rope.get("rope_type"), rope.get("type"))


def is_tokenized_differently(done: Iterable[tuple[Row, list[OutputLine]]], tokenizer: Tokenizer) -> bool:
    """Tell whether the text prompt of a finished row would have other token ids today."""
    for row, lines in done:
        if not isinstance(row.prompt, str) or "error" in lines[0]:
            continue
        if tokenizer.encode(row.prompt) != lines[0].get("prompt_token_ids"):
            return True
    return False


def infer_max_seq_length(done: Iterable[tuple[Row, list[OutputLine]]], source: Source) -> int | None:
    """Find the job's context from a finished row that ran into its end, if there is one."""
    default_limit = source.settings("generation_config.json").get("max_new_tokens")
    for row, lines in done:
        limit = row.params.max_new_tokens
        if limit is None:
            limit = default_limit
        for line in lines:
            too_long = re.search(r"no room for an answer in the context of (\d+)\.$", str(line.get("error")))
            if too_long:
                return int(too_long[1])
            num_new_tokens = len(line.get("token_ids", ()))
            if line.get("finish_reason") == "length" and (limit is None or num_new_tokens < limit):
                return len(line.get("prompt_token_ids", ())) + num_new_tokens
    return None
