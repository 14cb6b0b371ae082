"""Read a checkpoint that litgen saved. `tutorials/saving.md` specifies the format."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from litgen.checkpoints.files import Rows, StoredTensor, TensorFile, WeightsFile
from litgen.checkpoints.format_names import from_packing, our_name
from litgen.checkpoints.merge_shards import TensorShard, merge_shards, read_merged_rows
from litgen.checkpoints.quantised import StoredQuantized
from litgen.checkpoints.tensors import open_file
from litgen.errors import LitgenError
from litgen.ops.packed import BITS, QuantConfig, QuantizedRows, unpack_words
from litgen.source import MANIFEST, Source
from litgen.source.manifest import Piece, WeightEntry

MERGED = (".merged.down", ".merged.up")  # the endings of an adapter's update that stayed beside a packed matrix
_CHECKED_AT_ONCE = 16 << 20  # bytes


def checksum(tensor: Tensor, so_far: int = 0) -> int:
    """Return the CRC-32 of a tensor's bytes, continuing from `so_far`."""
    from zlib_ng import zlib_ng  # several times as fast as the standard library

    return zlib_ng.crc32(tensor.contiguous().flatten().view(torch.uint8).numpy().data, so_far)


class _VerifiedFile(TensorFile):
    """Checks each tensor against its checksum before any of it is used."""

    def __init__(self, file: WeightsFile, checksums: dict[str, int]) -> None:
        super().__init__(file.path)
        self._file = file
        self._unchecked = dict(checksums)
        self.tensors = {name: StoredTensor(name, shape, dtype, self) for name, shape, dtype in file.listing()}
        if self.tensors.keys() != checksums.keys():
            raise LitgenError(f"{file.path} was altered: it does not hold the tensors that {MANIFEST} lists.")
        file.close()

    def _checksum(self, name: str) -> int:
        num_rows, *row_shape = self.tensors[name].shape
        row_bytes = 4 * max(math.prod(row_shape), 1)  # as float32
        step = max(1, _CHECKED_AT_ONCE // row_bytes)
        crc = 0
        for start in range(0, num_rows, step):
            rows = self._file.rows(name, slice(start, min(start + step, num_rows)))
            crc = checksum(rows, crc)
        return crc

    def rows(self, name: str, which: Rows) -> Tensor:
        if name in self._unchecked:
            if self._checksum(name) != self._unchecked[name]:
                raise LitgenError(f"{self.path} was altered: {name} does not match its checksum. Fetch it again.")
            del self._unchecked[name]
        return self._file.rows(name, which)

    def close(self) -> None:
        self._file.close()


def _indices(ranges: list[list[int]] | None) -> np.ndarray | None:
    if ranges is None:
        return None
    return np.concatenate([np.arange(*bounds) for bounds in ranges])


def _shard(piece: Piece, read: Callable[[slice], Tensor], num_rows: int) -> TensorShard:
    rows = _indices(piece.get("rows"))
    if rows is None:
        rows = np.arange(num_rows)
    return TensorShard(read, rows, _indices(piece.get("columns")))


def _read_view(
    storage: StoredTensor, which: slice, *, shape: tuple[int, ...], strides: list[int], offset: int
) -> Tensor:
    return storage.read()[offset:].as_strided(shape, strides)[which]


def _open_plain(entry: WeightEntry, ranks: list[dict[str, StoredTensor]]) -> StoredTensor:
    shape = tuple(entry["shape"])
    sources = []
    shards = []
    for piece in entry["pieces"]:
        source = ranks[piece["rank"]][piece["key"]]
        read: Callable[[slice], Tensor] = source.rows
        if "strides" in piece:
            read = partial(_read_view, source, shape=shape, strides=list(piece["strides"]), offset=piece["offset"])
        sources.append(source)
        shards.append(_shard(piece, read, shape[0]))
    return merge_shards(sources, shards, shape)


def _codes_shard(piece: Piece, words: StoredTensor, *, num_rows: int, config: QuantConfig) -> TensorShard:
    """Place a rank's codes. Those that are split by columns are unpacked, since a split may fall inside a word."""
    shard = _shard(piece, words.rows, num_rows)
    if shard.columns is None:
        return shard
    num_columns = len(shard.columns)
    return shard._replace(read=lambda which: unpack_words(words.rows(which), BITS[config.kind])[:, :num_columns])


def _groups_shard(piece: Piece, values: StoredTensor, *, num_rows: int, config: QuantConfig) -> TensorShard:
    """Place a rank's scales or zero points, dividing its groups into the smaller ones that all ranks have in common."""
    shard = _shard(piece, values.rows, num_rows)
    if shard.columns is None:
        return shard
    own_groups = torch.arange(0, len(shard.columns), config.group, device="cpu") // piece["group"]
    common_groups = shard.columns[:: config.group] // config.group
    return TensorShard(lambda which: values.rows(which)[:, own_groups], shard.rows, common_groups)


def _open_quantised(entry: WeightEntry, ranks: list[dict[str, StoredTensor]]) -> StoredQuantized:
    num_rows, num_inputs = entry["shape"]
    pieces = entry["pieces"]
    config = from_packing(entry["packing"])

    def part(piece: Piece, kind: str) -> StoredTensor:
        return ranks[piece["rank"]][f"{piece['key']}.{kind}"]

    codes = [_codes_shard(piece, part(piece, "words"), num_rows=num_rows, config=config) for piece in pieces]
    scales = [_groups_shard(piece, part(piece, "scales"), num_rows=num_rows, config=config) for piece in pieces]
    zeros = [_groups_shard(piece, part(piece, "zeros"), num_rows=num_rows, config=config) for piece in pieces]
    first = part(pieces[0], "words")
    codes_width = num_inputs if "columns" in pieces[0] else first.shape[1]
    num_groups = math.ceil(num_inputs / config.group)

    def read(which: slice) -> QuantizedRows:
        return QuantizedRows(
            read_merged_rows(codes, which, [codes_width]),
            read_merged_rows(scales, which, [num_groups]),
            read_merged_rows(zeros, which, [num_groups]),
        )

    order = None
    if config.desc_act:
        order = part(pieces[0], "order").read().clone()
    channel_scales = None
    if config.smoothed:
        # One for each column, so ranks that split the rows all hold the same.
        holders = pieces if "columns" in pieces[0] else pieces[:1]
        channel_scales = torch.cat([part(piece, "gains").read() for piece in holders])
    return StoredQuantized(
        name=first.name,
        shape=(num_rows, num_inputs),
        file=first.file,
        quant_config=config,
        order=order,
        rows=read,
        channel_scales=channel_scales,
    )


def open_saved(source: Source) -> dict[str, StoredTensor | StoredQuantized]:
    """Return a saved checkpoint's whole weights by parameter name, however many ranks it was saved for."""
    manifest = source.manifest
    assert manifest is not None
    try:
        ranks: list[dict[str, StoredTensor]] = [{} for _ in range(manifest["tensor_parallel"])]
        paths = source.to_read(list(manifest["files"]))
        for path, info in zip(paths, manifest["files"].values(), strict=True):
            file = open_file(path, source.key, verify=False)
            if file.size != info["bytes"]:
                raise LitgenError(f"{path} is truncated or altered: it has {file.size} bytes, not {info['bytes']}.")
            ranks[info["rank"]] |= _VerifiedFile(file, info["crc32"]).tensors

        weights: dict[str, StoredTensor | StoredQuantized] = {}
        for name, entry in manifest["weights"].items():
            if "packing" in entry:
                weights[our_name(name)] = _open_quantised(entry, ranks)
            else:
                weights[our_name(name)] = _open_plain(entry, ranks)
    except (KeyError, IndexError, TypeError, AttributeError) as error:
        raise LitgenError(f"{MANIFEST} in {source.name} is damaged ({type(error).__name__}: {error}).") from None
    return weights
