"""Open what a user named as a `Source`. An adapter's folder stands for its base with the adapter merged."""

import os

from litgen.errors import LitgenError
from litgen.options import LoadOptions
from litgen.source.file_names import ADAPTER_CONFIG, VOCABULARY_FILES, is_vocabulary_file
from litgen.source.opening import Name
from litgen.source.remote import is_url
from litgen.source.source import Source


def as_source(checkpoint: Name | Source, options: LoadOptions) -> Source:
    """Open a checkpoint with the adapter to merge into it."""
    if isinstance(checkpoint, Source):
        source = checkpoint
    else:
        source = Source(checkpoint, options.revision, options.model_config, options.key_file)
        if source.is_adapter:
            if options.merge_adapter is not None:
                raise LitgenError(
                    f"{source.name} is an adapter, and only one can be merged. Use adapters for the other."
                )
            return _with_base(source, model_config=options.model_config, key_file=options.key_file)
    if options.merge_adapter is not None and source.adapter is None:
        return source.with_adapter(Source(options.merge_adapter))
    return source


def tokenizer_source(checkpoint: Name | Source, revision: str | None) -> Source:
    """Open a checkpoint for its tokenizer. An adapter that has a vocabulary of its own needs no base for that."""
    if isinstance(checkpoint, Source):
        return checkpoint
    source = Source(checkpoint, revision, wanted_files=VOCABULARY_FILES)
    if source.is_adapter and not any(map(is_vocabulary_file, source.text_files())):
        return _with_base(source)
    return source


def _with_base(adapter: Source, *, model_config: Name | None = None, key_file: Name | None = None) -> Source:
    """Open the model that an adapter was trained on, with the adapter to be merged into it."""
    settings = adapter.settings(ADAPTER_CONFIG)
    name = settings.get("base_model_name_or_path")
    hint = f"Give its base model as the checkpoint, and {adapter.name} as merge_adapter."
    if not name or not isinstance(name, str):
        raise LitgenError(f"{adapter.name} is an adapter that does not name its base model. {hint}")
    if is_url(name):  # a downloaded file must not choose which hosts are contacted
        raise LitgenError(f"{adapter.name} is an adapter whose base model is at a URL. {hint}")
    revision = None if os.path.exists(name) else settings.get("revision")
    try:
        base = Source(name, revision, model_config, key_file)
    except LitgenError as error:
        raise LitgenError(f"{adapter.name} is an adapter whose base model cannot be opened: {error} {hint}") from None
    if base.is_adapter:
        raise LitgenError(f"{adapter.name} is an adapter for {base.name}, which is an adapter too. {hint}")
    return base.with_adapter(adapter)
