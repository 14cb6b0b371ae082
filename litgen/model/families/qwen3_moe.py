"""Qwen 3's mixtures of experts."""

from litgen.model.families import llama, qwen
from litgen.model.families.family import Settings, SourceTensor, half

DEFAULTS: Settings = dict(
    hidden_size=2048, intermediate_size=6144, num_hidden_layers=24, num_key_value_heads=4, head_dim=None,
    moe_intermediate_size=768, num_experts=128, num_experts_per_tok=8,
)  # fmt: skip
EXPERTS = {
    "mlp.gate": "mlp.gate",
    "mlp.experts.fc_1": "mlp.experts.{expert}.gate_proj",
    "mlp.experts.fc_2": "mlp.experts.{expert}.up_proj",
    "mlp.experts.proj": "mlp.experts.{expert}.down_proj",
}
FUSED_EXPERTS = {
    **{
        f"mlp.experts.fc_{which + 1}": SourceTensor(
            "mlp.experts.gate_up_proj", half(which, lambda c: (c.n_expert, c.moe_intermediate_size)), is_bare=True
        )
        for which in (0, 1)
    },
    "mlp.experts.proj": SourceTensor("mlp.experts.down_proj", is_bare=True),
}


def experts(settings: Settings) -> Settings:
    return dict(
        n_expert=settings.get("num_local_experts", settings["num_experts"]),
        n_expert_per_token=settings["num_experts_per_tok"],
        moe_intermediate_size=settings["moe_intermediate_size"],
    )


def read_config(settings: Settings) -> Settings:
    settings = DEFAULTS | settings | {"max_window_layers": 0}
    step, dense = settings.get("decoder_sparse_step", 1), settings.get("mlp_only_layers") or ()
    return qwen.read_qwen3(settings) | experts(settings) | dict(
        norm_topk_prob=settings.get("norm_topk_prob", False),
        dense_blocks=[block for block in range(settings["num_hidden_layers"]) if block in dense or (block + 1) % step],
    )  # fmt: skip


FAMILY = llama.family(read_config, EXPERTS, FUSED_EXPERTS)
