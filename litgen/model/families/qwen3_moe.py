"""Qwen 3's mixtures of experts."""

from litgen.model.families import llama, qwen
from litgen.model.families.family import Settings, SourceTensor, split_fused

DEFAULTS: Settings = dict(
    hidden_size=2048,
    intermediate_size=6144,
    num_hidden_layers=24,
    num_key_value_heads=4,
    head_dim=None,
    moe_intermediate_size=768,
    num_experts=128,
    num_experts_per_tok=8,
)
EXPERTS = {
    "mlp.gate": "mlp.gate",
    "mlp.experts.fc_1": "mlp.experts.{expert}.gate_proj",
    "mlp.experts.fc_2": "mlp.experts.{expert}.up_proj",
    "mlp.experts.proj": "mlp.experts.{expert}.down_proj",
}


def fused_experts(ours: str, theirs: str) -> dict[str, SourceTensor]:
    """Map a block's experts to the two tensors in which transformers 5 stores them all."""

    def gate_or_up(index: int) -> SourceTensor:
        rows = split_fused(index, lambda config: (config.n_expert, config.moe_intermediate_size))
        return SourceTensor(f"{theirs}.gate_up_proj", rows, is_bare=True)

    return {
        f"{ours}.fc_1": gate_or_up(0),
        f"{ours}.fc_2": gate_or_up(1),
        f"{ours}.proj": SourceTensor(f"{theirs}.down_proj", is_bare=True),
    }


FUSED_EXPERTS = fused_experts("mlp.experts", "mlp.experts")


def experts(settings: Settings) -> Settings:
    """Read the number and size of the routed experts."""
    return dict(
        n_expert=settings.get("num_local_experts", settings["num_experts"]),
        n_expert_per_token=settings["num_experts_per_tok"],
        moe_intermediate_size=settings["moe_intermediate_size"],
    )


def read_config(settings: Settings) -> Settings:
    settings = DEFAULTS | settings | {"max_window_layers": 0}
    sparse_step = settings.get("decoder_sparse_step", 1)
    mlp_only = settings.get("mlp_only_layers") or ()
    values = qwen.read_qwen3(settings) | experts(settings)
    values["norm_topk_prob"] = settings.get("norm_topk_prob", False)
    values["dense_blocks"] = [
        index for index in range(settings["num_hidden_layers"]) if index in mlp_only or (index + 1) % sparse_step
    ]
    return values


FAMILY = llama.family(read_config, EXPERTS, aliases=FUSED_EXPERTS)
