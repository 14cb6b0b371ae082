"""Translate a GGUF file's metadata back into the `config.json` that it was converted from.

A family then reads it as it reads any other. What GGUF does not record is as llama.cpp has it for that architecture.
"""

from collections.abc import Callable

from litgen.errors import LitgenError
from litgen.source.gguf.common import (
    biases,
    dense_mlp,
    like_llama,
    read_layer_types,
    read_shape,
    routed_experts,
    sliding_window,
)
from litgen.source.gguf.gemma import gemma3, gemma4
from litgen.source.gguf.hyperparameters import Hyperparameters
from litgen.source.gguf.model import GgufModel
from litgen.source.gguf.rope import rope_parameters
from litgen.source.reading import Settings

_SIGMOID = 2  # as `expert_gating_func`


def _llama(keys: Hyperparameters) -> Settings:
    """Read Llama, Mistral or Mixtral, which llama.cpp does not tell apart."""
    if keys.get("expert_count", 0):
        return like_llama(keys, "mixtral") | dense_mlp(keys) | routed_experts(keys)
    return like_llama(keys, "llama") | dense_mlp(keys) | biases(keys)


def _mistral3(keys: Hyperparameters) -> Settings:
    """Read Ministral 3, or an earlier Mistral from inside the same multimodal wrapper."""
    config = _llama(keys)
    rope = config["rope_parameters"]
    if config["model_type"] == "mixtral" or rope["rope_type"] != "yarn":
        return config
    if multiplier := keys.get("rope.scaling.yarn_log_multiplier", 0.0):
        rope |= dict(mscale=1.0, mscale_all_dim=multiplier)
    rope["llama_4_scaling_beta"] = keys.get("attention.temperature_scale", 0.0)
    return config | dict(model_type="ministral3")


def _gpt_oss(keys: Hyperparameters) -> Settings:
    config = like_llama(keys, "gpt_oss") | routed_experts(keys) | sliding_window(keys, default_period=2)
    if config["rope_parameters"]["rope_type"] == "yarn":
        config["rope_parameters"].setdefault("truncate", False)  # as it was trained; the first files do not say
    return config | dict(intermediate_size=keys.size("expert_feed_forward_length"))


def _sigmoid_experts(keys: Hyperparameters) -> Settings:
    """Read DeepSeek V3's kind of routing. V2 has the same architecture's name, and takes a softmax."""
    keys.expect("expert_gating_func", _SIGMOID)
    if not any(name.endswith(".exp_probs_b.bias") for name in keys.model.tensors):
        raise LitgenError(f"{keys.model.name} does not route to experts as DeepSeek V3 does, so it is not supported.")
    return routed_experts(keys) | dict(
        moe_intermediate_size=keys.size("expert_feed_forward_length"),
        n_shared_experts=keys.get("expert_shared_count", 0),
        first_k_dense_replace=keys.get("leading_dense_block_count", 0),
        n_group=keys.get("expert_group_count", 0) or 1,
        topk_group=keys.get("expert_group_used_count", 0) or 1,
        routed_scaling_factor=keys.get("expert_weights_scale", 0.0) or 1.0,
        norm_topk_prob=keys.get("expert_weights_norm", False),
    )


def _glm4_moe(keys: Hyperparameters) -> Settings:
    attention = dict(
        attention_bias=keys.has_tensor("blk.0.attn_q.bias") or keys.has_tensor("blk.0.attn_qkv.bias"),
        use_qk_norm=keys.has_tensor("blk.0.attn_q_norm.weight"),
    )
    return like_llama(keys, "glm4_moe") | dense_mlp(keys) | _sigmoid_experts(keys) | attention


def _minimax_m2(keys: Hyperparameters) -> Settings:
    keys.expect("expert_gating_func", _SIGMOID)
    size = keys.size("expert_feed_forward_length")
    return like_llama(keys, "minimax_m2") | routed_experts(keys) | dict(intermediate_size=size)


def _deepseek2(keys: Hyperparameters) -> Settings:
    """Read DeepSeek V3 or GLM 4.7 Flash."""
    keys.find("attention.head_count_kv", int)  # 1 or all, by how llama.cpp caches the latent
    # Later files give these two keys the latent's sizes, and have others for a head's.
    head_size = keys.size("attention.key_length_mla", keys.size("attention.key_length"))
    value_size = keys.size("attention.value_length_mla", keys.size("attention.value_length"))
    rotary_size = keys.size("rope.dimension_count")
    rope = rope_parameters(keys, rotary_size)
    multiplier = keys.get("rope.scaling.yarn_log_multiplier", 0.0)
    if multiplier and rope["rope_type"] == "yarn":
        rope |= dict.fromkeys(("mscale", "mscale_all_dim"), multiplier * 10)  # the converter stores a tenth
    attention = dict(
        model_type="deepseek_v3",
        rms_norm_eps=keys.require("attention.layer_norm_rms_epsilon", float),
        q_lora_rank=keys.get("attention.q_lora_rank", 0) or None,
        kv_lora_rank=keys.size("attention.kv_lora_rank"),
        qk_nope_head_dim=head_size - rotary_size,
        qk_rope_head_dim=rotary_size,
        v_head_dim=value_size,
        rope_parameters=rope,
    )
    return read_shape(keys) | dense_mlp(keys) | _sigmoid_experts(keys) | attention


def _qwen2(keys: Hyperparameters) -> Settings:
    return like_llama(keys, "qwen2") | dense_mlp(keys)


def _qwen3(keys: Hyperparameters) -> Settings:
    return like_llama(keys, "qwen3") | dense_mlp(keys) | biases(keys)


def _qwen_experts(keys: Hyperparameters) -> Settings:
    return routed_experts(keys) | dict(
        moe_intermediate_size=keys.size("expert_feed_forward_length"), norm_topk_prob=True
    )


def _qwen3_moe(keys: Hyperparameters) -> Settings:
    keys.expect("expert_shared_feed_forward_length", 0)
    return like_llama(keys, "qwen3_moe") | _qwen_experts(keys) | biases(keys)


def _gated_delta_net(keys: Hyperparameters) -> Settings:
    num_value_heads = keys.size("ssm.time_step_rank")
    layer_types = read_layer_types(
        keys,
        listed="attention.recurrent_layers",
        period="full_attention_interval",
        default_period=4,
        kind="linear_attention",
    )
    return dict(
        layer_types=layer_types,
        linear_num_key_heads=keys.size("ssm.group_count"),
        linear_num_value_heads=num_value_heads,
        linear_key_head_dim=keys.size("ssm.state_size"),
        linear_value_head_dim=keys.size("ssm.inner_size") // num_value_heads,
        linear_conv_kernel_dim=keys.size("ssm.conv_kernel"),
    )


def _qwen3_5(keys: Hyperparameters) -> Settings:
    return like_llama(keys, "qwen3_5_text") | _gated_delta_net(keys) | dense_mlp(keys)


def _qwen3_5_moe(keys: Hyperparameters) -> Settings:
    shared = dict(shared_expert_intermediate_size=keys.size("expert_shared_feed_forward_length"))
    return like_llama(keys, "qwen3_5_moe_text") | _gated_delta_net(keys) | _qwen_experts(keys) | shared


def _phi3(keys: Hyperparameters) -> Settings:
    config = like_llama(keys, "phi3") | dense_mlp(keys)
    return config | dict(
        sliding_window=keys.get("attention.sliding_window", 0) or None,
        original_max_position_embeddings=config["rope_parameters"].get("original_max_position_embeddings"),
    )


def _with_layer_norm(keys: Hyperparameters, model_type: str) -> Settings:
    """Read GPT-2, BLOOM or GPT-NeoX, under the names that any of their configs has."""
    shape = read_shape(keys)
    keys.expect("attention.head_count_kv", shape["num_attention_heads"])
    eps = keys.require("attention.layer_norm_epsilon", float)
    return shape | dense_mlp(keys) | dict(model_type=model_type, layer_norm_eps=eps, layer_norm_epsilon=eps)


def _gpt2(keys: Hyperparameters) -> Settings:
    config = _with_layer_norm(keys, "gpt2")
    return config | dict(
        n_positions=config["max_position_embeddings"],
        n_layer=config["num_hidden_layers"],
        n_embd=config["hidden_size"],
        n_head=config["num_attention_heads"],
        n_inner=config["intermediate_size"],
    )


def _bloom(keys: Hyperparameters) -> Settings:
    config = _with_layer_norm(keys, "bloom")
    if config["max_position_embeddings"] == config["hidden_size"]:  # what the converter writes if it finds no length
        del config["max_position_embeddings"]
    return config


def _gpt_neox(keys: Hyperparameters) -> Settings:
    config = _with_layer_norm(keys, "gpt_neox")
    return config | dict(
        rope_parameters=rope_parameters(keys, config["hidden_size"] // config["num_attention_heads"]),
        rotary_pct=1.0,  # unless the rotary settings have another
        use_parallel_residual=keys.require("use_parallel_residual", bool),
    )


ARCHITECTURES: dict[str, Callable[[Hyperparameters], Settings]] = {  # by `general.architecture`
    "bloom": _bloom,
    "deepseek2": _deepseek2,
    "gemma3": gemma3,
    "gemma4": gemma4,
    "glm4moe": _glm4_moe,
    "gpt-oss": _gpt_oss,
    "gpt2": _gpt2,
    "gptneox": _gpt_neox,
    "llama": _llama,
    "minimax-m2": _minimax_m2,
    "mistral3": _mistral3,
    "phi3": _phi3,
    "qwen2": _qwen2,
    "qwen2vl": _qwen2,
    "qwen3": _qwen3,
    "qwen35": _qwen3_5,
    "qwen35moe": _qwen3_5_moe,
    "qwen3moe": _qwen3_moe,
    "qwen3vl": _qwen3,
    "qwen3vlmoe": _qwen3_moe,
}


def check_supported(model: GgufModel) -> None:
    """Refuse a file that is not a model of an architecture that we read."""
    kind = model.get("general.type", "model")
    if kind != "model":
        raise LitgenError(f"{model.name} is a GGUF file of type {kind!r}, not a model.")
    if model.architecture not in ARCHITECTURES:
        raise LitgenError(
            f"{model.name} has the GGUF architecture {model.architecture!r}, which is not supported; "
            f"{', '.join(ARCHITECTURES)} are. Give the Hugging Face checkpoint that it was converted from."
        )
    if any(key.startswith("prism.hadamard.") for key in model.metadata):
        raise LitgenError(f"{model.name} has Hadamard-rotated weights (prism.hadamard), which are not supported.")


def model_config(model: GgufModel) -> Settings:
    """Return the model's `config.json`."""
    check_supported(model)
    keys = Hyperparameters(model)
    config = ARCHITECTURES[model.architecture](keys)
    keys.check_all_read()
    return config
