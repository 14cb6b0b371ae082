"""What a kernel for packed matrices is compiled for: the matrix's layout, and the arithmetic that multiplies it.

To these kernels every integer weight is `scale * (code - centre) + offset`, where the code is unsigned, the centre is a
constant, and the scale and offset are floats that hold for a block of inputs.
"""

from collections.abc import Callable
from dataclasses import astuple, dataclass
from functools import cache
from typing import Literal

from numba import types
from numba.core.imputils import lower_constant
from numba.extending import models, register_model, typeof_impl

from litgen.ops.cpu.runtime import Kernel
from litgen.ops.packed import BITS, RUN, TABLES, split_bits

# What a lane sums: float32 products, two products of 16 bits, or four of 8 bits. "pairs" are "quads" for a CPU without
# VNNI, which sums them in the lane's two 16-bit halves.
type Arithmetic = Literal["floats", "shorts", "quads", "pairs"]
_INPUTS_PER_WORD = {"floats": 1, "shorts": 2, "quads": 4, "pairs": 4}


@dataclass(frozen=True)
class Layout:
    """The first three fields are a `QuantConfig`'s. Its group is left to run time, so fewer kernels are compiled."""

    kind: str
    zero: str
    sub_group: int
    scale_bytes: int
    sub_scale_bytes: int
    arithmetic: Arithmetic
    block: int  # inputs that are rounded together, and summed before a scale is applied

    @property
    def name(self) -> str:
        return "_".join(map(str, astuple(self)))

    @property
    def bits(self) -> int:
        return BITS[self.kind]

    @property
    def codes_per_word(self) -> int:
        """The codes that have their low bits in one word."""
        return 32 // split_bits(self.bits)[0]

    @property
    def inputs_per_word(self) -> int:
        return _INPUTS_PER_WORD[self.arithmetic]

    @property
    def unit(self) -> int:
        """The fewest inputs that make both whole blocks and whole words."""
        return max(self.block, RUN) if split_bits(self.bits)[1] else self.block

    @property
    def has_offsets(self) -> bool:
        return self.zero != "symmetric" and self.kind != "fp8"

    @property
    def centre(self) -> int:
        if self.kind in TABLES:
            return -min(TABLES[self.kind])
        needs_headroom = self.arithmetic == "pairs" and self.bits > 4  # centred codes have smaller sums
        return 2 ** (self.bits - 1) if self.zero == "symmetric" or needs_headroom else 0

    @property
    def largest_value(self) -> int:
        """The largest magnitude of `code - centre`."""
        if self.kind in TABLES:
            return max(map(abs, TABLES[self.kind]))
        return self.centre or 2**self.bits - 1

    @property
    def statistics(self) -> list[str]:
        """The words that follow a block of rounded inputs.

        `step` is what 1 stands for, `sum` is the sum of the rounded values, and `start` is minus the centre times the
        sum of the integers, which a lane starts from.
        """
        if self.arithmetic == "floats":
            return []
        return ["step", *["sum"] * self.has_offsets, *["start"] * bool(self.centre)]

    @property
    def block_words(self) -> int:
        """The size of one block of prepared inputs."""
        return self.block // self.inputs_per_word + len(self.statistics)

    def input_order(self) -> list[int]:
        """Order a block's inputs so that a word holds those whose codes one shift and mask pick out of a word."""
        num_shifts = self.codes_per_word // self.inputs_per_word
        return [
            first + shift + num_shifts * i
            for first in range(0, self.block, self.codes_per_word)
            for shift in range(num_shifts)
            for i in range(self.inputs_per_word)
        ]


class LayoutType(types.Dummy):
    """Numba's type for a `Layout`. It has no value at run time, and lets an intrinsic see the layout as it compiles."""

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        super().__init__(f"litgen.{layout.name}")


register_model(LayoutType)(models.OpaqueModel)
typeof_impl.register(Layout)(lambda layout, _: LayoutType(layout))
lower_constant(LayoutType)(lambda context, *_: context.get_dummy_value())


def per_layout(make_kernel: Callable[[Layout], Kernel]) -> Callable[[Layout], Kernel]:
    """Make each layout's kernel once, under a name of its own, since cached machine code is linked by name."""

    @cache
    def kernel_for(layout: Layout) -> Kernel:
        kernel = make_kernel(layout)
        kernel.__qualname__ = f"{kernel.__name__}_{layout.name}"
        return kernel

    return kernel_for
