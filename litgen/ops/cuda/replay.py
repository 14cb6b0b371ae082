"""Run a stage's decode steps as CUDA graphs, one for each bucket of sizes. Prefill runs the same code uncaptured."""

import gc
import warnings
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from litgen.ops import guard
from litgen.ops.batch import AttentionMetadata, Forward, ForwardBatch, MaxBatchShape, pack, shapes_of, unpack
from litgen.ops.cuda import self_check
from litgen.ops.cuda.paged import is_decoding
from litgen.ops.memory import is_out_of_memory, zeros
from litgen.ops.streams import DEVICE_MODULES

_MAX_GRAPH_ROWS = 256  # past this, the launches cost little beside the work
_uncapturable: set[torch.device] = set()


def _bucket(num_rows: int) -> int:
    """Round up to a power of two, or past 32 to a multiple of 32."""
    if num_rows <= 32:
        return 1 << (num_rows - 1).bit_length()
    return (num_rows + 31) // 32 * 32


def _pad_metadata(metadata: AttentionMetadata[np.ndarray], num_rows: int) -> AttentionMetadata[np.ndarray]:
    def pad(array: np.ndarray, value: int = 0) -> np.ndarray:
        padding = np.full((num_rows - len(array), *array.shape[1:]), value, np.int32)
        return np.concatenate([array, padding])

    positions, *per_row, page_tables = metadata
    return AttentionMetadata._make([pad(positions, -1), *map(pad, per_row), page_tables])


@dataclass
class _CapturedStep:
    graph: torch.cuda.CUDAGraph
    out: Tensor


class CUDAGraphRunner:
    """A bucket's first step is a warm-up, which compiles and checks its kernels. Its second is captured.

    The very first step and every warm-up run under `guard.only_ops`, so nothing but `ops` calls is ever captured.
    """

    def __init__(self, forward: Forward, example: Tensor, max_shape: MaxBatchShape) -> None:
        self._forward = forward
        self._device = example.device
        self._device_module = DEVICE_MODULES[example.device.type]
        max_rows = _bucket(min(max_shape.num_tokens, _MAX_GRAPH_ROWS))
        self._max_metadata = max_shape._replace(num_tokens=max_rows).blank()
        self._static_x = zeros((max_rows, *example.shape[1:]), example.dtype, self._device)
        self._static_metadata = zeros(pack(self._max_metadata).shape, torch.int32, self._device)
        self._is_checked = False
        self._warm_buckets: set[int] = set()
        self._captured: dict[int, _CapturedStep] = {}
        self._memory_pool = self._device_module.graph_pool_handle()  # shared: each result is read before the next step

    def __call__(self, x: Tensor, metadata: AttentionMetadata[np.ndarray]) -> Tensor:
        can_capture = self_check.is_trusted(self._device) and self._device not in _uncapturable
        if can_capture and len(x) <= len(self._static_x) and is_decoding(metadata):
            return self._decode(x, metadata)
        batch = ForwardBatch.on(self._device, metadata)
        if self._is_checked:
            return self._forward(x, batch)
        return self._run_checked(x, batch)

    def _decode(self, x: Tensor, metadata: AttentionMetadata[np.ndarray]) -> Tensor:
        num_rows = _bucket(len(x))
        metadata = _pad_metadata(metadata, num_rows)
        packed = torch.from_numpy(pack(metadata)).pin_memory()
        self._static_metadata[: len(packed)].copy_(packed, non_blocking=True)
        self._static_x[: len(x)].copy_(x)

        step = self._captured.get(num_rows)
        if step is None:
            x = self._static_x[:num_rows]
            if num_rows not in self._warm_buckets:
                out = self._run_checked(x, self._static_batch(metadata))
                self._warm_buckets.add(num_rows)
                return out
            step = self._capture(x, self._static_batch(metadata))
            if step is None:
                return self._forward(x, self._static_batch(metadata))
            self._captured[num_rows] = step
        step.graph.replay()
        return step.out

    def _static_batch(self, metadata: AttentionMetadata[np.ndarray]) -> ForwardBatch:
        """Make a batch that reads the static buffer, with room for the longest page tables."""
        shapes = shapes_of(metadata._replace(page_tables=self._max_metadata.page_tables))
        return ForwardBatch(metadata, unpack(self._static_metadata, shapes))

    def _run_checked(self, x: Tensor, batch: ForwardBatch) -> Tensor:
        with guard.only_ops(trust_backends=True):
            out = self._forward(x, batch)
        self._is_checked = True
        return out

    def _capture(self, x: Tensor, batch: ForwardBatch) -> _CapturedStep | None:
        """Capture a step without running it. If that fails, warn and give up graphs on this device."""
        graph = self._device_module.CUDAGraph()
        gc_was_enabled = gc.isenabled()
        gc.disable()  # freeing another graph or pinned memory would break the capture
        try:
            with self_check.setup_lock:
                graph.capture_begin(self._memory_pool, capture_error_mode="thread_local")
                try:
                    out = self._forward(x, batch)
                finally:
                    graph.capture_end()
            return _CapturedStep(graph, out)
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise
            _uncapturable.add(self._device)
            reason = self_check.summary(error)
            warnings.warn(f"Steps on {self._device} run without CUDA graphs ({reason}).", stacklevel=2)
            return None
        finally:
            if gc_was_enabled:
                gc.enable()
