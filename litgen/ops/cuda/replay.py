"""Run a stage's decode steps as CUDA graphs, one for each bucket of sizes. Prompts run the same code uncaptured."""

import gc
import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from litgen.ops.batch import AttentionMetadata, Forward, ForwardBatch, MaxBatchShape, pack, shapes_of, unpack
from litgen.ops.cuda import trust
from litgen.ops.cuda.fusion import fusing
from litgen.ops.cuda.paged import is_decoding
from litgen.ops.memory import is_out_of_memory
from litgen.ops.streams import DEVICE_MODULES

_MOST_ROWS = 256  # past this, the launches cost little beside the work
_uncapturable: set[torch.device] = set()


def _bucket(rows: int) -> int:
    return 1 << (rows - 1).bit_length() if rows <= 32 else -(-rows // 32) * 32


def _padded(layout: AttentionMetadata[np.ndarray], rows: int) -> AttentionMetadata[np.ndarray]:
    def extended(array: np.ndarray, filler: int = 0) -> np.ndarray:
        return np.concatenate([array, np.full((rows - len(array), *array.shape[1:]), filler, np.int32)])

    positions, *others, pages = layout
    return AttentionMetadata._make([extended(positions, -1), *map(extended, others), pages])


@dataclass
class _Graph:
    captured: Any
    out: Tensor


class Replay:
    """A bucket's first step runs uncaptured, which compiles and checks its kernels. Its second is captured."""

    def __init__(self, forward: Forward, example: Tensor, bounds: MaxBatchShape) -> None:
        self._forward, self._device, self._runtime = forward, example.device, DEVICE_MODULES[example.device.type]
        self._largest = bounds._replace(num_tokens=_bucket(min(bounds.num_tokens, _MOST_ROWS))).blank()
        self._inputs = example.new_zeros(len(self._largest.positions), *example.shape[1:])
        self._indices = example.new_zeros(len(pack(self._largest)), dtype=torch.int32)
        self._graphs: dict[int, _Graph | None] = {}
        self._pool = self._runtime.graph_pool_handle()  # shared, since each result is read before the next step

    def __call__(self, x: Tensor, layout: AttentionMetadata[np.ndarray]) -> Tensor:
        captures = trust.is_trusted(self._device) and self._device not in _uncapturable
        if not (captures and len(x) <= len(self._inputs) and is_decoding(layout)):
            return self._run(x, ForwardBatch.on(self._device, layout))
        rows = _bucket(len(x))
        layout = _padded(layout, rows)
        packed = torch.from_numpy(pack(layout)).pin_memory()
        self._indices[: len(packed)].copy_(packed, non_blocking=True)
        self._inputs[: len(x)].copy_(x)
        graph = self._graphs.get(rows)
        if graph is None:
            batch = ForwardBatch(
                layout, unpack(self._indices, shapes_of(layout._replace(page_tables=self._largest.page_tables)))
            )
            if rows in self._graphs:
                graph = self._capture(self._inputs[:rows], batch)
            self._graphs[rows] = graph
            if graph is None:
                return self._run(self._inputs[:rows], batch)
        graph.captured.replay()
        return graph.out

    def _run(self, x: Tensor, batch: ForwardBatch) -> Tensor:
        with fusing():
            return self._forward(x, batch)

    def _capture(self, x: Tensor, batch: ForwardBatch) -> _Graph | None:
        captured, collecting = self._runtime.CUDAGraph(), gc.isenabled()
        gc.disable()  # freeing another graph or pinned memory would break the capture
        try:
            with trust.setting_up:
                captured.capture_begin(self._pool, capture_error_mode="thread_local")
                try:
                    out = self._run(x, batch)
                finally:
                    captured.capture_end()
            return _Graph(captured, out)
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise
            _uncapturable.add(self._device)
            warnings.warn(f"Steps on {self._device} run without CUDA graphs ({trust.summary(error)}).", stacklevel=2)
            return None
        finally:
            if collecting:
                gc.enable()
