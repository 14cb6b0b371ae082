"""The stages of the ring: runs of blocks on one device each, then the head back on the root."""

from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from litgen import ops
from litgen.engine.scheduler import Limits
from litgen.engine.step import Step
from litgen.model import GPT, Batch
from litgen.ops.batch import Layout, pages_for
from litgen.ops.memory import move, zeros
from litgen.placement.plan import Plan


class Stage(Protocol):
    name: str
    device: torch.device

    def run(self, step: Step, x: Any) -> Tensor:
        """Take the stage before's output, `None` for the first. The result may be overwritten by the next run."""


def _scored(step: Step, x: Tensor) -> Tensor:
    if len(step.scored_rows) == len(x):
        return x
    return x[torch.tensor(step.scored_rows, dtype=torch.int64, device=x.device)]


def _recorder(weights: Iterable[Tensor]) -> Callable[[], Any] | None:
    return getattr(ops.backend((), list(weights)), "Program", None)


class BlockStage:
    """Blocks on one device. The first stage also embeds, and the last passes on only the rows that need logits."""

    def __init__(self, model: GPT, device: torch.device, blocks: range, limits: Limits, first: bool) -> None:
        self.device, self._model, self._limits = device, model, limits
        self.name = f"blocks {blocks[0]}-{blocks[-1]}" if blocks else "embedding"
        self._blocks = [model.blocks[index] for index in blocks]
        self._first, self._last = first, blocks.stop == len(model.blocks)
        weights = [weight for block in self._blocks for weight in block.parameters()]
        if first:
            weights += [weight for name, weight in model.transformer.named_parameters() if not name.startswith("h.")]
        self._dtype, self._recorder = weights[0].dtype, _recorder(weights)
        self._cos, self._sin = model.cos.to(device), model.sin.to(device)

    def run(self, step: Step, x: Tensor | None) -> Tensor:
        x = torch.from_numpy(step.token_ids).to(self.device) if x is None else move(x, self.device, self._dtype)
        x = self._replay(x, step.layout) if self._recorder else self._forward(x, step.layout)
        return _scored(step, x) if self._last else x

    def _forward(self, x: Tensor, layout: Layout) -> Tensor:
        positions = torch.from_numpy(layout.positions).to(self.device)
        batch = Batch(layout, ops.lookup(self._cos, positions), ops.lookup(self._sin, positions))
        if self._first:
            x = self._model.embed(x, positions)
        for block in self._blocks:
            x = block.forward(x, batch)  # past the hooks, which serve a plain `model(x)`
        return x

    @cached_property
    def _recording(self) -> tuple[Any, Tensor, Layout, Tensor]:
        """A step of the largest size, with the buffers that it reads and writes. It serves every smaller step too."""
        assert self._recorder is not None
        rows, columns = self._limits.step_tokens, pages_for(self._model.max_seq_length)
        shape, dtype = ((rows,), torch.int32) if self._first else ((rows, self._model.config.n_embd), torch.float32)
        x = zeros(shape, dtype, self.device)
        layout = Layout(*(np.zeros(shape, np.int32) for shape in (rows, rows, (self._limits.sequences, columns))))
        with self._recorder() as program:
            out = self._forward(x, layout)
        return program, x, layout, out

    def _replay(self, x: Tensor, layout: Layout) -> Tensor:
        program, inputs, buffers, out = self._recording
        rows, (sequences, columns) = len(layout.positions), layout.page_table.shape
        inputs[:rows] = x
        buffers.positions[:rows], buffers.sequences[:rows] = layout.positions, layout.sequences
        buffers.page_table[:sequences, :columns] = layout.page_table
        program.run(rows)
        return out[:rows]


class HeadStage:
    name = "head"

    def __init__(self, model: GPT, limits: Limits) -> None:
        self.device, self._model, self._limits = model.root, model, limits
        self._dtype = model.lm_head.weight.dtype
        self._recorder = _recorder([*model.transformer.ln_f.parameters(), *model.lm_head.parameters()])

    def run(self, step: Step, x: Tensor) -> Tensor:
        rows = len(step.scored_rows)
        if not rows:
            return x
        x = move(x, self.device, self._dtype)
        if not self._recorder:
            return self._model.head(x)
        program, inputs, out = self._recording
        inputs[:rows] = x
        program.run(rows)
        return out[:rows]

    @cached_property
    def _recording(self) -> tuple[Any, Tensor, Tensor]:
        assert self._recorder is not None
        x = zeros((self._limits.step_tokens, self._model.config.n_embd), torch.float32, self.device)
        with self._recorder() as program:
            out = self._model.head(x)
        return program, x, out


class ModuleStage:
    """The whole model, called as a module so that its hooks fire. It takes one request at a time."""

    name = "module"

    def __init__(self, model: GPT) -> None:
        self.device, self._model = model.root, model

    def run(self, step: Step, x: None) -> Tensor:
        model, positions = self._model, torch.from_numpy(step.layout.positions).to(self.device)
        batch = Batch(step.layout, ops.lookup(model.cos, positions), ops.lookup(model.sin, positions))
        return _scored(step, model(torch.from_numpy(step.token_ids).long()[None], batch=batch)[0])


def build_stages(model: GPT, plan: Plan, limits: Limits) -> list[Stage]:
    runs = list(plan.stages)
    if runs[0][0] != plan.root:
        runs.insert(0, (plan.root, range(0)))
    runs = [run for index, run in enumerate(runs) if run[1] or not index]
    blocks = [BlockStage(model, *run, limits, first=not index) for index, run in enumerate(runs)]
    return [*blocks, HeadStage(model, limits)]
