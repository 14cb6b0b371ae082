"""Replay a model's short cached calls, in which launching each operation would take longer than running it."""

import warnings

import numpy as np
from torch import Tensor, nn

from litgen import ops
from litgen.model.change_tracking import Fingerprint, fingerprint
from litgen.ops.batch import AttentionMetadata, Forward, MaxBatchShape

_MAX_TOKENS = 32


class ReplayCache:
    """Holds the recording of a model's forward pass, and records again whenever the model has changed."""

    def __init__(self) -> None:
        self._recorded_from: Fingerprint | None = None
        self._runner: ops.Runner | None = None

    def __reduce__(self) -> tuple[type["ReplayCache"], tuple[()]]:
        return ReplayCache, ()  # a recording holds addresses, so a copy of the model starts without one

    def run(
        self, model: nn.Module, forward: Forward, token_ids: Tensor, metadata: AttentionMetadata[np.ndarray]
    ) -> Tensor | None:
        """Return the logits that `forward` would give, or `None` if this call has to run eagerly."""
        if token_ids.numel() > _MAX_TOKENS or not ops.replays_in_place([next(model.parameters())]):
            return None
        flat_ids = token_ids.flatten().int()
        current = fingerprint(model, read_weights=False)  # a recording reads the weights where they lie
        try:
            if current != self._recorded_from:
                self._recorded_from = None
                self._runner = None
                weights = list(model.parameters())
                if not current.needs_eager and ops.replays_in_place(weights):
                    max_shape = MaxBatchShape(_MAX_TOKENS, *metadata.page_tables.shape)
                    self._runner = ops.make_runner(forward, weights, flat_ids[:1], max_shape)
                self._recorded_from = current
            if self._runner is None:
                return None
            logits = self._runner(flat_ids, metadata)
        except ops.NotRecordableError as error:
            self._recorded_from = current
            self._runner = None
            warnings.warn(f"{error} The model runs eagerly.", stacklevel=2)
            return None
        return logits[: len(flat_ids)].unflatten(0, token_ids.shape).clone()
