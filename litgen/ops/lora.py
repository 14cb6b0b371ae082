"""The low-rank updates that several adapters make to one matrix, stacked so that one call serves any mix of them."""

from collections.abc import Mapping
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
from torch import Tensor, nn

from litgen.ops.transfer import transfer


class LoRAWeights(NamedTuple):
    """One adapter's update to one layer, `(x @ down.T) @ up`. For an embedding, `x` is the one-hot token."""

    down: Tensor  # (rank, inputs)
    up: Tensor  # (rank, outputs), scaled


def _output_ranges(up: Tensor) -> Tensor:
    """Return the start and end of the non-zero columns in each row, as `(rows, 2)` int32."""
    is_nonzero = (up != 0).byte()
    start = is_nonzero.argmax(1)
    end = up.shape[1] - is_nonzero.flip(1).argmax(1)
    return torch.stack([start, end], 1).int()


class StackedLoRA(nn.Module):
    """The updates of all adapters to one layer, concatenated along the rank.

    Args:
        updates: The adapters that change this layer, by LoRA id. Id 0 is the base model, and has none.
        slots: How many LoRA ids there are.
        like: Has the dtype and device to take.
        is_embedding: Whether the layer is an embedding.
        persistent: Whether the buffers are in the state dict.
    """

    down: Tensor  # (total rank, inputs); transposed for an embedding, which looks rows up
    up: Tensor  # (total rank, outputs)
    starts: Tensor  # (slots + 1,) where each id's ranks begin
    total_rank: Tensor  # (1,) for kernels, which would compile anew for each value of an integer
    reach: Tensor  # (total rank, 2) the range of outputs that a rank changes, which in a fused matrix is one part's

    def __init__(
        self,
        updates: Mapping[int, LoRAWeights],
        slots: int,
        like: Tensor,
        *,
        is_embedding: bool,
        persistent: bool = False,
    ) -> None:
        super().__init__()
        ranks = [len(updates[lora_id].up) if lora_id in updates else 0 for lora_id in range(slots)]
        self.is_embedding = is_embedding
        self.max_rank = max(ranks)
        self._starts = list(accumulate(ranks, initial=0))

        in_order = [updates[lora_id] for lora_id in sorted(updates)]
        down = torch.cat([transfer(update.down, like.device).to(like.dtype) for update in in_order])
        up = torch.cat([transfer(update.up, like.device).to(like.dtype) for update in in_order])
        buffers = {
            "down": down.T if is_embedding else down,
            "up": up,
            "starts": torch.tensor(self._starts, dtype=torch.int32, device=like.device),
            "reach": _output_ranges(up),
        }
        for name, tensor in buffers.items():
            self.register_buffer(name, tensor.contiguous(), persistent=persistent)
        total_rank = torch.tensor([len(up)], dtype=torch.int32, device=like.device)
        self.register_buffer("total_rank", total_rank, persistent=False)

    def updates(self) -> dict[int, LoRAWeights]:
        """Return each adapter's update, as views of the stack."""
        down = self.down.T if self.is_embedding else self.down
        return {
            lora_id: LoRAWeights(down[start:end], self.up[start:end])
            for lora_id, (start, end) in enumerate(pairwise(self._starts))
            if start < end
        }
