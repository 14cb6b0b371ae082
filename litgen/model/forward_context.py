"""What the layers of a forward pass need besides their input, so that each can be called with `x` alone.

The context belongs to one thread, since stages run on several, and lasts for one `with set_forward_context(...)` in
`GPT`. Outside one, layers apply no adapter.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor

from litgen import ops
from litgen.ops.batch import ForwardBatch


class _ForwardContext(threading.local):
    lora_ids: Tensor | None = None  # (rows,) each row's adapter, or None if the step has none
    fuse_layers: bool = False  # whether a fused op may go past its layers' `forward` and hooks


forward_context = _ForwardContext()


@contextmanager
def set_forward_context(batch: ForwardBatch, *, fuse_layers: bool = False) -> Iterator[None]:
    """Apply the batch's adapters in every layer that this thread calls inside the `with`."""
    outer_lora_ids = forward_context.lora_ids
    outer_fuse_layers = forward_context.fuse_layers
    forward_context.lora_ids = batch.lora_ids()
    forward_context.fuse_layers = fuse_layers
    try:
        yield
    finally:
        forward_context.lora_ids = outer_lora_ids
        forward_context.fuse_layers = outer_fuse_layers


def keep_logit_rows(batch: ForwardBatch, *tensors: Tensor) -> list[Tensor]:
    """Drop the rows that need no logits, from each tensor and from the context's LoRA ids."""
    if forward_context.lora_ids is not None:
        forward_context.lora_ids = batch.lora_ids(logits_only=True)
    return [ops.gather_rows(tensor, batch) for tensor in tensors]
