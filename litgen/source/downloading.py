"""Download a checkpoint from the Hub ahead of a run."""

from pathlib import Path
from typing import TYPE_CHECKING

from litgen.errors import LitgenError
from litgen.source.file_names import ADAPTER_CONFIG, ADAPTER_WEIGHTS, MANIFEST
from litgen.source.hub import Hub

if TYPE_CHECKING:
    from litgen.source.source import Source


def _tensor_files(source: "Source") -> list[str]:
    """List the files of the full weights and of an adapter, whichever are there."""
    adapter_files = [file for file in (ADAPTER_CONFIG, *ADAPTER_WEIGHTS) if file in source]
    files = adapter_files[:2]  # the config, and the weights in one format
    if not source.is_adapter:
        # With its own adapter merged, a folder that holds both is not ambiguous.
        files += source.with_adapter(source).weight_files()
    return files


def download(source: "Source", *, tokenizer_only: bool, into: Path | None) -> Path:
    """Fetch all that a run needs, to the Hub's cache or to `into/org/name`, and return the folder.

    A folder may come to hold several GGUF models, so for one of those it returns the first file.
    """
    hub = source.store
    if not isinstance(hub, Hub):
        raise LitgenError(f"{source.name} is not a model on the Hub, so there is nothing to download.")
    if source.gguf is not None and tokenizer_only:
        raise LitgenError(f"The tokenizer of {source.name} is inside its weights file, so leave out tokenizer_only.")
    files = []
    if not tokenizer_only:
        files += _tensor_files(source)
    files += source.text_files()
    if source.manifest:
        files.append(MANIFEST)
    source.require(files)

    if into is None:
        folder = hub.folder
        hub.paths(files)
    else:
        folder = into / hub.name
        hub.fetch(files, folder)
    return folder if source.gguf is None else folder / source.gguf.files[0]
