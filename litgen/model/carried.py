"""Activations that the embedding or a block leaves in `batch.carried` for later blocks, as in Gemma 4.

A module names what it takes in `carried_in` and what it leaves in `carried_out`. Between stages, whatever is still
needed travels as more columns of the hidden states, so pipelines and rings need to know only a width.
"""

from collections.abc import Mapping, Sequence

from torch import Tensor, nn

from litgen import ops
from litgen.errors import LitgenError
from litgen.ops.batch import ForwardBatch
from litgen.ops.transfer import transfer

type Widths = Mapping[str, int]  # by the activation's name


def needed_by(blocks: Sequence[nn.Module]) -> Widths:
    """List what these blocks take that was left before the first of them."""
    needed: dict[str, int] = {}
    for block in reversed(blocks):
        for module in block.modules():
            for name in getattr(module, "carried_out", ()):
                needed.pop(name, None)
            needed |= getattr(module, "carried_in", {})
    return needed


def take(batch: ForwardBatch, name: str, like: Tensor) -> Tensor:
    """Return an activation on the device of `like`. It may be a slice of columns, which only `ops.concat` takes."""
    if name not in batch.carried:
        raise LitgenError(f"A block needs the {name}, which nothing before it has made. Was a block removed?")
    found = batch.carried[name]
    if found.device != like.device or found.dtype != like.dtype:
        found = transfer(found, like.device).to(like.dtype)
    return found


def pack(x: Tensor, batch: ForwardBatch, widths: Widths) -> Tensor:
    """Append activations to the hidden states, for the next stage."""
    if not widths:
        return x
    return ops.concat([x, *(take(batch, name, x) for name in widths)])


def unpack(packed: Tensor, batch: ForwardBatch, widths: Widths) -> Tensor:
    """Undo `pack`, and return the hidden states."""
    if not widths:
        return packed
    x, *others = packed.split([packed.shape[-1] - sum(widths.values()), *widths.values()], -1)
    batch.carried.update(zip(widths, others, strict=True))
    return ops.concat([x])
