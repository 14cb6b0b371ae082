"""Write a checkpoint in litgen's format, a part at a time. `tutorials/saving.md` specifies it."""

import math
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from litgen.checkpoints.format_names import ROW_TENSORS, stored_name, to_packing
from litgen.checkpoints.native import checksum
from litgen.checkpoints.tensorized import write_tensorized
from litgen.errors import LitgenError
from litgen.model.tensor_parallel import REPLICATED, ShardSpec
from litgen.ops.packed import GROUP_ALIGNMENT, Packed, Weight
from litgen.source import FORMAT, PART, Settings
from litgen.source.manifest import FileEntry, Piece, WeightEntry


class Entry(NamedTuple):
    """One rank's part of a weight."""

    name: str
    weight: Weight
    shape: tuple[int, ...]  # of the whole
    shard: ShardSpec = REPLICATED
    storage_name: str | None = None  # names its storage, if other weights are in it too


def _ranges(indices: np.ndarray) -> list[list[int]]:
    """Describe indices as [start, end) ranges of consecutive ones."""
    breaks = np.flatnonzero(np.diff(indices) != 1) + 1
    return [[int(run[0]), int(run[-1]) + 1] for run in np.split(indices, breaks)]


def _quantised_tensors(key: str, weight: Packed) -> dict[str, Tensor]:
    """Return a quantised weight's tensors by their stored names, row by row and not in the kernels' panels."""
    tensors = {
        kind: panels.transpose(1, 2).flatten(0, 1)[: len(weight)]
        for kind, panels in zip(ROW_TENSORS, weight.panels, strict=True)
        if panels is not None
    }
    if weight.order is not None:
        tensors["order"] = weight.order
    if weight.channel_scales is not None:
        tensors["gains"] = weight.channel_scales
    return {f"{key}.{kind}": tensor for kind, tensor in tensors.items()}


def _add_parts(pieces: list[Piece], weight: Packed, rows: np.ndarray) -> dict[str, Tensor]:
    """Replace the last piece, which is of a mixed weight, with one for each of its parts. Return their tensors."""
    whole = pieces.pop()
    tensors: dict[str, Tensor] = {}
    for index, part in enumerate(weight.parts):
        own_rows, rows = np.split(rows, [len(part)])
        key = f"{whole['key']}.part_{index}"
        packing = to_packing(part.quant_config)
        pieces.append({**whole, "key": key, "rows": _ranges(own_rows), "packing": packing})
        tensors |= _quantised_tensors(key, part)
    return tensors


def _common_group_size(name: str, pieces: list[Piece]) -> int:
    """Find the largest groups into which those of every rank's columns divide."""
    group = 0
    for piece in pieces:
        start, end = piece["columns"][0]
        group = math.gcd(group, start)
        if end - start > piece["group"]:  # it has more than one group
            group = math.gcd(group, piece["group"])
    if group % GROUP_ALIGNMENT:
        raise LitgenError(
            f"{name} cannot be saved quantised for these ranks: a cut is not at a multiple of {GROUP_ALIGNMENT}."
        )
    return group


class Writer:
    """Write the weights of each rank in turn, and collect the manifest.

    Args:
        folder: Where the files go.
        finished: Is called with each complete file.
        part_bytes: The size of a safetensors part. With None, each rank gets one file in tensorizer's format.
        key: Encrypts tensorizer's files.
    """

    def __init__(
        self, folder: Path, finished: Callable[[Path], None], part_bytes: int | None, key: bytes | None
    ) -> None:
        self._folder = folder
        self._finished = finished
        self._part_bytes = part_bytes
        self._key = key
        self._weights: dict[str, WeightEntry] = {}
        self._files: dict[str, FileEntry] = {}
        self._num_ranks = 0

    def _add(self, entry: Entry, rank: int) -> tuple[str, dict[str, Tensor]]:
        """Record an entry in the manifest. Return its key in the files, and the tensors to store for it."""
        our_name, weight, shape, shard_spec, storage_name = entry
        name = stored_name(our_name)
        key = storage_name or name
        piece: Piece = {"rank": rank, "key": key}
        if shard_spec.rows is not None:
            piece["rows"] = _ranges(shard_spec.rows)
        if shard_spec.columns is not None:
            piece["columns"] = _ranges(shard_spec.columns)
        described = self._weights.setdefault(name, {"shape": shape, "pieces": []})
        pieces = described["pieces"]
        pieces.append(piece)

        if isinstance(weight, Packed):
            packing = described.setdefault("packing", to_packing(weight.quant_config))
            if any(part.zeros is None for part in weight.parts or [weight]):  # GGUF's plain weights are all float32
                described["dtype"] = str(weight.dtype).removeprefix("torch.")
            if weight.parts:
                return key, _add_parts(
                    pieces, weight, np.arange(shape[0]) if shard_spec.rows is None else shard_spec.rows
                )
            piece["group"] = weight.quant_config.group
            if len(pieces) > 1 and "columns" in pieces[0]:
                packing["group"] = _common_group_size(name, pieces)
            return key, _quantised_tensors(key, weight)
        if storage_name:
            piece["offset"] = int(weight.storage_offset())
            piece["strides"] = weight.stride()
            num_elements = weight.untyped_storage().nbytes() // weight.itemsize
            return key, {key: weight.as_strided((num_elements,), (1,), 0)}
        return key, {key: weight}

    def _tensors(self, entries: Iterable[Entry], rank: int) -> Iterator[tuple[str, Tensor]]:
        written = set()
        for entry in entries:
            key, tensors = self._add(entry, rank)
            if key in written:
                continue
            written.add(key)
            for name, tensor in tensors.items():
                yield name, tensor.detach().cpu().contiguous()

    def write_rank(self, entries: Iterable[Entry]) -> None:
        """Write the next rank's files."""
        rank = self._num_ranks
        self._num_ranks += 1
        checksums: dict[str, int] = {}

        def with_checksum(key: str, tensor: Tensor) -> tuple[str, Tensor]:
            checksums[key] = checksum(tensor)
            return key, tensor

        def finish(path: Path) -> None:
            self._files[path.name] = {"rank": rank, "bytes": path.stat().st_size, "crc32": dict(checksums)}
            checksums.clear()
            self._finished(path)

        tensors = self._tensors(entries, rank)
        if self._part_bytes is None:
            path = self._folder / f"model-rank-{rank:02d}.tensors"
            write_tensorized(path, (with_checksum(*named) for named in tensors), self._key)
            finish(path)
            return
        for number, part in enumerate(_parts(tensors, self._part_bytes)):
            path = self._folder / PART.format(rank, number)
            try:
                save_file(dict(with_checksum(*named) for named in part), path)
            except SafetensorError as error:
                raise OSError(str(error)) from None
            part.clear()
            finish(path)

    def has(self, name: str) -> bool:
        """Tell whether a parameter has been written."""
        return stored_name(name) in self._weights

    def manifest(self, config: Settings, **more: object) -> dict[str, object]:
        """Return the manifest of all that was written, with `more` as further keys."""
        header = {"format": FORMAT, **more, "tensor_parallel": self._num_ranks, "config": config}
        return header | {"files": self._files, "weights": self._weights}


def _parts(tensors: Iterator[tuple[str, Tensor]], max_bytes: int) -> Iterator[list[tuple[str, Tensor]]]:
    """Group tensors into files. They stay whole, so one that is larger than `max_bytes` gets a file of its own."""
    part: list[tuple[str, Tensor]] = []
    size = 0
    for key, tensor in tensors:
        cost = tensor.nbytes + len(key) + 128  # with its line of the header
        if part and size + cost > max_bytes:
            yield part
            part = []
            size = 0
        part.append((key, tensor))
        size += cost
    if part:
        yield part
