"""Read a checkpoint that litgen saved. `tutorials/saving.md` specifies the format."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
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
from litgen.ops.packed import BITS, QuantConfig, QuantizedRows, stacked_config, unpack_words
from litgen.source import MANIFEST, Source
from litgen.source.manifest import Piece, WeightEntry

MERGED = (".merged.down", ".merged.up")  # the endings of an adapter's update that stayed beside a packed matrix
_CHECKED_AT_ONCE = 16 << 20  # bytes

type Ranks = list[dict[str, StoredTensor]]  # each rank's tensors, by their stored names
type ReadQuantised = Callable[[slice], QuantizedRows]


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


def _open_plain(entry: WeightEntry, ranks: Ranks) -> StoredTensor:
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


def _groups_shard(piece: Piece, values: StoredTensor, *, num_rows: int, size: int, own_size: int) -> TensorShard:
    """Place a rank's values, one for each `own_size` columns, as one for each `size`, which divides every rank's."""
    shard = _shard(piece, values.rows, num_rows)
    if shard.columns is None:
        return shard
    own_groups = torch.arange(0, len(shard.columns), size, device="cpu") // own_size
    common_groups = shard.columns[::size] // size
    return TensorShard(lambda which: values.rows(which)[:, own_groups], shard.rows, common_groups)


def _tensor_of(ranks: Ranks, piece: Piece, kind: str) -> StoredTensor:
    return ranks[piece["rank"]][f"{piece['key']}.{kind}"]


def _rows_reader(shape: Sequence[int], pieces: list[Piece], config: QuantConfig, ranks: Ranks) -> ReadQuantised:
    """Return what reads the rows that these pieces hold."""
    num_rows, num_inputs = shape

    def reader(kind: str) -> Callable[[slice], Tensor]:
        size = config.sub_group if kind == "sub_scales" else config.group
        shards = []
        for piece in pieces:
            own_size = size if kind == "sub_scales" else piece.get("group", size)
            values = _tensor_of(ranks, piece, kind)
            shards.append(_groups_shard(piece, values, num_rows=num_rows, size=size, own_size=own_size))
        return partial(read_merged_rows, shards, row_shape=[math.ceil(num_inputs / size)])

    words = [_tensor_of(ranks, piece, "words") for piece in pieces]
    codes = [_codes_shard(*pair, num_rows=num_rows, config=config) for pair in zip(pieces, words, strict=True)]
    codes_width = num_inputs if "columns" in pieces[0] else words[0].shape[1]
    scales = reader("scales")
    optional = [
        reader("zeros") if config.zero == "stored" else None,
        reader("offsets") if config.zero == "offset" else None,
        reader("sub_scales") if config.sub_group else None,
    ]

    def read(which: slice) -> QuantizedRows:
        more = (None if read_more is None else read_more(which) for read_more in optional)
        return QuantizedRows(read_merged_rows(codes, which, [codes_width]), scales(which), *more)

    return read


def _mixed_reader(entry: WeightEntry, ranks: Ranks) -> tuple[QuantConfig, ReadQuantised]:
    """Return a mixed weight's layout, and what reads rows that all belong to one of its parts."""
    pieces_by_config = defaultdict(list)
    config_of_row: dict[int, QuantConfig] = {}
    for piece in entry["pieces"]:
        config = from_packing(piece["packing"])
        pieces_by_config[config].append(piece)
        config_of_row |= {row: config for bounds in piece["rows"] for row in range(*bounds)}
    readers = {config: _rows_reader(entry["shape"], own, config, ranks) for config, own in pieces_by_config.items()}
    whole = stacked_config((1, config_of_row[row]) for row in range(entry["shape"][0]))
    return whole, lambda which: readers[config_of_row[which.start]](which)


def _open_quantised(entry: WeightEntry, ranks: Ranks) -> StoredQuantized:
    num_rows, num_inputs = entry["shape"]
    pieces = entry["pieces"]
    config = from_packing(entry["packing"])
    if config.kind == "mixed":
        config, read = _mixed_reader(entry, ranks)
    else:
        read = _rows_reader(entry["shape"], pieces, config, ranks)
    part = partial(_tensor_of, ranks)
    first = part(pieces[0], "words")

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
        dtype=getattr(torch, entry["dtype"]) if "dtype" in entry else None,
    )


def open_saved(source: Source) -> dict[str, StoredTensor | StoredQuantized]:
    """Return a saved checkpoint's whole weights by parameter name, however many ranks it was saved for."""
    manifest = source.manifest
    assert manifest is not None
    try:
        ranks: Ranks = [{} for _ in range(manifest["tensor_parallel"])]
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
