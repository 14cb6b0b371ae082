"""Build the tokenizer that transformers would. Only a vocabulary in an older format needs transformers itself."""

import json
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors

from litgen.errors import LitgenError, needs_extra
from litgen.source import Source, read_text
from litgen.source.file_names import BPE_FILES, MODEL_FILES
from litgen.source.gguf.model import GgufModel
from litgen.text.declared_tokens import DeclaredTokens
from litgen.text.gguf_tokenizer import build_gguf_tokenizer
from litgen.text.tokenizer_classes import DEFAULT_TOKENS, GENERIC, apply_class, tokenizer_class


def _complete(backend: Tokenizer, source: Source, class_name: str, settings: Mapping[str, object]) -> dict[str, str]:
    """Add the tokens that other files and the class declare, and return the named ones."""
    declared = DeclaredTokens.read(source)
    defaults = dict(DEFAULT_TOKENS.get(class_name, {}))
    if backend.padding:
        defaults.setdefault("pad_token", backend.padding["pad_token"])
    added = {token.content for token in declared.added.values()}
    for name, content in defaults.items():
        # The model has no embedding for a default that is not in its vocabulary.
        if content in added or backend.token_to_id(content) is not None:
            declared.named.setdefault(name, AddedToken(content, special=True))
    declared.add_to(backend, override="added_tokens_decoder" in settings)
    return declared.names()


def _wrap_texts(backend: Tokenizer, first: str | None, last: str | None) -> None:
    """Have `backend` put these special tokens around each text."""
    tokens = {name: token for name, token in (("first", first), ("last", last)) if token}
    pieces = [name for name in ("first", "$A", "last") if name == "$A" or name in tokens]
    special = [{"id": name, "ids": [backend.token_to_id(token)], "tokens": [token]} for name, token in tokens.items()]
    backend.post_processor = processors.TemplateProcessing(single=pieces, special_tokens=special)


def _from_tokenizer_json(
    source: Source, class_name: str, settings: Mapping[str, object]
) -> tuple[Tokenizer, dict[str, str]]:
    backend = Tokenizer.from_str(read_text(source.path("tokenizer.json")))
    if source.manifest is None:  # a saved checkpoint has no `model_type` to choose by, and its file is final
        apply_class(backend, class_name, settings)
    named = _complete(backend, source, class_name, settings)
    if class_name == "CodeLlamaTokenizer":
        _wrap_texts(backend, named.get("bos_token"), None)
    return backend, named


def _from_gpt2_files(source: Source, settings: Mapping[str, object]) -> tuple[Tokenizer, dict[str, str]]:
    vocabulary, merges = (str(source.path(file)) for file in BPE_FILES)
    backend = Tokenizer(models.BPE.from_file(vocabulary, merges))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=bool(settings.get("add_prefix_space")))
    backend.decoder = decoders.ByteLevel()
    named = _complete(backend, source, "GPT2Tokenizer", settings)
    first = named.get("bos_token") if settings.get("add_bos_token") else None
    last = named.get("eos_token") if settings.get("add_eos_token") else None
    _wrap_texts(backend, first, last)
    return backend, named


def _converted(source: Source, vocabulary_files: list[str]) -> tuple[Tokenizer, dict[str, str]]:
    """Have transformers convert the vocabulary. It sees a copy of the files, with none of the checkpoint's code."""
    with needs_extra("transformers", f"{source.name} has no tokenizer.json, and reading {vocabulary_files[0]}"):
        import transformers

        if vocabulary_files[0].endswith(".model") and vocabulary_files[0] != "tiktoken.model":
            # Without these, transformers takes the file for tiktoken's and reports that.
            import google.protobuf  # type: ignore[import-untyped]  # noqa: F401
            import sentencepiece  # noqa: F401

    with tempfile.TemporaryDirectory(prefix="litgen-") as folder:
        for file in (*vocabulary_files, "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"):
            if file in source:
                shutil.copyfile(source.path(file), Path(folder, file))
        config = source.settings("config.json")
        choosing = {name: config[name] for name in ("model_type", "tokenizer_class") if name in config}
        Path(folder, "config.json").write_text(json.dumps(choosing))
        converted = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)

    backend = getattr(converted, "backend_tokenizer", None)
    # A class that finds none of its own files makes a vocabulary of its special tokens alone.
    if backend is None or backend.get_vocab_size() <= len(backend.get_added_tokens_decoder()):
        raise LitgenError(
            f"{type(converted).__name__} cannot convert {vocabulary_files[0]} in {source.name}. "
            "Set tokenizer to a Hub id or folder that has a tokenizer.json."
        )
    return backend, {name: str(token) for name, token in converted.special_tokens_map.items()}


def _from_gguf(source: Source, model: GgufModel, settings: Mapping[str, object]) -> tuple[Tokenizer, dict[str, str]]:
    backend, first, last = build_gguf_tokenizer(model)
    _wrap_texts(backend, first, last)
    return backend, _complete(backend, source, GENERIC, settings)


def _load(source: Source) -> tuple[Tokenizer, dict[str, str]]:
    settings = source.settings("tokenizer_config.json")
    if source.text_gguf is not None:
        return _from_gguf(source, source.text_gguf, settings)
    class_name = tokenizer_class(source, settings)
    if "tokenizer.json" in source:
        return _from_tokenizer_json(source, class_name, settings)

    vocabulary_files = [file for file in MODEL_FILES if file in source]
    if all(file in source for file in BPE_FILES):
        declared = str(settings.get("tokenizer_class") or "GPT2")
        if class_name == "GPT2Tokenizer" or (class_name == GENERIC and declared.startswith("GPT2")):
            return _from_gpt2_files(source, settings)
        vocabulary_files += BPE_FILES
    if not vocabulary_files:
        name = (source.config_source or source).name
        raise LitgenError(f"{name} has no tokenizer.json. Set tokenizer to a Hub id or folder that has one.")
    return _converted(source, vocabulary_files)


def load_tokenizer(source: Source) -> tuple[Tokenizer, dict[str, str]]:
    """Load a checkpoint's tokenizer, and its special tokens by names such as `eos_token`."""
    try:
        backend, named = _load(source)
    except LitgenError:
        raise
    except Exception as error:  # tokenizers has no error class of its own
        raise LitgenError(f"Cannot parse the tokenizer files of {source.name}: {error}") from None
    backend.no_truncation()  # left over from training in some files
    backend.no_padding()
    return backend, named
