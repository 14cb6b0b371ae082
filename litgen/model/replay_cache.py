"""Replay a model's short cached calls, in which launching each operation would take longer than running it."""

from typing import Any

import numpy as np
from torch import Tensor, nn

from litgen import ops
from litgen.model.change_tracking import Fingerprint, fingerprint
from litgen.ops.batch import AttentionMetadata, Forward, MaxBatchShape

_MOST_TOKENS = 32


class RecordedCalls:
    def __init__(self) -> None:
        self._state: Fingerprint | None = None
        self._replay: Any = None

    def __reduce__(self) -> Any:
        return RecordedCalls, ()  # a recording holds addresses, so a copy of the model starts without

    def run(
        self, model: nn.Module, step: Forward, token_ids: Tensor, layout: AttentionMetadata[np.ndarray]
    ) -> Tensor | None:
        """The logits, or `None` if this call cannot be replayed."""
        if token_ids.numel() > _MOST_TOKENS or not ops.replays_in_place([next(model.parameters())]):
            return None
        flat, state = token_ids.flatten().int(), fingerprint(model)
        if state != self._state:
            weights = list(model.parameters())
            self._state = self._replay = None
            if not state.needs_eager and ops.replays_in_place(weights):
                self._replay = ops.backend((), weights).Replay(
                    step, flat[:1], MaxBatchShape(_MOST_TOKENS, *layout.page_tables.shape)
                )
            self._state = state
        return self._replay and self._replay(flat, layout)[: len(flat)].unflatten(0, token_ids.shape).clone()
