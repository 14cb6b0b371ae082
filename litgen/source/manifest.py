"""The manifest of a checkpoint that litgen saved. `tutorials/saving.md` specifies it, and its keys never change."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal, NotRequired, TypedDict, cast

from litgen.errors import LitgenError
from litgen.source.file_names import MANIFEST
from litgen.source.reading import Settings, read_settings
from litgen.source.remote import Remote
from litgen.source.stores import Folder

FORMAT = 1


class FileEntry(TypedDict):
    """One file of weights."""

    rank: int
    bytes: int
    crc32: dict[str, int]  # by tensor


class Piece(TypedDict):
    """One rank's shard of a weight."""

    rank: int
    key: str  # the tensor's name in that rank's files
    rows: NotRequired[list[list[int]]]  # the [start, end) ranges of the whole that it holds; absent means all
    columns: NotRequired[list[list[int]]]
    group: NotRequired[int]  # this rank's group size, if it is quantised
    packing: NotRequired["Packing"]  # of these rows, if the weight's is "mixed"
    offset: NotRequired[int]  # with `strides`, its place in a storage that other weights share
    strides: NotRequired[Sequence[int]]


class Packing(TypedDict):
    """A quantised weight's `QuantConfig`."""

    kind: str
    group: int
    scale_dtype: str
    ordered: bool
    balanced: bool
    num_orders: NotRequired[int]
    zero: NotRequired[Literal["stored", "symmetric", "offset"]]
    sub_group: NotRequired[int]


class WeightEntry(TypedDict):
    """One whole weight."""

    shape: Sequence[int]
    pieces: list[Piece]
    packing: NotRequired[Packing]
    dtype: NotRequired[str]  # that a quantised weight stands for, if the plain weights may not show it


class Manifest(TypedDict):
    format: int
    tensor_parallel: int
    config: Settings
    files: dict[str, FileEntry]
    weights: dict[str, WeightEntry]
    text_files: NotRequired[list[str]]
    folder: NotRequired[str]  # the subfolder that holds the files, if they are not beside the manifest
    leftovers: NotRequired[list[str]]  # files that an overwriting save had yet to remove


def read_manifest(store: Folder, name: str) -> Manifest:
    """Read a store's manifest and check its outline. `name` is the checkpoint's, for errors."""
    manifest = read_settings(store.paths([MANIFEST])[0])
    if manifest.get("format") != FORMAT:
        raise LitgenError(
            f"{name} has format {manifest.get('format')}, and this litgen reads {FORMAT}. Upgrade litgen."
        )
    if not all(isinstance(manifest.get(key), dict) for key in ("config", "weights", "files")):
        raise LitgenError(f"{MANIFEST} in {name} is damaged.")
    return cast(Manifest, manifest)


def store_of_files(store: Folder, manifest: Manifest) -> Folder:
    """Return the store that holds a manifest's files. A save that replaced another may have used a subfolder."""
    folder = manifest.get("folder")
    if not folder:
        return store
    if isinstance(store, Remote):
        return store.within(folder)
    return Folder(store.folder / Path(folder).name)
