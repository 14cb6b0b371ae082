"""Run a stage's decode steps as CUDA graphs, one for each bucket of sizes. Prefill runs the same code uncaptured."""

import gc
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from litgen.ops import guard
from litgen.ops.backend import ProcessGroup
from litgen.ops.batch import AttentionMetadata, Forward, ForwardBatch, MaxBatchShape, pack, shapes_of, unpack
from litgen.ops.cuda import self_check
from litgen.ops.memory import is_out_of_memory, zeros
from litgen.ops.runs import is_decoding
from litgen.ops.streams import DEVICE_MODULES
from litgen.ops.transfer import upload_into

_MAX_GRAPH_ROWS = 256  # past this, the launches cost little beside the work
_uncapturable: set[torch.device] = set()


def _bucket(num_rows: int) -> int:
    """Round up to a power of two, or past 32 to a multiple of 32."""
    if num_rows <= 32:
        return 1 << (num_rows - 1).bit_length()
    return (num_rows + 31) // 32 * 32


def _pad_metadata(metadata: AttentionMetadata[np.ndarray], num_rows: int) -> AttentionMetadata[np.ndarray]:
    def pad(array: np.ndarray, value: int = 0) -> np.ndarray:
        if len(array) == num_rows:
            return array
        padding = np.full((num_rows - len(array), *array.shape[1:]), value, np.int32)
        return np.concatenate([array, padding])

    positions, *per_row, page_tables = metadata
    return AttentionMetadata._make([pad(positions, -1), *map(pad, per_row), page_tables])


@dataclass
class _CapturedStep:
    graph: torch.cuda.CUDAGraph
    out: Tensor


@contextmanager
def _ready_to_capture() -> Iterator[None]:
    gc_was_enabled = gc.isenabled()
    gc.disable()  # freeing another graph or pinned memory would break the capture
    try:
        # A capture creates the random generator's state tensors, which later ones update in any mode.
        with self_check.setup_lock, torch.inference_mode(False), torch.no_grad():
            yield
    finally:
        if gc_was_enabled:
            gc.enable()


class CUDAGraphRunner:
    """A bucket's first step is a warm-up, which compiles and checks its kernels. Its second is captured.

    The very first step and every warm-up run under `guard.only_ops`, so nothing but `ops` calls is ever captured.

    Args:
        forward: A stage's step.
        example: One row of its input.
        max_shape: The largest step.
        tp_group: The NCCL group of the step's all-reduces. Its ranks pad alike, and capture a step all or not at all.
        may_capture: If not, this rank only keeps in step with its group.
    """

    def __init__(
        self,
        forward: Forward,
        example: Tensor,
        max_shape: MaxBatchShape,
        *,
        tp_group: ProcessGroup | None = None,
        may_capture: bool = True,
    ) -> None:
        self._forward = forward
        self._tp_group = tp_group
        self._may_capture = may_capture
        self._device = example.device
        self._device_module = DEVICE_MODULES[example.device.type]
        self._max_rows = _bucket(min(max_shape.num_tokens, _MAX_GRAPH_ROWS))
        self._max_metadata = max_shape._replace(num_tokens=self._max_rows).blank()
        self._static_x = zeros((self._max_rows, *example.shape[1:]), example.dtype, self._device)
        self._static_metadata = zeros(pack(self._max_metadata).shape, torch.int32, self._device)
        self._uploaded: AttentionMetadata[np.ndarray] | None = None  # what `_static_metadata` holds
        self._is_checked = False
        self._warm_buckets: set[int] = set()
        self._captured: dict[int, _CapturedStep | None] = {}  # `None` for a bucket that could not be captured
        self._memory_pool = self._device_module.graph_pool_handle()  # shared: each result is read before the next step

    def __call__(self, x: Tensor, metadata: AttentionMetadata[np.ndarray]) -> Tensor:
        if self._takes_a_bucket(metadata):
            return self._decode(x, metadata)
        batch = ForwardBatch.on(self._device, metadata)
        if self._is_checked:
            return self._forward(x, batch)
        return self._run_checked(x, batch)

    def _can_capture(self) -> bool:
        return self._may_capture and self_check.is_trusted(self._device) and self._device not in _uncapturable

    def _takes_a_bucket(self, metadata: AttentionMetadata[np.ndarray]) -> bool:
        num_rows = len(metadata.positions)
        if num_rows > self._max_rows or (self._tp_group is None and not self._can_capture()):
            return False
        return num_rows == 1 or metadata is self._uploaded or is_decoding(metadata)

    def _decode(self, x: Tensor, metadata: AttentionMetadata[np.ndarray]) -> Tensor:
        num_tokens = len(metadata.positions)
        num_rows = _bucket(num_tokens)
        if metadata is not self._uploaded:  # the head's stays the same from step to step
            packed = pack(_pad_metadata(metadata, num_rows))
            upload_into(self._static_metadata[: len(packed)], packed)
            self._uploaded = metadata
        self._static_x[:num_tokens].copy_(x)

        if num_rows not in self._warm_buckets:
            out = self._run_checked(*self._static_inputs(metadata, num_rows))
            self._warm_buckets.add(num_rows)
            return out
        if num_rows not in self._captured:
            self._captured[num_rows] = self._capture_on_all_ranks(*self._static_inputs(metadata, num_rows))
        step = self._captured[num_rows]
        if step is None:
            return self._forward(*self._static_inputs(metadata, num_rows))
        step.graph.replay()
        return step.out

    def _static_inputs(self, metadata: AttentionMetadata[np.ndarray], num_rows: int) -> tuple[Tensor, ForwardBatch]:
        """Make inputs that read the static buffers, with room for the longest page tables."""
        padded = _pad_metadata(metadata, num_rows)
        shapes = shapes_of(padded._replace(page_tables=self._max_metadata.page_tables))
        return self._static_x[:num_rows], ForwardBatch(padded, unpack(self._static_metadata, shapes))

    def _run_checked(self, x: Tensor, batch: ForwardBatch) -> Tensor:
        with guard.only_ops(trust_backends=True):
            out = self._forward(x, batch)
        self._is_checked = True
        return out

    def _capture_on_all_ranks(self, x: Tensor, batch: ForwardBatch) -> _CapturedStep | None:
        step = self._try_capture(x, batch) if self._can_capture() else None
        if self._tp_group is None:
            return step
        num_failures = torch.full((1,), int(step is None), dtype=torch.int32, device=self._device)
        self._tp_group.allreduce([num_failures]).wait()
        return None if num_failures.item() else step

    def _try_capture(self, x: Tensor, batch: ForwardBatch) -> _CapturedStep | None:
        """Capture a step, or warn and give up: on this bucket for lack of memory, and otherwise on this device."""
        try:
            with _ready_to_capture():
                return self._capture_with_retry(x, batch)
        except RuntimeError as error:
            if is_out_of_memory(error):
                message = f"Steps of {len(x)} tokens on {self._device} run without a CUDA graph, for lack of memory."
            else:
                _uncapturable.add(self._device)
                message = f"Steps on {self._device} run without CUDA graphs ({_first_line(error)})."
        warnings.warn(message, stacklevel=2)
        return None

    def _capture_with_retry(self, x: Tensor, batch: ForwardBatch) -> _CapturedStep:
        """Free PyTorch's cached blocks if need be: a graph's pool cannot take them, nor free them while capturing.

        It is not done before every capture, since it waits for the whole device, NCCL's transfers included.
        """
        try:
            return self._capture(x, batch)
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
        self._device_module.empty_cache()
        return self._capture(x, batch)

    def _capture(self, x: Tensor, batch: ForwardBatch) -> _CapturedStep:
        """Capture a step without running it."""
        if not any(self._captured.values()):  # a pool cannot be used again once all its graphs are gone
            self._memory_pool = self._device_module.graph_pool_handle()
        graph = self._device_module.CUDAGraph()
        graph.capture_begin(self._memory_pool, capture_error_mode="thread_local")
        try:
            out = self._forward(x, batch)
        except BaseException:
            # Ending it would only say that an earlier call failed, or that the graph is empty.
            with suppress(RuntimeError), warnings.catch_warnings(action="ignore"):
                self._end_capture(graph)
            raise
        self._end_capture(graph)
        return _CapturedStep(graph, out)

    def _end_capture(self, graph: torch.cuda.CUDAGraph) -> None:
        try:
            graph.capture_end()
        except RuntimeError:
            if self._device.type == "cuda":
                _recover_from_failed_capture(self._device, self._memory_pool)
            raise


def _first_line(error: Exception) -> str:
    """Shorten one of CUDA's errors, whose other lines are the same advice for all."""
    cause, _, _ = str(error).partition("\n")
    return f"{type(error).__name__}: {cause}"


def _recover_from_failed_capture(device: torch.device, pool: tuple[int, int]) -> None:
    """Finish what `capture_end` leaves undone when it raises. Else random numbers raise, and no memory is freed."""
    with suppress(RuntimeError):  # later versions of PyTorch have done it
        torch._C._cuda_endAllocateToPool(device.index, pool)
        torch._C._cuda_releasePool(device.index, pool)
    with suppress(RuntimeError):  # only a capture that succeeds takes the random generator out of its capture mode
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin(capture_error_mode="thread_local")
        try:
            torch.zeros(1, device=device)
        finally:
            graph.capture_end()
