"""Run kernels on all threads, one at a time or as a recorded list.

A kernel is a function `(part, parts, rows, *arguments)` that does one part of its work on the first `rows` rows. An
instruction is the address of its machine code, its numbers of parts and rows, and its arguments. One native loop runs a
whole list of them, so a replayed step costs one call from Python and one fork of the threads.
"""

import math
import threading
from collections.abc import Callable, Sequence
from functools import cache
from typing import Literal, Protocol

import numba
import numpy as np
import torch
from llvmlite import ir
from numba import njit, prange, types
from numba.core.base import BaseContext
from numba.core.ccallback import CFunc
from numba.core.typing import Context as TypingContext
from numba.core.typing import Signature
from numba.extending import intrinsic
from numba.np.ufunc import parallel
from torch import Tensor

from litgen.ops.cpu.compiling import compile_entry_point, compile_kernel
from litgen.ops.cpu.simd import BFLOAT16, FLOAT16, I32, I64, Intrinsic, call
from litgen.ops.forking import is_forked_child, kernel_setup_lock
from litgen.ops.memory import zeros
from litgen.ops.transfer import constant

Kernel = Callable[..., None]
Argument = Tensor | int | float | None
_ArgumentKind = torch.dtype | Literal["int"] | None  # what a kernel is specialised on

_PARTS = 1  # where an instruction holds its number of parts
ROWS = 2  # and of rows
_MAX_ARGUMENTS = 18
INSTRUCTION_WORDS = 3 + _MAX_ARGUMENTS
_CACHE_LINE_WORDS = 8  # each counter has a line to itself
_SPINS_BEFORE_YIELDING = 20_000
_FRESH_FLOATS = 8 << 20  # `malloc` maps this much anew each time, and huge pages are quicker to touch
_CPU = torch.device("cpu")
_POINTERS = {
    torch.float32: types.CPointer(types.float32),
    torch.bfloat16: types.CPointer(BFLOAT16),
    torch.float16: types.CPointer(FLOAT16),
    torch.int32: types.CPointer(types.int32),
    torch.uint8: types.CPointer(types.uint8),
    torch.int8: types.CPointer(types.int8),
}
_WORK_ARGUMENTS = (types.int64[:, ::1], types.int64[::1])  # instructions and counters


def _numba_type(kind: _ArgumentKind) -> types.Type:
    if isinstance(kind, torch.dtype):
        return _POINTERS[kind]
    return types.none if kind is None else types.int64


@cache
def _compiled(kernel: Kernel, kinds: tuple[_ArgumentKind, ...]) -> CFunc:
    signature = types.void(types.int64, types.int64, types.int64, *map(_numba_type, kinds))
    return compile_kernel(kernel, signature)


@intrinsic
def _atomic_increment(_: TypingContext, counters: types.Array, index: types.Integer) -> Intrinsic:
    """Add one to a counter, and return what it was."""

    def emit(context: BaseContext, builder: ir.IRBuilder, _: Signature, args: Sequence[ir.Value]) -> ir.Value:
        address = builder.gep(context.make_array(counters)(context, builder, args[0]).data, [args[1]])
        return builder.atomic_rmw("add", address, I64(1), "acq_rel")

    return types.int64(counters, types.int64), emit


@intrinsic
def _atomic_load(_: TypingContext, counters: types.Array, index: types.Integer) -> Intrinsic:
    def emit(context: BaseContext, builder: ir.IRBuilder, _: Signature, args: Sequence[ir.Value]) -> ir.Value:
        address = builder.gep(context.make_array(counters)(context, builder, args[0]).data, [args[1]])
        return builder.load_atomic(address, "acquire", 8)

    return types.int64(counters, types.int64), emit


@intrinsic
def _yield_thread(_: TypingContext) -> Intrinsic:
    return types.int32(), lambda _, builder, *__: call(builder, "sched_yield", I32)


@intrinsic
def _execute(_: TypingContext, instruction: types.Array, part: types.Integer) -> Intrinsic:
    """Call a kernel. All its arguments are 64 bits wide, and C's calling convention lets it ignore the spare ones."""

    def emit(context: BaseContext, builder: ir.IRBuilder, _: Signature, args: Sequence[ir.Value]) -> None:
        words = context.make_array(instruction)(context, builder, args[0]).data
        address, *arguments = (builder.load(builder.gep(words, [I64(i)])) for i in range(INSTRUCTION_WORDS))
        function_type = ir.FunctionType(ir.VoidType(), [I64] * INSTRUCTION_WORDS)
        builder.call(builder.inttoptr(address, function_type.as_pointer()), [args[1], *arguments])

    return types.void(instruction, types.int64), emit


@njit
def _work(instructions: np.ndarray, counters: np.ndarray) -> None:
    """Claim and run parts of each instruction in turn.

    Threads wait for parts, not for each other, so any number of them finishes the list.
    """
    for index in range(len(instructions)):
        num_parts = instructions[index, _PARTS]
        claimed = 2 * _CACHE_LINE_WORDS * index
        finished = claimed + _CACHE_LINE_WORDS
        part = _atomic_increment(counters, claimed)
        while part < num_parts:
            _execute(instructions[index], part)
            _atomic_increment(counters, finished)
            part = _atomic_increment(counters, claimed)
        spins = 0
        while _atomic_load(counters, finished) < num_parts:
            spins += 1
            if spins > _SPINS_BEFORE_YIELDING:
                _yield_thread()


def _work_in_parallel(instructions: np.ndarray, counters: np.ndarray, num_threads: int) -> None:
    for _ in prange(num_threads):
        _work(instructions, counters)


def _work_serially(instructions: np.ndarray, counters: np.ndarray) -> None:
    _work(instructions, counters)


class _Threads:
    """Numba's threads, following `torch.set_num_threads`."""

    def __init__(self) -> None:
        with kernel_setup_lock:
            # Numba's own lock starts a tracker process, which reports it as leaked when a worker exits.
            parallel._backend_init_process_lock = threading.RLock()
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


class Recorder(Protocol):
    """Takes a thread's launches and allocations while a step is being recorded."""

    def record(self, kernel: Kernel, num_rows: int, arguments: Sequence[Argument], parts_per_thread: int) -> None: ...

    def allocate(self, shape: tuple[int, ...]) -> Tensor: ...

    def switch_to_logit_rows(self) -> None: ...

    def add_host_callback(self, function: Callable[[Tensor], object], x: Tensor) -> None: ...


class _State(threading.local):
    recorder: Recorder | None = None


state = _State()


def thread_count() -> int:
    return min(torch.get_num_threads(), numba.config.NUMBA_NUM_THREADS)


def run(instructions: np.ndarray) -> None:
    """Run a list of instructions to its end."""
    counters = np.zeros(2 * _CACHE_LINE_WORDS * len(instructions), np.int64)
    if is_forked_child():  # OpenMP's threads do not survive a fork
        _serial_runner()(instructions, counters)
    else:
        _threads().run(instructions, counters)


def empty(*shape: int) -> Tensor:
    """Allocate a float32 tensor for a kernel to fill."""
    if state.recorder is not None:
        return state.recorder.allocate(shape)
    if math.prod(shape) >= _FRESH_FLOATS:
        return zeros(shape, torch.float32, _CPU, dense=True)
    return torch.empty(shape, dtype=torch.float32, device=_CPU)


def encode(
    kernel: Kernel, num_rows: int, arguments: Sequence[Argument], parts_per_thread: int
) -> tuple[list[int], list[Tensor]]:
    """Return the instruction for a launch, and the tensors that must live as long as it does."""
    words: list[int] = []
    kinds: list[_ArgumentKind] = []
    operands = []
    for argument in arguments:
        if isinstance(argument, float):
            argument = constant((argument,), _CPU)
        if isinstance(argument, Tensor):
            if not argument.is_cpu or argument.dtype not in _POINTERS:
                raise RuntimeError(f"A CPU kernel cannot read a {argument.dtype} tensor on {argument.device}.")
            operand = argument.contiguous()
            operands.append(operand)
            words.append(operand.data_ptr())
            kinds.append(operand.dtype)
        elif argument is None:
            words.append(0)
            kinds.append(None)
        else:
            words.append(int(argument))
            kinds.append("int")
    address = _compiled(kernel, tuple(kinds)).address
    assert address is not None
    num_parts = thread_count() * parts_per_thread
    padding = [0] * (_MAX_ARGUMENTS - len(words))
    return [address, num_parts, num_rows, *words, *padding], operands


def launch(kernel: Kernel, num_rows: int, *arguments: Argument, parts_per_thread: int = 1) -> None:
    """Run or record a kernel. It receives tensors as pointers, its output first, and a float as a pointer to one."""
    if state.recorder is not None:
        state.recorder.record(kernel, num_rows, arguments, parts_per_thread)
        return
    instruction, _operands = encode(kernel, num_rows, arguments, parts_per_thread)
    run(np.array([instruction], np.int64))
