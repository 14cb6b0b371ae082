"""Write a checkpoint in litgen's format, a part at a time. `tutorials/saving.md` specifies it."""

import math
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from litgen.checkpoints.format_names import stored_name, to_packing
from litgen.checkpoints.native import checksum
from litgen.checkpoints.tensorized import write_tensorized
from litgen.errors import LitgenError
from litgen.model.tensor_parallel import REPLICATED, ShardSpec
from litgen.ops.packed import GROUP_ALIGNMENT, Packed, Weight
from litgen.source import FORMAT, PART


class Entry(NamedTuple):
    """One rank's part of a weight."""

    name: str
    weight: Weight
    shape: tuple[int, ...]  # of the whole
    cut: ShardSpec = REPLICATED
    shares: str | None = None  # names its storage, if other weights are in it too


def _runs(indices: np.ndarray) -> list[list[int]]:
    return [[int(run[0]), int(run[-1]) + 1] for run in np.split(indices, np.flatnonzero(np.diff(indices) != 1) + 1)]


def _unpanelled(weight: Packed) -> dict[str, Tensor]:
    """A row of the matrix in each row, whatever the kernels prefer."""
    by_row = {"words": weight.qweight, "scales": weight.scales, "zeros": weight.zeros}
    tensors = {kind: panels.transpose(1, 2).flatten(0, 1)[: len(weight)] for kind, panels in by_row.items()}
    return tensors | {
        kind: t for kind, t in (("order", weight.order), ("gains", weight.channel_scales)) if t is not None
    }


class Writer:
    def __init__(
        self, folder: Path, finished: Callable[[Path], None], part_bytes: int | None, key: bytes | None
    ) -> None:
        """With no `part_bytes`, each rank gets one file in tensorizer's format. `finished` is told of each file."""
        self._folder, self._finished, self._part_bytes, self._key = folder, finished, part_bytes, key
        self._weights: dict[str, Any] = {}
        self._files: dict[str, Any] = {}
        self._ranks = 0

    def _tensors(self, entries: Iterable[Entry], rank: int) -> Iterator[tuple[str, Tensor]]:
        written = set()
        for our_name, weight, shape, cut, shares in entries:
            name = stored_name(our_name)
            piece: dict[str, Any] = {"rank": rank, "key": shares or name}
            piece |= {
                side: _runs(index)
                for side, index in (("rows", cut.rows), ("columns", cut.columns))
                if index is not None
            }
            described = self._weights.setdefault(name, {"shape": shape, "pieces": []})
            described["pieces"].append(piece)
            if isinstance(weight, Packed):
                piece["group"] = weight.quant_config.group
                described.setdefault("packing", to_packing(weight.quant_config))
                self._regroup(name, described)
                tensors = {f"{piece['key']}.{kind}": tensor for kind, tensor in _unpanelled(weight).items()}
            elif shares:
                piece |= {"offset": weight.storage_offset(), "strides": weight.stride()}
                tensors = {shares: weight.as_strided((weight.untyped_storage().nbytes() // weight.itemsize,), (1,), 0)}
            else:
                tensors = {name: weight}
            if piece["key"] not in written:
                written.add(piece["key"])
                yield from ((key, tensor.detach().cpu().contiguous()) for key, tensor in tensors.items())

    @staticmethod
    def _regroup(name: str, described: dict[str, Any]) -> None:
        """Find the largest groups into which every rank's divide."""
        if len(pieces := described["pieces"]) > 1 and "columns" in pieces[0]:
            spans = [(piece["columns"][0], piece["group"]) for piece in pieces]
            group = math.gcd(*(math.gcd(start, size * (end - start > size)) for (start, end), size in spans))
            if group % GROUP_ALIGNMENT:
                raise LitgenError(
                    f"{name} cannot be saved quantised for these ranks: a cut is not at a multiple of {GROUP_ALIGNMENT}."
                )
            described["packing"]["group"] = group

    def write_rank(self, entries: Iterable[Entry]) -> None:
        rank, self._ranks = self._ranks, self._ranks + 1
        checksums: dict[str, int] = {}

        def counted(key: str, tensor: Tensor) -> tuple[str, Tensor]:
            checksums[key] = checksum(tensor)
            return key, tensor

        def finish(path: Path) -> None:
            self._files[path.name] = {"rank": rank, "bytes": path.stat().st_size, "crc32": dict(checksums)}
            checksums.clear()
            self._finished(path)

        tensors = self._tensors(entries, rank)
        if self._part_bytes is None:
            path = self._folder / f"model-rank-{rank:02d}.tensors"
            write_tensorized(path, (counted(*named) for named in tensors), self._key)
            finish(path)
            return
        for number, part in enumerate(_parts(tensors, self._part_bytes)):
            path = self._folder / PART.format(rank, number)
            try:
                save_file(dict(counted(*named) for named in part), path)
            except SafetensorError as error:
                raise OSError(str(error)) from None
            part.clear()
            finish(path)

    def has(self, name: str) -> bool:
        return stored_name(name) in self._weights

    def manifest(self, config: dict[str, Any], **more: object) -> dict[str, object]:
        facts = {"format": FORMAT, **more, "tensor_parallel": self._ranks, "config": config}
        return facts | {"files": self._files, "weights": self._weights}


def _parts(tensors: Iterator[tuple[str, Tensor]], most: int) -> Iterator[list[tuple[str, Tensor]]]:
    """Tensors stay whole, so one that is larger than `most` gets a part of its own."""
    part: list[tuple[str, Tensor]] = []
    size = 0
    for key, tensor in tensors:
        cost = tensor.nbytes + len(key) + 128  # with its line of the header
        if part and size + cost > most:
            yield part
            part, size = [], 0
        part.append((key, tensor))
        size += cost
    if part:
        yield part
