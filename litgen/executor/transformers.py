"""Run a model of transformers', which keeps a cache of its own for one sequence."""

from collections.abc import Mapping, Set

import numpy as np
import torch

from litgen.executor.base import Capabilities
from litgen.executor.io import ModelInput
from litgen.executor.pipeline import Pipeline
from litgen.executor.pipelined import PipelinedExecutor
from litgen.executor.sampler import Sampler, SamplerOutput
from litgen.loader.hooks import is_transfer_hook
from litgen.lora.reader import Adapter
from litgen.model.change_tracking import fingerprint
from litgen.model.transformers_model import TransformersModel
from litgen.ops.transfer import upload
from litgen.planner.plan import Plan


class _TransformersStage:
    name = "module"

    def __init__(self, model: TransformersModel, sampler: Sampler) -> None:
        self.device = model.root
        self._model = model
        self._sampler = sampler
        self._token_ids: list[int] = []  # of the running sequence
        self._cache: object = None

    def run(self, model_input: ModelInput, x: torch.Tensor | None) -> SamplerOutput:
        start = int(model_input.metadata.positions[0])
        self._token_ids[start:] = model_input.token_ids.tolist()
        is_decode = start > 0 and len(model_input.token_ids) == 1
        if not is_decode or self._cache is None:  # not every cache takes several more tokens
            self._cache = None
            start = 0
        token_ids = upload(np.array(self._token_ids[start:]), self.device)
        num_logits = len(model_input.metadata.logits_indices)
        logits, self._cache = self._model.forward(token_ids, start, self._cache, num_logits)
        return self._sampler(logits.float(), model_input.sampling)


class TransformersExecutor(PipelinedExecutor):
    def __init__(self, model: TransformersModel, plan: Plan, sampler: Sampler) -> None:
        model.verify_decode()
        model.acquire_kv_cache(self, plan.num_pages)
        super().__init__(plan)
        self.model = model
        self._sampler = sampler
        self.capabilities = Capabilities(max_batch_tokens=plan.max_seq_length, is_eager=True)

    def rebuild_if_changed(self, *, thorough: bool) -> bool:
        if not thorough and self._built_from is not None:
            return False
        current = fingerprint(self.model.module, is_transfer_hook)
        if current == self._built_from:
            return False
        self._pipeline.close()
        self._pipeline = Pipeline([_TransformersStage(self.model, self._sampler)], own_streams=False)
        self._built_from = current
        return True

    def update_lora(self, num_lora_ids: int, added: Mapping[int, Adapter], removed: Set[int]) -> None:
        self.model.require_native("adapters")

    def close(self) -> None:
        super().close()
        self.model.release_kv_cache()
        del self.model
