"""A block. Each layer is a few calls to `ops`, and nothing else, so that a step can be recorded."""

from torch import Tensor, nn

from litgen import ops
from litgen.model.config import Config
from litgen.model.mixers import Attention, DeltaNet, Mixer
from litgen.model.modules import Linear, Norm, Weights
from litgen.ops.batch import Batch


class MLP(nn.Module):
    def __init__(self, config: Config, size: int) -> None:
        super().__init__()
        self.activation = config.activation
        self.fc = Linear(config.n_embd, size, bias=config.mlp_bias)
        self.proj = Linear(size, config.n_embd, bias=config.mlp_bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.proj(ops.activate(self.fc(x), self.activation))


class GatedMLP(nn.Module):
    def __init__(self, config: Config, size: int) -> None:
        super().__init__()
        self.activation = config.activation
        self.fc_1 = Linear(config.n_embd, size, bias=config.mlp_bias)  # the gate
        self.fc_2 = Linear(config.n_embd, size, bias=config.mlp_bias)
        self.proj = Linear(size, config.n_embd, bias=config.mlp_bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.proj(ops.activate(self.fc_1(x), self.activation, self.fc_2(x)))


class Mixture(nn.Module):
    """Gated MLPs, of which each token takes a few. Each of their three matrices has the experts' rows stacked."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.choice = ops.Choice(config.n_expert_per_token, config.norm_topk_prob, config.activation)
        count, size, width = config.n_expert, config.moe_intermediate_size, config.n_embd
        self.gate = Linear(width, count, bias=False)
        shapes = {"fc_1": (count * size, width), "fc_2": (count * size, width), "proj": (count * width, size)}
        self.experts = nn.ModuleDict({name: Weights(*shape) for name, shape in shapes.items()})
        self.shared = GatedMLP(config, config.shared_expert_size) if config.shared_expert_size else None
        self.shared_gate = Linear(width, 1, bias=False) if config.shared_expert_size else None

    def forward(self, x: Tensor) -> Tensor:
        out = ops.experts(x, self.gate(x), [matrix.weight for matrix in self.experts.values()], self.choice)
        if self.shared is None or self.shared_gate is None:
            return out
        return ops.add(out, ops.scale(self.shared(x), ops.activate(self.shared_gate(x), "sigmoid")))


def _through(norm: Norm | None, x: Tensor) -> Tensor:
    return x if norm is None else norm(x)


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
        self.mlp: nn.Module = Mixture(config) if has_experts else dense(config, config.intermediate_size)
        self.post_mlp_norm = Norm(config) if config.post_mlp_norm else None

    def forward(self, x: Tensor, batch: Batch, *, last: bool = False) -> Tensor:
        """`(B, T, n_embd)` in and out. An engine's `last` block finishes only the rows that need logits."""
        if self.norm_after:
            x = self.norm_1(ops.add(x, self.attn(x, batch)))
            x = ops.keep(x, batch) if last else x
            return _through(self.norm_2, ops.add(x, self.mlp(x)))
        normed = self.norm_1(x)
        attended = ops.add(x, _through(self.post_attention_norm, self.attn(normed, batch)))
        fed = normed if self.norm_2 is None else x if self.parallel_residual else attended
        if last:
            attended, fed = ops.keep(attended, batch), ops.keep(fed, batch)
        return ops.add(attended, _through(self.post_mlp_norm, self.mlp(_through(self.norm_2, fed))))
