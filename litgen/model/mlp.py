"""The feed-forward half of a block: a plain MLP, a gated one, or a mixture of experts."""

from typing import ClassVar, cast

import numpy as np
import torch
from torch import Tensor, nn

from litgen import ops
from litgen.model.config import Config
from litgen.model.modules import Float32Holder, Float32Linear, Linear, ParameterHolder, gated
from litgen.model.tensor_parallel import ShardSpecs, TPGroup, with_prefix
from litgen.model.weights import Role
from litgen.ops.backend import ClampedSwiGLU, ExpertVectors
from litgen.ops.packed import Weight


class MLP(nn.Module):
    """Computes `proj(activation(fc(x)))`."""

    def __init__(self, config: Config, intermediate_size: int) -> None:
        super().__init__()
        self.activation = config.activation
        self.fc = Linear(config.n_embd, intermediate_size, bias=config.mlp_bias)
        self.proj = Linear(intermediate_size, config.n_embd, bias=config.mlp_bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.proj(ops.activate(self.fc(x), self.activation))

    def shard(self, tp: TPGroup) -> ShardSpecs:
        """Return the part of each weight that one tensor-parallel rank holds."""
        features = tp.features(self.proj.in_features)
        return tp.colwise("fc", features) | tp.rowwise("proj", features)


class GatedMLP(nn.Module):
    """Computes `proj(activation(fc_1(x)) * fc_2(x))`."""

    weight_roles: ClassVar = {"fc_1": Role.GATE_PROJECTION}

    def __init__(self, config: Config, intermediate_size: int) -> None:
        super().__init__()
        self.activation = config.activation
        self.fc_1 = Linear(config.n_embd, intermediate_size, bias=config.mlp_bias)
        self.fc_2 = Linear(config.n_embd, intermediate_size, bias=config.mlp_bias)
        self.proj = Linear(intermediate_size, config.n_embd, bias=config.mlp_bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.proj(gated(self.fc_1, self.fc_2, x, self.activation))

    def shard(self, tp: TPGroup) -> ShardSpecs:
        """Return the part of each weight that one tensor-parallel rank holds."""
        features = tp.features(self.proj.in_features)
        return tp.colwise("fc_1", features) | tp.colwise("fc_2", features) | tp.rowwise("proj", features)


class ExpertStack(ParameterHolder):
    """One linear layer of every expert, with their rows stacked."""

    def __init__(self, config: Config, in_features: int, out_features: int) -> None:
        num_rows = config.n_expert * out_features
        super().__init__(num_rows, in_features)
        self.register_parameter("bias", nn.Parameter(torch.zeros(num_rows)) if config.mlp_bias else None)


def _router_config(config: Config) -> ops.RouterConfig:
    clamp = None if config.swiglu_limit is None else ClampedSwiGLU(config.swiglu_alpha, config.swiglu_limit)
    return ops.RouterConfig(
        top_k=config.n_expert_per_token,
        normalise=config.norm_topk_prob,
        activation=config.activation,
        scoring=config.router_scoring,
        num_groups=config.n_expert_groups,
        top_groups=config.n_topk_groups,
        scale=config.routed_scaling_factor,
        clamp=clamp,
    )


class MoE(nn.Module):
    """Routes each token to a few of many gated MLPs."""

    weight_roles: ClassVar = {
        "gate": Role.ROUTER,
        "choice_bias": Role.FLOAT32,
        "shared_gate": Role.ROUTER,
        "experts.fc_1": Role.EXPERT | Role.GATE_PROJECTION,
        "experts.fc_2": Role.EXPERT,
        "experts.proj": Role.EXPERT,
    }

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.router_config = _router_config(config)
        self.expert_size = config.moe_intermediate_size
        is_sigmoid = config.router_scoring == "sigmoid"  # whose scores lie so close that 16 bits would reorder them
        self.gate = (Float32Linear if is_sigmoid else Linear)(config.n_embd, config.n_expert, bias=config.router_bias)
        self.choice_bias = Float32Holder(config.n_expert, fill=0) if is_sigmoid else None
        self.expert_scales = ParameterHolder(config.n_expert, fill=1) if config.parallel_experts else None
        self.experts = nn.ModuleDict(
            {
                "fc_1": ExpertStack(config, config.n_embd, self.expert_size),
                "fc_2": ExpertStack(config, config.n_embd, self.expert_size),
                "proj": ExpertStack(config, self.expert_size, config.n_embd),
            }
        )
        self.shared: GatedMLP | None = None
        self.shared_gate: Linear | None = None
        if config.shared_expert_size:
            self.shared = GatedMLP(config, config.shared_expert_size)
            self.shared_gate = Linear(config.n_embd, 1, bias=False) if config.shared_expert_gate else None

    def forward(self, x: Tensor, router_input: Tensor | None = None) -> Tensor:
        logits = self.gate(x if router_input is None else router_input)
        matrices = [cast(Weight, matrix.weight) for matrix in self.experts.values()]
        routed = ops.fused_moe(x, logits, matrices, self.router_config, self._vectors())
        if self.shared is None:
            return routed
        shared = self.shared(x)
        if self.shared_gate is not None:
            shared = ops.scale(shared, ops.activate(self.shared_gate(x), "sigmoid"))
        return ops.add(routed, shared)

    def _vectors(self) -> ExpertVectors:
        weights = [None if holder is None else holder.weight for holder in (self.choice_bias, self.expert_scales)]
        biases = [cast(Tensor | None, stack.bias) for stack in self.experts.values()]
        return ExpertVectors(*weights, *biases)

    def shard(self, tp: TPGroup) -> ShardSpecs:
        """Give one rank a part of every expert, so that the ranks are equally busy whichever experts are chosen."""
        features = tp.features(self.expert_size)
        expert_starts = np.arange(self.gate.out_features) * self.expert_size
        rows = (expert_starts[:, None] + features).ravel()
        specs = (
            tp.colwise("experts.fc_1", rows) | tp.colwise("experts.fc_2", rows) | tp.rowwise("experts.proj", features)
        )
        if self.shared is not None:
            specs |= with_prefix("shared", self.shared.shard(tp))
        return specs


def build_mlp(config: Config, block_index: int) -> MLP | GatedMLP | MoE:
    """Build the kind of MLP that the config gives this block."""
    if config.n_expert and not config.parallel_experts and block_index not in config.dense_blocks:
        return MoE(config)
    size = config.intermediate_size
    if config.reuses_kv(block_index):
        size = config.shared_kv_intermediate_size or size
    if config.mlp_class_name == "LLaMAMLP":
        return GatedMLP(config, size)
    return MLP(config, size)
