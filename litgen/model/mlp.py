"""The feed-forward half of a block: a plain MLP, a gated one, or a mixture of experts."""

from typing import ClassVar, cast

import numpy as np
from torch import Tensor, nn

from litgen import ops
from litgen.model.config import Config
from litgen.model.modules import Linear, ParameterHolder, gated
from litgen.model.tensor_parallel import ShardSpec, ShardSpecs, TPGroup, with_prefix
from litgen.model.weights import Role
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


class MoE(nn.Module):
    """Routes each token to a few of many gated MLPs. Each of their three matrices has the experts' rows stacked."""

    weight_roles: ClassVar = {
        "gate": Role.ROUTER,
        "shared_gate": Role.ROUTER,
        "experts.fc_1": Role.EXPERT | Role.GATE_PROJECTION,
        "experts.fc_2": Role.EXPERT,
        "experts.proj": Role.EXPERT,
    }

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.router_config = ops.RouterConfig(config.n_expert_per_token, config.norm_topk_prob, config.activation)
        self.expert_size = config.moe_intermediate_size
        self.gate = Linear(config.n_embd, config.n_expert, bias=False)
        self.experts = nn.ModuleDict(
            {
                "fc_1": ParameterHolder(config.n_expert * self.expert_size, config.n_embd),
                "fc_2": ParameterHolder(config.n_expert * self.expert_size, config.n_embd),
                "proj": ParameterHolder(config.n_expert * config.n_embd, self.expert_size),
            }
        )
        self.shared: GatedMLP | None = None
        self.shared_gate: Linear | None = None
        if config.shared_expert_size:
            self.shared = GatedMLP(config, config.shared_expert_size)
            self.shared_gate = Linear(config.n_embd, 1, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        matrices = [cast(Weight, matrix.weight) for matrix in self.experts.values()]
        routed = ops.fused_moe(x, self.gate(x), matrices, self.router_config)
        if self.shared is None:
            return routed
        assert self.shared_gate is not None
        shared_weight = ops.activate(self.shared_gate(x), "sigmoid")  # one for each token
        return ops.add(routed, ops.scale(self.shared(x), shared_weight))

    def shard(self, tp: TPGroup) -> ShardSpecs:
        """Give one rank a part of every expert, so that the ranks are equally busy whichever experts are chosen."""
        features = tp.features(self.expert_size)
        expert_starts = np.arange(self.gate.out_features) * self.expert_size
        rows = (expert_starts[:, None] + features).ravel()
        specs = {
            "experts.fc_1.weight": ShardSpec(rows=rows),
            "experts.fc_2.weight": ShardSpec(rows=rows),
            "experts.proj.weight": ShardSpec(columns=features),
        }
        if self.shared is not None:
            specs |= with_prefix("shared", self.shared.shard(tp))
        return specs


def build_mlp(config: Config, block_index: int) -> MLP | GatedMLP | MoE:
    """Build the kind of MLP that the config gives this block."""
    if config.n_expert and block_index not in config.dense_blocks:
        return MoE(config)
    if config.mlp_class_name == "LLaMAMLP":
        return GatedMLP(config, config.intermediate_size)
    return MLP(config, config.intermediate_size)
