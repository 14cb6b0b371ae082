"""The interface that the reference, CPU and CUDA backends implement. Each backend is a module."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
from torch import Tensor

from litgen.ops.batch import (
    AttentionMetadata,
    AttentionSpec,
    Forward,
    ForwardBatch,
    GatedDeltaSpec,
    LatentSpec,
    MaxBatchShape,
)
from litgen.ops.lora import StackedLoRA
from litgen.ops.packed import Weight

CachePool = tuple[Tensor, Tensor]  # a layer's keys and values, or its convolution windows and recurrent states


class SamplingMetadata(NamedTuple):
    """How to pick a token from one row of logits."""

    temperature: float  # 0 takes the likeliest
    top_k: int  # 0 keeps all
    top_p: float
    min_p: float
    uniform: float  # in [0, 1)


class ClampedSwiGLU(NamedTuple):
    """gpt-oss's `gate * sigmoid(alpha * gate) * (up + 1)`, where `gate` and the size of `up` are at most `limit`."""

    alpha: float
    limit: float


class RouterConfig(NamedTuple):
    """How tokens go through a mixture of experts."""

    top_k: int  # experts for each token
    normalise: bool  # their weights add up to one
    activation: str
    scoring: str = "softmax"  # or "sigmoid", which alone has groups and a choice bias
    num_groups: int = 1  # of neighbouring experts. A group ranks by the sum of its two best scores.
    top_groups: int = 1  # the groups that a token chooses from
    scale: float = 1.0  # multiplies the weights, after they are normalised
    clamp: ClampedSwiGLU | None = None  # in place of `activation`


class ExpertVectors(NamedTuple):
    """The vectors that some mixtures of experts have beside their matrices."""

    choice_bias: Tensor | None = None  # (experts,) float32, added to the scores to choose experts but not to weigh them
    scales: Tensor | None = None  # (experts,) multiplies the weights, after they are normalised
    fc_1_bias: Tensor | None = None  # each with a value for every row of its matrix
    fc_2_bias: Tensor | None = None
    proj_bias: Tensor | None = None


NO_VECTORS = ExpertVectors()


class Projection(NamedTuple):
    """A linear layer as one step applies it."""

    weight: Weight
    bias: Tensor | None = None
    lora: StackedLoRA | None = None
    lora_ids: Tensor | None = None  # (rows,) as for `add_lora`


class Gate(NamedTuple):
    """The factor `activation(projection(x))` of a gated MLP."""

    projection: Projection
    activation: str


class Work(Protocol):
    """A collective that has been started."""

    def wait(self) -> object: ...


class ProcessGroup(Protocol):
    """The part of a `torch.distributed` process group that `all_reduce` needs."""

    def allreduce(self, tensors: list[Tensor], /) -> Work: ...


class WideNormSpec(NamedTuple):
    """An RMS norm over all of a token's queries and one over all its keys, which several ranks may share."""

    eps: float
    # A rank's sum of squares over its divisor is its part of the mean. On one rank, these are the widths.
    q_divisor: int
    k_divisor: int
    group: ProcessGroup | None = None  # adds up the ranks' parts


class Runner(Protocol):
    """Runs one stage's steps, from a recording where the backend has one."""

    def __call__(self, x: Tensor, metadata: AttentionMetadata[np.ndarray], /) -> Tensor:
        """Run a step. The result may have spare rows at its end, and the next call may overwrite it."""


class Backend(Protocol):
    """One implementation of every operation. The functions of the same names in `litgen.ops` say what each does."""

    def supports(self, activations: Sequence[Tensor], weights: Sequence[Tensor]) -> bool:
        """Say whether this backend can compute with these tensors, which are all on its kind of device."""

    def make_runner(self, forward: Forward, example: Tensor, max_shape: MaxBatchShape) -> Runner: ...

    def embedding(self, table: Weight, ids: Tensor) -> Tensor: ...

    def gather_rows(self, x: Tensor, batch: ForwardBatch) -> Tensor: ...

    def linear(self, x: Tensor, weight: Weight, bias: Tensor | None) -> Tensor: ...

    def float32_linear(self, x: Tensor, weight: Tensor) -> Tensor: ...

    def fused_linear(self, x: Tensor, projection: Projection, gate: Gate | None) -> Tensor | None:
        """Return `None` where one kernel would be no quicker than the separate ops, which then run."""

    def add(self, x: Tensor, y: Tensor) -> Tensor: ...

    def scale(self, x: Tensor, factor: Tensor | float) -> Tensor: ...

    def concat(self, pieces: Sequence[Tensor]) -> Tensor: ...

    def norm(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, centre: bool, offset: float
    ) -> Tensor: ...

    def add_norm(
        self, x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor | None, eps: float, centre: bool, offset: float
    ) -> tuple[Tensor, Tensor]: ...

    def qk_norm(
        self,
        x: Tensor,
        q_weight: Tensor,
        k_weight: Tensor,
        num_q_heads: int,
        num_k_heads: int,
        eps: float,
        offset: float,
        norm_values: bool = False,
    ) -> Tensor: ...

    def wide_qk_norm(self, x: Tensor, q_weight: Tensor, k_weight: Tensor, spec: WideNormSpec) -> Tensor: ...

    def scale_queries(self, qkv: Tensor, batch: ForwardBatch, width: int, beta: float, period: int) -> Tensor: ...

    def activate(self, x: Tensor, kind: str, times: Tensor | None) -> Tensor: ...

    def softcap(self, x: Tensor, cap: float) -> Tensor: ...

    def attention(
        self, qkv: Tensor, batch: ForwardBatch, pool: CachePool | None, spec: AttentionSpec, sinks: Tensor | None = None
    ) -> Tensor: ...

    def latent_attention(
        self, inputs: Sequence[Tensor], up: Projection, batch: ForwardBatch, pool: CachePool | None, spec: LatentSpec
    ) -> Tensor: ...

    def gated_delta_rule(
        self,
        inputs: Sequence[Tensor],
        weights: Sequence[Tensor],
        batch: ForwardBatch,
        pool: CachePool | None,
        spec: GatedDeltaSpec,
    ) -> Tensor: ...

    def fused_moe(
        self,
        x: Tensor,
        logits: Tensor,
        fc_1: Weight,
        fc_2: Weight,
        proj: Weight,
        router: RouterConfig,
        vectors: ExpertVectors = NO_VECTORS,
    ) -> Tensor: ...

    def add_lora(self, out: Tensor, x: Tensor, lora: StackedLoRA, lora_ids: Tensor | None) -> Tensor: ...

    def where_lora(self, out: Tensor, other: Tensor, lora_ids: Tensor, lora_id: int) -> Tensor: ...

    def all_reduce(self, x: Tensor, group: ProcessGroup) -> Tensor: ...

    def sample(self, logits: Tensor, sampling: Sequence[SamplingMetadata]) -> Tensor: ...
