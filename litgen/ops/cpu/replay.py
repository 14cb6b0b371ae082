"""Record a stage's largest step as a list of kernel calls, and replay the list for every step."""

import weakref
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from litgen.ops import guard
from litgen.ops.batch import AttentionMetadata, Forward, ForwardBatch, MaxBatchShape
from litgen.ops.cpu import runtime
from litgen.ops.memory import zeros


class _HostCallback(NamedTuple):
    after: int  # how many instructions come before it
    function: Callable[[Tensor], object]
    argument: Tensor


def _storage_address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


class Recording:
    """Inside `with`, this thread's kernel launches are noted and not run."""

    def __init__(self, inputs: Sequence[Tensor], num_tokens: int) -> None:
        self.instructions: list[list[int]] = []
        self.logit_rows_from: int | None = None  # instructions from here on work on the rows that need logits
        self.callbacks: list[_HostCallback] = []
        self._num_tokens = num_tokens
        self._input_addresses = {_storage_address(tensor) for tensor in inputs if tensor.numel()}
        self._constants: list[Tensor] = []  # kept alive, since instructions hold bare addresses
        self._buffers: dict[int, Tensor] = {}  # by address
        self._free_buffers: dict[int, list[Tensor]] = {}  # by size

    def __enter__(self) -> "Recording":
        runtime.state.recorder = self
        return self

    def __exit__(self, *_: object) -> None:
        runtime.state.recorder = None

    def _is_activation(self, tensor: Tensor) -> bool:
        address = _storage_address(tensor)
        return address in self._buffers or address in self._input_addresses

    def record(
        self, kernel: runtime.Kernel, num_rows: int, arguments: Sequence[runtime.Argument], parts_per_thread: int
    ) -> None:
        """Note a launch, unless a replay with other values or fewer rows would get it wrong."""
        with guard.unchecked():
            tensors = [argument for argument in arguments if isinstance(argument, Tensor)]
            if any(self._is_activation(tensor) and not tensor.is_contiguous() for tensor in tensors):
                guard.reject("passes a kernel a strided view, and so needs a contiguous copy")
            _output, *inputs = tensors
            if num_rows % self._num_tokens or not any(map(self._is_activation, inputs)):
                guard.reject(f"runs the {kernel.__name__} kernel on something other than the step's tokens")
            instruction, operands = runtime.encode(kernel, num_rows, arguments, parts_per_thread)
            self.instructions.append(instruction)
            self._constants += [tensor for tensor in operands if not self._is_activation(tensor)]

    def switch_to_logit_rows(self) -> None:
        """Note that the rest of the step works on the rows that need logits."""
        if self.logit_rows_from is None:
            self.logit_rows_from = len(self.instructions)

    def add_host_callback(self, function: Callable[[Tensor], object], x: Tensor) -> None:
        """Call Python at this point of each replay, on the rows of `x` that the last kernel wrote."""
        with guard.unchecked():
            buffer = self._buffers[x.data_ptr()].view(x.shape)  # holding `x` itself would keep its buffer from reuse
        self.callbacks.append(_HostCallback(len(self.instructions), function, buffer))

    def allocate(self, shape: tuple[int, ...]) -> Tensor:
        """Return a float32 activation.

        Its buffer is reused once no tensor refers to it, so all blocks work in the same few, which stay in cache.
        """
        size = torch.Size(shape).numel()
        free = self._free_buffers.setdefault(size, [])
        with guard.unchecked():
            buffer = free.pop() if free else zeros((size,), torch.float32, torch.device("cpu"), dense=True)
            self._buffers[buffer.data_ptr()] = buffer
            array = buffer.numpy().reshape(shape)  # it dies with the last view of the tensor below
            weakref.finalize(array, free.append, buffer)
            return torch.from_numpy(array)


class CPUReplayRunner:
    """Records `forward` once on fixed buffers. A step copies its inputs in, sets the row counts, and runs the list."""

    def __init__(self, forward: Forward, example: Tensor, max_shape: MaxBatchShape) -> None:
        x = zeros((max_shape.num_tokens, *example.shape[1:]), example.dtype, example.device)
        metadata = max_shape.blank()
        metadata_tensors = AttentionMetadata(*map(torch.from_numpy, metadata))
        self._input_buffers = (x.numpy(), *metadata)
        self._recording = Recording([x, *metadata_tensors], max_shape.num_tokens)
        with self._recording, guard.only_ops():
            self._out = forward(x, ForwardBatch(metadata, metadata_tensors))
        self._instructions = np.array(self._recording.instructions, np.int64).reshape(-1, runtime.INSTRUCTION_WORDS)
        self._rows_per_token = self._instructions[:, runtime.ROWS] // max_shape.num_tokens  # several for experts

    def __call__(self, x: Tensor, metadata: AttentionMetadata[np.ndarray]) -> Tensor:
        for buffer, values in zip(self._input_buffers, (x.numpy(), *metadata), strict=True):
            buffer[: len(values)] = values

        num_rows = self._instructions[:, runtime.ROWS]  # a view
        num_rows[:] = len(x)
        if self._recording.logit_rows_from is not None:
            num_rows[self._recording.logit_rows_from :] = len(metadata.logits_indices)
        num_rows *= self._rows_per_token

        num_done = 0
        for callback in self._recording.callbacks:
            runtime.run(self._instructions[num_done : callback.after])
            callback.function(callback.argument[: num_rows[callback.after - 1]])
            num_done = callback.after
        runtime.run(self._instructions[num_done:])
        return self._out
