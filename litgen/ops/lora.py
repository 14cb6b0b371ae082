"""The low-rank updates that several adapters make to one matrix, stacked so that one call serves any mix of them."""

from collections.abc import Mapping
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor, nn

from litgen.ops.transfer import transfer


class LoRAWeights(NamedTuple):
    """It adds `(x @ down.T) @ up` to the output. For an embedding, `x` is the one-hot token."""

    down: Tensor  # (rank, inputs)
    up: Tensor  # (rank, outputs), scaled


class StackedLoRA(nn.Module):
    down: Tensor  # (ranks, inputs); transposed for an embedding, which looks rows up
    up: Tensor  # (ranks, outputs)
    starts: Tensor  # (slots + 1,) where each slot's ranks begin. Slot 0 is the base model, and has none
    reach: Tensor  # (ranks, 2) the outputs that a rank changes, which in a fused matrix are one part's

    def __init__(
        self, updates: Mapping[int, LoRAWeights], slots: int, like: Tensor, *, looks_up: bool, persistent: bool = False
    ) -> None:
        """`like` has the dtype and device to take."""
        super().__init__()
        ranks = [len(updates[slot].up) if slot in updates else 0 for slot in range(slots)]
        self.looks_up, self.most_ranks, self._starts = looks_up, max(ranks), list(accumulate(ranks, initial=0))
        down, up = (
            torch.cat([transfer(updates[slot][which], like.device).to(like.dtype) for slot in sorted(updates)])
            for which in (0, 1)
        )
        changed = (up != 0).byte()
        reach = torch.stack([changed.argmax(1), up.shape[1] - changed.flip(1).argmax(1)], 1).int()
        starts = torch.tensor(self._starts, dtype=torch.int32, device=like.device)
        for name, tensor in {"down": down.T if looks_up else down, "up": up, "starts": starts, "reach": reach}.items():
            self.register_buffer(name, tensor.contiguous(), persistent=persistent)

    def updates(self) -> dict[int, LoRAWeights]:
        down, spans = self.down.T if self.looks_up else self.down, enumerate(map(slice, self._starts, self._starts[1:]))
        return {slot: LoRAWeights(down[span], self.up[span]) for slot, span in spans if span.start < span.stop}
