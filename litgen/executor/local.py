"""Run a model whose weights are all in this process."""

import warnings
from collections.abc import Iterator, Mapping, Set
from contextlib import contextmanager

import torch

from litgen.errors import LitgenError
from litgen.executor.base import Capabilities, StaleCacheError
from litgen.executor.io import ModelInput, ModelOutput
from litgen.executor.pipeline import Pipeline
from litgen.executor.pipelined import PipelinedExecutor
from litgen.executor.sampler import Sampler
from litgen.executor.stages import BlockStage, EagerStage, HeadStage, Stage
from litgen.loader.hooks import is_transfer_hook
from litgen.lora.apply import prepare_lora
from litgen.lora.reader import Adapter
from litgen.model import GPT
from litgen.model.change_tracking import Fingerprint, fingerprint, hooks_registered
from litgen.ops import NotRecordableError
from litgen.ops.memory import OOM_HINT, memory_errors, writing_weights
from litgen.ops.streams import DEVICE_MODULES, empty_cache
from litgen.planner.plan import Plan

LORA_OOM_HINT = "Remove another adapter, or lower max_memory."


def count_micro_batches(devices: list[torch.device]) -> int:
    """Count the steps that can usefully be in flight: one for each piece of hardware."""
    if all(device.type in ("cpu", *DEVICE_MODULES) for device in devices):
        return len(set(devices))
    return 1


class LocalExecutor(PipelinedExecutor):
    """Replays recorded stages, or calls the model eagerly while it has hooks or code that a recording would skip."""

    def __init__(self, model: GPT, plan: Plan, sampler: Sampler) -> None:
        model.check_cache_is_free()
        super().__init__(plan)
        self.model = model
        self._sampler = sampler
        self._own_max_seq_length = model.max_seq_length
        if plan.max_seq_length > model.max_seq_length:
            model.max_seq_length = plan.max_seq_length
        with memory_errors(OOM_HINT):
            model.acquire_kv_cache(self, plan.num_pages, plan.stage_starts)
        self.capabilities = self._recorded_capabilities()
        self._lora_ids: set[int] = set()
        self._unrecordable: Fingerprint | None = None  # the model as it was when recording it failed
        self._hooks_seen = -1

    def submit(self, model_input: ModelInput) -> None:
        with self._falling_back_to_eager():
            super().submit(model_input)

    def collect(self) -> ModelOutput:
        with self._falling_back_to_eager():
            return super().collect()

    def rebuild_if_changed(self, *, thorough: bool) -> bool:
        if not thorough and self._hooks_seen == hooks_registered():
            return False
        if len(self.model.blocks) != len(self.plan.block_devices):
            raise LitgenError("Blocks were added or removed while this LLM was open. Close it and open another.")
        self.model.rebuild_kv_cache(self.plan.num_pages, self.plan.stage_starts)
        self._hooks_seen = hooks_registered()
        current = fingerprint(self.model, is_transfer_hook)
        if current == self._built_from:
            return False
        self._rebuild(current)
        return True

    def invalidate(self) -> None:
        super().invalidate()
        self._hooks_seen = -1

    def update_lora(self, num_lora_ids: int, added: Mapping[int, Adapter], removed: Set[int]) -> None:
        self._change_lora(num_lora_ids, added, removed)
        self._lora_ids = (self._lora_ids | added.keys()) - removed
        current = fingerprint(self.model, is_transfer_hook)
        if self._built_from is not None and self._built_from == self._unrecordable:
            self._unrecordable = current
        self._rebuild(current)

    def close(self) -> None:
        super().close()
        self._release()
        self.model.release_kv_cache()
        if self.model.max_seq_length != self._own_max_seq_length:
            self.model.max_seq_length = self._own_max_seq_length
        del self.model

    def _release(self) -> None:
        """Take the adapters out of the model, which its user may go on using."""
        if self._lora_ids:
            self._change_lora(max(self._lora_ids) + 1, {}, self._lora_ids)

    def _change_lora(self, num_lora_ids: int, added: Mapping[int, Adapter], removed: Set[int]) -> None:
        with writing_weights(LORA_OOM_HINT):
            commit = prepare_lora(self.model, num_lora_ids, added, removed)
        commit()

    @torch.no_grad()
    def _rebuild(self, current: Fingerprint) -> None:
        self._pipeline.close()
        self._pipeline = Pipeline([])
        for device in {self.plan.root, *self.plan.block_devices}:
            empty_cache(device)  # the old graphs' pools are of no use to the new ones
        if current.needs_eager or current == self._unrecordable:
            self._pipeline = self._eager_pipeline()
            self.capabilities = Capabilities(max_batch_tokens=self.plan.max_batch_shape.num_tokens, is_eager=True)
        else:
            self.capabilities = self._recorded_capabilities()
            self._pipeline = self._recorded_pipeline()
        self._built_from = current

    def _recorded_capabilities(self) -> Capabilities:
        plan = self.plan
        return Capabilities(
            max_batch_tokens=plan.max_batch_shape.num_tokens,
            num_micro_batches=count_micro_batches(plan.block_devices),
            async_scheduling=all(device.type in DEVICE_MODULES for device in (plan.root, *plan.block_devices)),
        )

    def _recorded_pipeline(self) -> Pipeline:
        max_shape = self.plan.max_batch_shape
        first, *others = self.plan.stages
        stages: list[Stage] = [BlockStage(self.model, first.device, first.blocks, max_shape, embeds=True)]
        for stage in others:
            if stage.blocks:
                stages.append(BlockStage(self.model, stage.device, stage.blocks, max_shape, embeds=False))
        stages.append(HeadStage(self.model, self._sampler, max_shape))
        needs_threads = self.capabilities.num_micro_batches > 1 and not self.capabilities.async_scheduling
        return Pipeline(stages, threads=needs_threads)

    def _eager_pipeline(self) -> Pipeline:
        return Pipeline([EagerStage(self.model, self._sampler)], own_streams=False)

    @contextmanager
    def _falling_back_to_eager(self) -> Iterator[None]:
        try:
            yield
        except NotRecordableError as error:
            warnings.warn(f"{error} The model runs eagerly, one request at a time.", stacklevel=2)
            self._unrecordable = self._built_from
            raise StaleCacheError from None
