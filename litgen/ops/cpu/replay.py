"""Record a stage's largest step as a list of kernel calls, and replay the list for every step."""

import weakref
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from litgen.ops.batch import AttentionMetadata, Forward, ForwardBatch, MaxBatchShape
from litgen.ops.cpu import program
from litgen.ops.memory import zeros


class Recording:
    """Inside `with`, kernel launches are noted and not run."""

    def __init__(self) -> None:
        self.instructions: list[list[int]] = []
        self.narrowed: int | None = None  # instructions from here on work on the kept rows
        self.pauses: list[tuple[int, Callable[[Tensor], object], Tensor]] = []  # after so many instructions
        self._operands: list[Tensor] = []  # instructions hold bare addresses
        self._buffers: dict[int, Tensor] = {}
        self._spare: dict[int, list[Tensor]] = {}

    def __enter__(self) -> "Recording":
        program.state.recording = self
        return self

    def __exit__(self, *_: object) -> None:
        program.state.recording = None

    def note(self, instruction: list[int], operands: list[Tensor]) -> None:
        self.instructions.append(instruction)
        self._operands += [t for t in operands if t.untyped_storage().data_ptr() not in self._buffers]

    def pause(self, work: Callable[[Tensor], object], x: Tensor) -> None:
        # Through the buffer and not the loan of it, so that later operations may use it again.
        self.pauses.append((len(self.instructions), work, self._buffers[x.data_ptr()].view(x.shape)))

    def allocate(self, shape: tuple[int, ...]) -> Tensor:
        # A buffer is used again once no tensor refers to it, so all blocks work in the same few, which stay in cache.
        size = torch.Size(shape).numel()
        spare = self._spare.setdefault(size, [])
        buffer = spare.pop() if spare else zeros((size,), torch.float32, torch.device("cpu"), dense=True)
        self._buffers[buffer.data_ptr()] = buffer
        loan = buffer.numpy().reshape(shape)
        weakref.finalize(loan, spare.append, buffer)
        return torch.from_numpy(loan)


def narrow() -> None:
    """Note that the rest of the step works on the kept rows."""
    recording = getattr(program.state, "recording", None)
    if recording is not None and recording.narrowed is None:
        recording.narrowed = len(recording.instructions)


def on_host(work: Callable[[Tensor], object], x: Tensor) -> None:
    """Call Python on the rows that the last kernel wrote: now, or at this point of each replay."""
    recording = getattr(program.state, "recording", None)
    work(x) if recording is None else recording.pause(work, x)


class Replay:
    def __init__(self, forward: Forward, example: Tensor, bounds: MaxBatchShape) -> None:
        inputs = zeros((bounds.num_tokens, *example.shape[1:]), example.dtype, example.device)
        self._inputs, self._layout = inputs.numpy(), bounds.blank()
        with Recording() as self._recording:
            self._out = forward(
                inputs, ForwardBatch(self._layout, AttentionMetadata(*map(torch.from_numpy, self._layout)))
            )
        self._instructions = np.array(self._recording.instructions, np.int64)
        self._per_token = self._instructions[:, program.ROWS] // bounds.num_tokens  # experts take several rows for each

    def __call__(self, x: Tensor, layout: AttentionMetadata[np.ndarray]) -> Tensor:
        for buffer, values in zip((self._inputs, *self._layout), (x.numpy(), *layout), strict=True):
            buffer[: len(values)] = values
        self._instructions[:, program.ROWS] = len(x)
        if self._recording.narrowed is not None:
            self._instructions[self._recording.narrowed :, program.ROWS] = len(layout.logits_indices)
        self._instructions[:, program.ROWS] *= self._per_token
        done = 0
        for end, work, written in self._recording.pauses:
            program.run(self._instructions[done:end])
            work(written[: self._instructions[end - 1, program.ROWS]])
            done = end
        program.run(self._instructions[done:])
        return self._out
