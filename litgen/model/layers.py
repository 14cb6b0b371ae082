"""A block. Each layer is a few calls to `ops`, and nothing else, so that a step can be recorded."""

from typing import Any, ClassVar

import numpy as np
from torch import Tensor, nn

from litgen import ops
from litgen.model.config import Config
from litgen.model.mixers import Attention, DeltaNet, Mixer
from litgen.model.modules import Linear, Norm, Weights, through
from litgen.model.tensor_parallel import ShardSpec, ShardSpecs, TPGroup, with_prefix
from litgen.model.weights import Role
from litgen.ops.batch import ForwardBatch


class MLP(nn.Module):
    def __init__(self, config: Config, size: int) -> None:
        super().__init__()
        self.activation = config.activation
        self.fc = Linear(config.n_embd, size, bias=config.mlp_bias)
        self.proj = Linear(size, config.n_embd, bias=config.mlp_bias)

    def forward(self, x: Tensor, slots: Tensor | None = None) -> Tensor:
        return through(self.proj, ops.activate(through(self.fc, x, slots), self.activation), slots)

    def cut(self, shard: TPGroup) -> ShardSpecs:
        own = shard.features(self.proj.in_features)
        return shard.colwise("fc", own) | shard.rowwise("proj", own)


class GatedMLP(nn.Module):
    weight_roles: ClassVar = {"fc_1": Role.GATE_PROJECTION}

    def __init__(self, config: Config, size: int) -> None:
        super().__init__()
        self.activation = config.activation
        self.fc_1 = Linear(config.n_embd, size, bias=config.mlp_bias)  # the gate
        self.fc_2 = Linear(config.n_embd, size, bias=config.mlp_bias)
        self.proj = Linear(size, config.n_embd, bias=config.mlp_bias)

    def forward(self, x: Tensor, slots: Tensor | None = None) -> Tensor:
        gate, up = through(self.fc_1, x, slots), through(self.fc_2, x, slots)
        return through(self.proj, ops.activate(gate, self.activation, up), slots)

    def cut(self, shard: TPGroup) -> ShardSpecs:
        own = shard.features(self.proj.in_features)
        return shard.colwise("fc_1", own) | shard.colwise("fc_2", own) | shard.rowwise("proj", own)


class MoE(nn.Module):
    """Gated MLPs, of which each token takes a few. Each of their three matrices has the experts' rows stacked."""

    weight_roles: ClassVar = {
        "gate": Role.ROUTER,
        "shared_gate": Role.ROUTER,
        "experts.fc_1": Role.EXPERT | Role.GATE_PROJECTION,
        "experts.fc_2": Role.EXPERT,
        "experts.proj": Role.EXPERT,
    }

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.choice = ops.RouterConfig(config.n_expert_per_token, config.norm_topk_prob, config.activation)
        count, size, width = config.n_expert, config.moe_intermediate_size, config.n_embd
        self.gate, self._size = Linear(width, count, bias=False), size
        shapes = {"fc_1": (count * size, width), "fc_2": (count * size, width), "proj": (count * width, size)}
        self.experts = nn.ModuleDict({name: Weights(*shape) for name, shape in shapes.items()})
        self.shared = GatedMLP(config, config.shared_expert_size) if config.shared_expert_size else None
        self.shared_gate = Linear(width, 1, bias=False) if config.shared_expert_size else None

    def forward(self, x: Tensor, slots: Tensor | None = None) -> Tensor:
        matrices = [matrix.weight for matrix in self.experts.values()]
        out = ops.fused_moe(x, through(self.gate, x, slots), matrices, self.choice)
        if self.shared is None:
            return out
        share = ops.activate(through(self.shared_gate, x, slots), "sigmoid")
        return ops.add(out, ops.scale(through(self.shared, x, slots), share))

    def cut(self, shard: TPGroup) -> ShardSpecs:
        """Every rank has a part of every expert, so they are equally busy whatever is chosen."""
        own = shard.features(self._size)
        rows = (np.arange(self.gate.out_features)[:, None] * self._size + own).ravel()
        cuts = {
            "experts.fc_1.weight": ShardSpec(rows),
            "experts.fc_2.weight": ShardSpec(rows),
            "experts.proj.weight": ShardSpec(None, own),
        }
        return cuts | ({} if self.shared is None else with_prefix("shared", self.shared.cut(shard)))


class Block(nn.Module):
    def __init__(self, config: Config, block_index: int) -> None:
        super().__init__()
        self.parallel_residual, self.norm_after = config.parallel_residual, config.norm_after
        self.norm_1 = Norm(config)
        is_recurrent = config.block_kinds[block_index] == "recurrent"
        self.attn: Mixer = DeltaNet(config) if is_recurrent else Attention(config, block_index)
        self.post_attention_norm = Norm(config) if config.post_attention_norm else None
        self.norm_2 = None if config.shared_attention_norm else Norm(config)
        dense = GatedMLP if config.mlp_class_name == "LLaMAMLP" else MLP
        has_experts = config.n_expert and block_index not in config.dense_blocks
        self.mlp: Any = MoE(config) if has_experts else dense(config, config.intermediate_size)
        self.post_mlp_norm = Norm(config) if config.post_mlp_norm else None
        self.ranks: Any = None  # the process group that the block is cut over

    def cut(self, shard: TPGroup) -> ShardSpecs:
        self.ranks = shard.group
        return with_prefix("attn", self.attn.cut(shard)) | with_prefix("mlp", self.mlp.cut(shard))

    def _summed(self, x: Tensor) -> Tensor:
        return x if self.ranks is None else ops.all_reduce(x, self.ranks)

    def forward(self, x: Tensor, batch: ForwardBatch, *, last: bool = False) -> Tensor:
        """`(B, T, n_embd)` in and out. An engine's `last` block finishes only the rows that need logits."""
        slots, later = batch.lora_ids(), batch.lora_ids(logits_only=last)
        if self.norm_after:
            x = through(self.norm_1, ops.add(x, self._summed(self.attn(x, batch))), slots)
            x = ops.gather_rows(x, batch) if last else x
            return through(self.norm_2, ops.add(x, self._summed(through(self.mlp, x, later))), later)
        normed = through(self.norm_1, x, slots)
        attended = ops.add(x, through(self.post_attention_norm, self._summed(self.attn(normed, batch)), slots))
        fed = normed if self.norm_2 is None else x if self.parallel_residual else attended
        if last:
            attended, fed = ops.gather_rows(attended, batch), ops.gather_rows(fed, batch)
        fed = self._summed(through(self.mlp, through(self.norm_2, fed, later), later))
        return ops.add(attended, through(self.post_mlp_norm, fed, later))
