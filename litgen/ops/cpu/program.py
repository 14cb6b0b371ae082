"""Run kernels on all threads, one at a time or as a recorded list.

A kernel is a function `(part, parts, rows, *arguments)` that does one part of its work on the first `rows` rows. An
instruction is the address of its machine code, its numbers of parts and rows, and its arguments. One native loop runs a
whole list of them, so a replayed step costs one call from Python and one fork of the threads.
"""

import math
import threading
from collections.abc import Callable
from functools import cache
from typing import Any

import numba
import numpy as np
import torch
from llvmlite import ir
from numba import njit, prange, types
from numba.extending import intrinsic
from torch import Tensor

from litgen.ops.cpu.compiling import compile_entry_point, compile_kernel
from litgen.ops.cpu.simd import BFLOAT16, FLOAT16, FP8, I32, I64, INT4, INT8, call
from litgen.ops.forking import is_forked_child, kernel_setup_lock
from litgen.ops.memory import zeros
from litgen.ops.transfer import constant

ROWS = 2  # where an instruction holds its number of rows
_ARGUMENTS = 18  # the most that a kernel may take
_SPINS_BEFORE_YIELDING = 20_000
_FRESH_FLOATS = 8 << 20  # `malloc` maps this much anew each time, and huge pages are quicker to touch
_CPU = torch.device("cpu")
_POINTERS = {
    torch.float32: types.CPointer(types.float32),
    torch.bfloat16: types.CPointer(BFLOAT16),
    torch.float16: types.CPointer(FLOAT16),
    torch.int32: types.CPointer(types.int32),
    torch.uint8: types.CPointer(INT4),
    torch.int8: types.CPointer(INT8),
    torch.float8_e4m3fn: types.CPointer(FP8),
}
_WORK_ARGUMENTS = (types.int64[:, ::1], types.int64[::1])  # instructions and counters


@cache
def _machine_code(kernel: Callable[..., None], kinds: tuple[Any, ...]) -> Any:
    arguments = [types.none if kind is None else _POINTERS.get(kind, types.int64) for kind in kinds]
    signature = types.void(types.int64, types.int64, types.int64, *arguments)
    return compile_kernel(kernel, signature)


@intrinsic
def _count(_: Any, counters: Any, index: Any) -> Any:
    """Add one to a counter atomically, and return what it was."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        address = builder.gep(context.make_array(counters)(context, builder, args[0]).data, [args[1]])
        return builder.atomic_rmw("add", address, I64(1), "acq_rel")

    return types.int64(counters, types.int64), emit


@intrinsic
def _read(_: Any, counters: Any, index: Any) -> Any:
    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        address = builder.gep(context.make_array(counters)(context, builder, args[0]).data, [args[1]])
        return builder.load_atomic(address, "acquire", 8)

    return types.int64(counters, types.int64), emit


@intrinsic
def _yield_thread(_: Any) -> Any:
    return types.int32(), lambda _, builder, *__: call(builder, "sched_yield", I32)


@intrinsic
def _execute(_: Any, instruction: Any, part: Any) -> Any:
    """Call a kernel. All its arguments are 64 bits wide, and C's calling convention lets it ignore the spare ones."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> None:
        words = context.make_array(instruction)(context, builder, args[0]).data
        address, *arguments = (builder.load(builder.gep(words, [I64(i)])) for i in range(3 + _ARGUMENTS))
        kind = ir.FunctionType(ir.VoidType(), [I64] * (3 + _ARGUMENTS))
        builder.call(builder.inttoptr(address, kind.as_pointer()), [args[1], *arguments])

    return types.void(instruction, types.int64), emit


@njit
def _work(instructions: Any, counters: Any) -> None:
    # Threads wait for parts, not for each other, so any number of them finishes the list.
    for index in range(len(instructions)):
        parts, claimed, finished = instructions[index, 1], 16 * index, 16 * index + 8  # a cache line each
        part = _count(counters, claimed)
        while part < parts:
            _execute(instructions[index], part)
            _count(counters, finished)
            part = _count(counters, claimed)
        spins = 0
        while _read(counters, finished) < parts:
            spins += 1
            if spins > _SPINS_BEFORE_YIELDING:
                _yield_thread()


def _work_in_parallel(instructions: Any, counters: Any, threads: int) -> None:
    for _ in prange(threads):
        _work(instructions, counters)


def _work_serially(instructions: np.ndarray, counters: np.ndarray) -> None:
    _work(instructions, counters)


class _Threads:
    """Numba's threads, following `torch.set_num_threads`."""

    def __init__(self) -> None:
        with kernel_setup_lock:
            wanted = torch.get_num_threads()
            numba.get_num_threads()  # starts the pool, which resets torch's count
            torch.set_num_threads(wanted)
        self._lock = threading.Lock()  # Numba's fallback pool aborts on concurrent calls
        self._run = compile_entry_point(_work_in_parallel, types.void(*_WORK_ARGUMENTS, types.int64), parallel=True)

    def run(self, instructions: np.ndarray, counters: np.ndarray) -> None:
        threads = thread_count()
        with self._lock:
            numba.set_num_threads(threads)
            self._run(instructions, counters, threads)


@cache
def _serial_runner() -> Callable[..., None]:
    return compile_entry_point(_work_serially, types.void(*_WORK_ARGUMENTS), parallel=False)


_threads = cache(_Threads)
state = threading.local()  # its `recording`, if set, takes the launches


def thread_count() -> int:
    return min(torch.get_num_threads(), numba.config.NUMBA_NUM_THREADS)


def run(instructions: np.ndarray) -> None:
    counters = np.zeros(16 * len(instructions), np.int64)
    if is_forked_child():  # OpenMP's threads do not survive a fork
        _serial_runner()(instructions, counters)
    else:
        _threads().run(instructions, counters)


def empty(*shape: int) -> Tensor:
    """A float32 tensor for a kernel to fill."""
    recording = getattr(state, "recording", None)
    if recording is not None:
        return recording.allocate(shape)
    if math.prod(shape) >= _FRESH_FLOATS:
        return zeros(shape, torch.float32, _CPU, dense=True)
    return torch.empty(shape, dtype=torch.float32, device=_CPU)


def launch(
    kernel: Callable[..., None], rows: int, *arguments: Tensor | int | float | None, parts_per_thread: int = 1
) -> None:
    """Run or record a kernel. It receives tensors as pointers, and a float as a pointer to one."""
    words: list[int] = []
    kinds: list[Any] = []
    operands = []
    for argument in arguments:
        if isinstance(argument, float):
            argument = constant((argument,), _CPU)
        if isinstance(argument, Tensor):
            if not argument.is_cpu or argument.dtype not in _POINTERS:
                raise RuntimeError(f"A CPU kernel cannot read a {argument.dtype} tensor on {argument.device}.")
            operands.append(argument.contiguous())
            words.append(operands[-1].data_ptr())
            kinds.append(argument.dtype)
        else:
            words.append(argument or 0)
            kinds.append(None if argument is None else int)
    instruction = [_machine_code(kernel, tuple(kinds)).address, thread_count() * parts_per_thread, rows, *words]
    instruction += [0] * (_ARGUMENTS - len(words))
    if (recording := getattr(state, "recording", None)) is None:
        run(np.array([instruction], np.int64))
    else:
        recording.note(instruction, operands)
