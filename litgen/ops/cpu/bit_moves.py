"""Compile a function that only moves bits within each block of bytes into one pass of byte shuffles.

PyTorch takes a dozen passes to turn a file's blocks into our words. What such a function does to each single bit says
all about it, so it is written once, in PyTorch, and the kernel is derived from that.
"""

import hashlib
import json
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence

import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.core.base import BaseContext
from numba.core.typing import Context as TypingContext
from numba.core.typing import Signature
from numba.extending import intrinsic
from torch import Tensor

from litgen.ops.cpu.partition import part_range
from litgen.ops.cpu.registers import offset, read, write
from litgen.ops.cpu.runtime import Kernel, launch
from litgen.ops.cpu.simd import Intrinsic, Pointer, shuffle

_OCTET = ir.IntType(8)

type _Term = tuple[int, list[int], list[int]]  # a left shift, then each output byte's source byte and mask


def _terms(reached: np.ndarray) -> list[_Term]:
    """Express an output as an OR of shuffled, shifted and masked bytes. `reached` is `(input bits, output bits)`."""
    size = reached.shape[1] // 8
    masks: Counter[tuple[int, int, int]] = Counter()
    for source, target in np.argwhere(reached).tolist():
        masks[target % 8 - source % 8, target // 8, source // 8] += 1 << target % 8
    terms: dict[tuple[int, int], _Term] = {}
    num_used: dict[tuple[int, int], int] = defaultdict(int)  # a byte may take the same shift of several sources
    for (shift, target, source), mask in masks.items():
        _, sources, own_masks = terms.setdefault((shift, num_used[shift, target]), (shift, [0] * size, [0] * size))
        num_used[shift, target] += 1
        sources[target] = source
        own_masks[target] = mask
    return list(terms.values())


@intrinsic(prefer_literal=True)
def _move(
    _: TypingContext,
    plan: types.StringLiteral,
    out: types.Type,
    blocks: types.Type,
    index: types.Type,
    count: types.Type,
) -> Intrinsic:
    """Convert one of `count` blocks. Each output has a section of `out` for all of them."""
    block_bytes, outputs = json.loads(plan.literal_value)

    def emit(_: BaseContext, builder: ir.IRBuilder, __: Signature, args: Sequence[ir.Value]) -> None:
        section, blocks, index, count = args[1:]
        block = read(builder, offset(builder, blocks, (index, block_bytes)), ir.VectorType(_OCTET, block_bytes))
        for flips, terms in outputs:
            octets = ir.VectorType(_OCTET, len(flips))
            value = octets(flips)
            for shift, sources, masks in terms:
                picked = shuffle(builder, block, block, sources)
                moved = builder.shl(picked, octets(shift)) if shift > 0 else builder.lshr(picked, octets(-shift))
                value = builder.xor(value, builder.and_(moved, octets(masks)))
            write(builder, offset(builder, section, (index, len(flips))), value)
            section = offset(builder, section, (count, len(flips)))

    return types.void(plan, out, blocks, types.int64, types.int64), emit


def _make_kernel(plan: str) -> Kernel:
    def move_bits(part: int, parts: int, rows: int, out: Pointer, blocks: Pointer) -> None:
        for index in range(*part_range(rows, part, parts)):
            _move(plan, out, blocks, index, rows)

    move_bits.__qualname__ = f"move_bits_{hashlib.sha256(plan.encode()).hexdigest()[:16]}"  # see `per_layout`
    return move_bits


class BitMover:
    """A quick stand-in for `function`, which maps `(blocks, block_bytes)` uint8 to tensors with a row for each block.

    Each bit that it returns must be a constant, or one bit of the same block, flipped or not. Its tensors with the
    widest elements must come first.
    """

    def __init__(self, function: Callable[[Tensor], Sequence[Tensor | None]], block_bytes: int) -> None:
        probes = np.packbits(
            np.eye(8 * block_bytes + 1, 8 * block_bytes, -1, np.uint8), 1, "little"
        )  # 0, then each bit
        self._examples = function(torch.from_numpy(probes))
        outputs = []
        for example in self._examples:
            if example is not None:
                octets = example.contiguous().view(torch.uint8).numpy()
                outputs.append(
                    (octets[0].tolist(), _terms(np.unpackbits(octets[1:] ^ octets[0], 1, bitorder="little")))
                )
        self._kernel = _make_kernel(json.dumps([block_bytes, outputs]))
        self._sizes = [len(flips) for flips, _ in outputs]

    def __call__(self, blocks: Tensor) -> list[Tensor | None]:
        count = len(blocks)
        out = blocks.new_empty(count * sum(self._sizes))
        launch(self._kernel, count, out, blocks)
        sections = iter(out.split([count * size for size in self._sizes]))
        return [None if each is None else next(sections).view(each.dtype).view(count, -1) for each in self._examples]
