"""The stages that a step passes: runs of blocks on one device each, then the head and sampler back on the root."""

from collections.abc import Sequence
from functools import partial
from importlib.util import find_spec
from typing import TYPE_CHECKING, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from litgen import ops
from litgen.executor.io import ModelInput, placeholder
from litgen.executor.sampler import Sampler, SamplerOutput
from litgen.model import GPT, ForwardBatch, carried
from litgen.model.modules import weights_in_model_dtype
from litgen.ops import reference
from litgen.ops.backend import ProcessGroup
from litgen.ops.batch import AttentionMetadata, Forward, MaxBatchShape, build_metadata
from litgen.ops.memory import compute_dtype
from litgen.ops.streams import DEVICE_MODULES
from litgen.ops.transfer import transfer, upload

if TYPE_CHECKING:
    from litgen.ops.cuda.sampling import GraphSampler


class Stage(Protocol):
    name: str
    device: torch.device

    def run(self, model_input: ModelInput, x: Tensor | None) -> Tensor | SamplerOutput:
        """Run this stage's part of a step. The last stage samples, and the others return hidden states.

        Args:
            model_input: The step.
            x: The stage before's output. The first stage gets the tokens that placeholders stand for, if there are any.

        Returns:
            A tensor that the next run may overwrite, or the sampler's output.
        """


def _is_nccl(group: ProcessGroup) -> bool:
    return torch.distributed.is_nccl_available() and isinstance(group, torch.distributed.ProcessGroupNCCL)


class _Runners:
    """Records `forward` on first use and replays it. A step with no LoRA pays nothing for those that are loaded."""

    def __init__(
        self,
        forward: Forward,
        modules: Sequence[nn.Module],
        max_shape: MaxBatchShape,
        *,
        tp_group: ProcessGroup | None = None,
    ) -> None:
        self._weights = weights_in_model_dtype(modules)
        self.device = self._weights[0].device
        self._dtype = compute_dtype(self.device, self._weights[0].dtype)
        self._forward = forward
        self._max_shape = max_shape
        self._tp_group = tp_group
        self._runners: dict[bool, ops.Runner] = {}

    def __call__(self, x: Tensor, metadata: AttentionMetadata[np.ndarray]) -> Tensor:
        if x.is_floating_point() and x.dtype != self._dtype:
            x = x.to(self._dtype)
        has_lora = bool(np.count_nonzero(metadata.lora_ids))
        if has_lora not in self._runners:  # here, so that recording happens on the stage's own thread and stream
            self._runners[has_lora] = self._make_runner(partial(_forward_with_lora, self._forward, has_lora), x[:1])
        return self._runners[has_lora](x, metadata)

    @torch.no_grad()
    def has_gpu_kernels(self) -> bool:
        return self.device.type in DEVICE_MODULES and ops.get_backend((), self._weights) is not reference

    def _make_runner(self, forward: Forward, example: Tensor) -> ops.Runner:
        if self._tp_group is None or self.device.type not in DEVICE_MODULES:
            return ops.make_runner(forward, self._weights, example, self._max_shape)
        if not _is_nccl(self._tp_group) or find_spec("triton") is None:
            # gloo waits for the device, which a capture forbids. This runner only calls `forward`, kernels and all.
            return reference.make_runner(forward, example, self._max_shape)
        from litgen.ops.cuda.replay import CUDAGraphRunner

        may_capture = self.has_gpu_kernels()
        return CUDAGraphRunner(forward, example, self._max_shape, tp_group=self._tp_group, may_capture=may_capture)


def _forward_with_lora(forward: Forward, has_lora: bool, x: Tensor, batch: ForwardBatch) -> Tensor:
    batch.has_lora = has_lora
    return forward(x, batch)


class _ForwardBlocks:
    """A stage's step, from token ids if it `embeds` and else from the output of the stage before."""

    def __init__(self, model: GPT, device: torch.device, blocks: range, embeds: bool) -> None:
        self._model = model
        self._blocks = blocks
        self._embeds = embeds
        self._rope_tables = [transfer(table, device) for table in model.rotary_tables]
        self._carried_in = carried.needed_by(model.blocks[blocks.start :])
        self._carried_out = carried.needed_by(model.blocks[blocks.stop :])

    def __call__(self, x: Tensor, batch: ForwardBatch) -> Tensor:
        batch = ops.with_rotary(batch, self._rope_tables)
        x = self._model.embed(x, batch) if self._embeds else carried.unpack(x, batch, self._carried_in)
        x = self._model.forward_blocks(x, batch, self._blocks)
        return carried.pack(x, batch, self._carried_out)


def _modules_outside_blocks(model: GPT) -> list[nn.Module]:
    return [module for name, module in model.transformer.items() if name != "h"]


def _upload_token_ids(token_ids: np.ndarray, sampled: Tensor | None, device: torch.device) -> Tensor:
    """Copy a step's tokens to the device, and fill in its placeholders there."""
    if sampled is None:
        return upload(token_ids, device)
    num_tokens = len(token_ids)
    if token_ids.tolist() == [placeholder(index) for index in range(num_tokens)]:  # the same requests go on
        return sampled[:num_tokens]
    sources = np.where(token_ids < 0, num_tokens - 1 - token_ids, np.arange(num_tokens, dtype=np.int32))
    known, indices = upload(np.stack([token_ids, sources]), device)
    return torch.cat([known, sampled]).index_select(0, indices)


class BlockStage:
    """Blocks on one device. The model's last block passes on only the rows that need logits."""

    def __init__(self, model: GPT, device: torch.device, blocks: range, max_shape: MaxBatchShape, embeds: bool) -> None:
        self.name = f"blocks {blocks[0]}-{blocks[-1]}" if blocks else "embedding"
        self._embeds = embeds
        self._is_last = blocks.stop == len(model.blocks)
        modules: list[nn.Module] = [*model.blocks[blocks.start : blocks.stop]]
        if embeds:
            modules += _modules_outside_blocks(model)
        forward = _ForwardBlocks(model, device, blocks, embeds)
        tp_group = getattr(model.blocks[blocks[0]], "tp_group", None) if blocks else None
        self._run = _Runners(forward, modules, max_shape, tp_group=tp_group)
        self.device = self._run.device

    def run(self, model_input: ModelInput, x: Tensor | None) -> Tensor:
        metadata = model_input.metadata
        if self._embeds:
            x = _upload_token_ids(model_input.token_ids, x, self.device)
        assert x is not None
        num_rows = len(metadata.logits_indices if self._is_last else metadata.positions)
        return self._run(x, metadata)[:num_rows]


def _forward_head_and_sample(model: GPT, sampler: "GraphSampler", x: Tensor, batch: ForwardBatch) -> Tensor:
    logits = model.head(x, batch)
    sampler.forward(logits)
    return logits


class HeadStage:
    """The final norm, the head and the sampler. As a stage of their own, they never queue behind the root's blocks."""

    name = "head"

    def __init__(self, model: GPT, sampler: Sampler, max_shape: MaxBatchShape) -> None:
        modules = [model.lm_head, *_modules_outside_blocks(model)]
        max_shape = max_shape._replace(num_page_entries=0)
        self._run = _Runners(model.head, modules, max_shape)
        self.device = self._run.device
        self._sampler = sampler
        self._graph_sampler: GraphSampler | None = None
        self._metadata: AttentionMetadata[np.ndarray] | None = None
        if self._run.has_gpu_kernels():
            from litgen.ops.cuda import sampling

            self._graph_sampler = sampling.GraphSampler(sampler.vocab_size, self.device)
            self._run = _Runners(partial(_forward_head_and_sample, model, self._graph_sampler), modules, max_shape)

    def run(self, model_input: ModelInput, x: Tensor | None) -> SamplerOutput:
        assert x is not None
        batch = model_input.sampling
        num_rows = len(model_input.metadata.logits_indices)
        if not num_rows:
            return self._sampler(x, batch)
        graph_sampler = self._graph_sampler
        if graph_sampler is not None:
            is_plain = not batch.edits and len(batch.rows) == num_rows <= graph_sampler.MAX_ROWS
            graph_sampler.prepare(batch.params if is_plain else [])
        logits = self._run(x, self._metadata_for(model_input.metadata))[:num_rows]
        return self._sampler(logits, batch, token_ids=graph_sampler.tokens() if graph_sampler else None)

    def _metadata_for(self, step: AttentionMetadata[np.ndarray]) -> AttentionMetadata[np.ndarray]:
        """Describe rows that each stand alone. While that stays the same object, a GPU is not sent it again."""
        if self._metadata is None or self._metadata.lora_ids.tobytes() != step.logits_lora_ids.tobytes():
            rows = np.arange(len(step.logits_lora_ids))
            self._metadata = build_metadata(rows, rows, step.page_tables[:0], lora_ids=step.logits_lora_ids)
        return self._metadata


class EagerStage:
    """The whole model, called as a module so that hooks and users' own code run. It takes one request at a time."""

    name = "module"

    def __init__(self, model: GPT, sampler: Sampler) -> None:
        self.device = model.root
        self._model = model
        self._sampler = sampler

    def run(self, model_input: ModelInput, x: Tensor | None) -> SamplerOutput:
        metadata = model_input.metadata
        batch = ops.with_rotary(ForwardBatch.on(self.device, metadata), self._model.rotary_tables)
        batch.has_lora = bool(metadata.lora_ids.any())
        token_ids = torch.from_numpy(model_input.token_ids).long()
        logits = self._model(token_ids[None], batch=batch)[0]
        return self._sampler(logits[len(logits) - len(metadata.logits_indices) :], model_input.sampling)
