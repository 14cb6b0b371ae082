"""The stages of the ring: runs of blocks on one device each, then the head and the sampler back on the root."""

from collections.abc import Sequence
from functools import partial
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from litgen import ops
from litgen.engine.scheduled import Step
from litgen.engine.scheduler import Limits
from litgen.executor.sampler import Sampler
from litgen.model import GPT, ForwardBatch
from litgen.model.transformers_model import TransformersModel
from litgen.ops.batch import AttentionMetadata, Forward, MaxBatchShape, build_metadata
from litgen.ops.memory import compute_dtype
from litgen.ops.transfer import transfer, upload
from litgen.planner.memory_estimate import step_bounds
from litgen.planner.plan import Plan


class Stage(Protocol):
    name: str
    device: torch.device

    def run(self, step: Step, x: Any) -> Tensor:
        """Take the stage before's output. The first gets the tokens that its step continues from, if they are unread.

        The result may be overwritten by the next run.
        """


class _RecordedStage:
    def __init__(self, forward: Forward, modules: Sequence[nn.Module], bounds: MaxBatchShape) -> None:
        weights = [weight for module in modules for weight in module.parameters()]
        self.device = weights[0].device
        self._dtype = compute_dtype(self.device, weights[0].dtype)
        self._forward, self._bounds, self._backend = forward, bounds, ops.backend((), weights)
        self._replays: dict[bool, Any] = {}  # a step with no adapter pays nothing for those that are loaded

    def _replay(self, x: Tensor, layout: AttentionMetadata[np.ndarray]) -> Tensor:
        x, adapted = x.to(self._dtype) if x.is_floating_point() else x, bool(layout.lora_ids.any())
        if adapted not in self._replays:  # here, so that it happens on the stage's own thread and stream
            self._replays[adapted] = self._backend.Replay(partial(_call, self._forward, adapted), x[:1], self._bounds)
        return self._replays[adapted](x, layout)


def _call(forward: Forward, adapted: bool, x: Tensor, batch: ForwardBatch) -> Tensor:
    batch.has_lora = adapted
    return forward(x, batch)


def _run_blocks(model: GPT, blocks: range, first: bool, tables: list[Tensor], x: Tensor, batch: ForwardBatch) -> Tensor:
    batch = ops.with_rotary(batch, tables)
    if first:
        x = model.embed(x, batch)
    return model.forward_blocks(x, batch, blocks)


def _ends(model: GPT) -> list[nn.Module]:
    return [module for name, module in model.transformer.items() if name != "h"]


def _token_ids(step: Step, unread: Tensor | None, device: torch.device) -> Tensor:
    if unread is None:
        return upload(step.token_ids, device)
    count = len(step.token_ids)
    sources = np.where(step.token_ids < 0, count - 1 - step.token_ids, np.arange(count, dtype=np.int32))
    known, where = upload(np.stack([step.token_ids, sources]), device)
    return torch.cat([known, unread]).index_select(0, where)


class BlockStage(_RecordedStage):
    """Blocks on one device. The first stage also embeds, and the last passes on only the rows that need logits."""

    def __init__(self, model: GPT, device: torch.device, blocks: range, bounds: MaxBatchShape, first: bool) -> None:
        self.name = f"blocks {blocks[0]}-{blocks[-1]}" if blocks else "embedding"
        self._first, self._last = first, blocks.stop == len(model.blocks)
        embeddings = _ends(model) if first else []
        forward = partial(_run_blocks, model, blocks, first, [transfer(table, device) for table in model.rotary_tables])
        super().__init__(forward, [*model.blocks[blocks.start : blocks.stop], *embeddings], bounds)

    def run(self, step: Step, x: Any) -> Tensor:
        out = self._replay(_token_ids(step, x, self.device) if self._first else x, step.layout)
        return out[: len(step.layout.logits_indices if self._last else step.layout.positions)]


class HeadStage(_RecordedStage):
    name = "head"

    def __init__(self, model: GPT, sampler: Sampler, bounds: MaxBatchShape) -> None:
        super().__init__(model.head, [model.lm_head, *_ends(model)], bounds)
        self._sampler = sampler

    def run(self, step: Step, x: Tensor) -> Tensor:
        if not len(x):
            return x
        rows = np.arange(len(x))  # each stands alone now
        layout = build_metadata(rows, rows, step.layout.page_tables[:0], lora_ids=step.layout.logits_lora_ids)
        return self._sampler.pick(step, self._replay(x, layout)[: len(x)])


class ModuleStage:
    """The whole model, called as a module so that its hooks fire. It takes one request at a time."""

    name = "module"

    def __init__(self, model: GPT, sampler: Sampler) -> None:
        self.device, self._model, self._sampler = model.root, model, sampler

    def run(self, step: Step, x: None) -> Tensor:
        batch = ops.with_rotary(ForwardBatch.on(self.device, step.layout), self._model.rotary_tables)
        batch.has_lora = bool(step.layout.lora_ids.any())
        logits = self._model(torch.from_numpy(step.token_ids).long()[None], batch=batch)[0]
        return self._sampler.pick(step, logits[len(logits) - len(step.layout.logits_indices) :])


class GeneralStage:
    """A model of transformers', with the cache of the one request that is running."""

    name = "module"

    def __init__(self, model: TransformersModel, sampler: Sampler) -> None:
        self.device, self._model, self._sampler, self._cache = model.root, model, sampler, None

    def run(self, step: Step, x: None) -> Tensor:
        (chunk,), tokens = step.chunks, step.chunks[0].tokens
        start = chunk.start
        if not start or len(tokens) > 1 or self._cache is None:  # not every cache takes several more tokens
            self._cache, start, tokens = None, 0, chunk.request.tokens[:start] + tokens
        token_ids = upload(np.array(tokens), self.device)
        logits, self._cache = self._model.forward(token_ids, start, self._cache, chunk.scored)
        return self._sampler.pick(step, logits.float())


def build_stages(model: GPT, plan: Plan, limits: Limits, sampler: Sampler) -> list[Stage]:
    runs = [(stage.device, stage.blocks) for index, stage in enumerate(plan.stages) if stage.blocks or not index]
    bounds = step_bounds(model.config, plan, limits.sequences)
    blocks = [BlockStage(model, *run, bounds, first=not index) for index, run in enumerate(runs)]
    return [*blocks, HeadStage(model, sampler, bounds._replace(num_page_entries=0))]
