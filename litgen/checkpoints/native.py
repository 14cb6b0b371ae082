"""Read a checkpoint that litgen saved. `tutorials/saving.md` specifies the format."""

from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from litgen.checkpoints.files import StoredTensor, TensorFile
from litgen.checkpoints.format_names import from_packing, our_name
from litgen.checkpoints.merge_shards import TensorShard, stitch, stitched
from litgen.checkpoints.quantised import StoredQuantized
from litgen.checkpoints.tensors import open_file
from litgen.errors import LitgenError
from litgen.ops.packed import BITS, QuantizedRows, unpack_words
from litgen.source import MANIFEST, Source

MERGED = (".merged.down", ".merged.up")  # the endings of an adapter's update that stayed beside a packed matrix
_CHECKED_AT_ONCE = 16 << 20  # bytes


def checksum(tensor: Tensor, so_far: int = 0) -> int:
    from zlib_ng import zlib_ng  # several times as fast as the standard library

    return zlib_ng.crc32(tensor.contiguous().flatten().view(torch.uint8).numpy().data, so_far)


class _Verified(TensorFile):
    """Checks each tensor before any of it is used."""

    def __init__(self, file: TensorFile, checksums: dict[str, int]) -> None:
        super().__init__(file.path, float("inf"))
        self._file, self._unchecked = file, dict(checksums)
        self.tensors = {name: StoredTensor(name, shape, dtype, self) for name, shape, dtype in file.listing()}
        if self.tensors.keys() != checksums.keys():
            raise LitgenError(f"{file.path} was altered: it does not hold the tensors that {MANIFEST} lists.")
        file.close()

    def rows(self, name: str, which: Any) -> Tensor:
        if name in self._unchecked:
            shape, found = self.tensors[name].shape, 0
            step = max(1, _CHECKED_AT_ONCE // 4 // max(torch.Size(shape[1:]).numel(), 1))
            for start in range(0, shape[0], step):
                found = checksum(self._file.rows(name, slice(start, min(start + step, shape[0]))), found)
            if found != self._unchecked[name]:
                raise LitgenError(f"{self.path} was altered: {name} does not match its checksum. Fetch it again.")
            del self._unchecked[name]
        return self._file.rows(name, which)

    def close(self) -> None:
        self._file.close()


def _indices(runs: list[list[int]] | None) -> np.ndarray | None:
    return None if runs is None else np.concatenate([np.arange(*run) for run in runs])


def _patch(piece: dict[str, Any], read: Any, rows: int) -> TensorShard:
    own = _indices(piece.get("rows"))
    return TensorShard(read, np.arange(rows) if own is None else own, _indices(piece.get("columns")))


def _plain(entry: dict[str, Any], ranks: list[dict[str, StoredTensor]]) -> StoredTensor:
    shape, sources, patches = tuple(entry["shape"]), [], []
    for piece in entry["pieces"]:
        sources.append(source := ranks[piece["rank"]][piece["key"]])
        read: Any = source.rows
        if "strides" in piece:
            read = partial(_view, source, shape, piece["strides"], piece["offset"])
        patches.append(_patch(piece, read, shape[0]))
    return stitched(sources, patches, shape)


def _view(storage: StoredTensor, shape: tuple[int, ...], strides: list[int], offset: int, which: slice) -> Tensor:
    return storage.read()[offset:].as_strided(shape, strides)[which]


def _packed(entry: dict[str, Any], ranks: list[dict[str, StoredTensor]]) -> StoredQuantized:
    (rows, inputs), pieces, described = entry["shape"], entry["pieces"], entry["packing"]
    quant_config = from_packing(described)
    group, is_cut = quant_config.group, "columns" in pieces[0]

    def part(piece: dict[str, Any], kind: str) -> StoredTensor:
        return ranks[piece["rank"]][f"{piece['key']}.{kind}"]

    def patch(piece: dict[str, Any], kind: str) -> TensorShard:
        """A rank's columns are unpacked, and its groups divided into the common ones."""
        stored, whole = part(piece, kind), _patch(piece, part(piece, kind).rows, rows)
        if (columns := whole.columns) is None:
            return whole
        if kind == "words":
            return whole._replace(
                read=lambda which: unpack_words(stored.rows(which), BITS[quant_config.kind])[:, : len(columns)]
            )
        own = torch.arange(0, len(columns), group, device="cpu") // piece["group"]
        return TensorShard(lambda which: stored.rows(which)[:, own], whole.rows, columns[::group] // group)

    groups = -(-inputs // group)
    widths = {"words": inputs if is_cut else part(pieces[0], "words").shape[1], "scales": groups, "zeros": groups}
    patches = {kind: [patch(piece, kind) for piece in pieces] for kind in widths}

    def read(which: slice) -> QuantizedRows:
        return QuantizedRows(*(stitch(patches[kind], which, [width]) for kind, width in widths.items()))

    order = part(pieces[0], "order").read().clone() if quant_config.desc_act else None
    channel_scales = torch.cat([part(piece, "gains").read() for piece in pieces]) if quant_config.smoothed else None
    first = part(pieces[0], "words")
    return StoredQuantized(first.name, (rows, inputs), first.file, quant_config, order, read, channel_scales)


def open_saved(source: Source) -> dict[str, Any]:
    """Whole weights by our own names, however many ranks they were saved for."""
    manifest = source.manifest or {}
    try:
        ranks: list[dict[str, StoredTensor]] = [{} for _ in range(manifest["tensor_parallel"])]
        for path, facts in zip(source.to_read(list(manifest["files"])), manifest["files"].values(), strict=True):
            file = open_file(path, source.key, verify=False)
            if file.size != facts["bytes"]:
                raise LitgenError(f"{path} is truncated or altered: it has {file.size} bytes, not {facts['bytes']}.")
            ranks[facts["rank"]] |= _Verified(file, facts["crc32"]).tensors
        return {
            our_name(name): (_packed if "packing" in entry else _plain)(entry, ranks)
            for name, entry in manifest["weights"].items()
        }
    except (KeyError, IndexError, TypeError, AttributeError) as error:
        raise LitgenError(f"{MANIFEST} in {source.name} is damaged ({type(error).__name__}: {error}).") from None
