"""Translate a GGUF file's metadata back into the `config.json` that it was converted from.

A family then reads it as it reads any other. What GGUF does not record is as llama.cpp has it for that architecture.
"""

from collections.abc import Callable

from litgen.errors import LitgenError
from litgen.source.gguf.hyperparameters import Hyperparameters
from litgen.source.gguf.model import GgufModel
from litgen.source.gguf.rope import rope_parameters
from litgen.source.reading import Settings

_EMBEDDING = "token_embd.weight"
_GEMMA3_27B_BLOCKS = 62


def _shape(keys: Hyperparameters) -> Settings:
    """Read what every architecture has."""
    if not keys.has_tensor(_EMBEDDING):
        raise LitgenError(f"{keys.model.name} is not a whole model: it has no {_EMBEDDING}.")
    return dict(
        vocab_size=keys.model.tensors[_EMBEDDING].shape[0],
        max_position_embeddings=keys.size("context_length"),
        num_hidden_layers=keys.size("block_count") - keys.get("nextn_predict_layers", 0),  # less the draft head's
        hidden_size=keys.size("embedding_length"),
        num_attention_heads=keys.size("attention.head_count"),
        tie_word_embeddings=not keys.has_tensor("output.weight"),
    )


def _like_llama(keys: Hyperparameters, model_type: str) -> Settings:
    shape = _shape(keys)
    num_heads = shape["num_attention_heads"]
    head_size = keys.size("attention.key_length", shape["hidden_size"] // num_heads)
    keys.expect("attention.value_length", head_size)
    return shape | dict(
        model_type=model_type,
        num_key_value_heads=keys.size("attention.head_count_kv", num_heads),
        head_dim=head_size,
        rms_norm_eps=keys.require("attention.layer_norm_rms_epsilon", float),
        rope_parameters=rope_parameters(keys, head_size),
    )


def _dense(keys: Hyperparameters) -> Settings:
    return dict(intermediate_size=keys.size("feed_forward_length"))


def _experts(keys: Hyperparameters) -> Settings:
    return dict(num_local_experts=keys.size("expert_count"), num_experts_per_tok=keys.size("expert_used_count"))


def _biases(keys: Hyperparameters) -> Settings:
    return dict(
        attention_bias=keys.has_tensor("blk.0.attn_output.bias"), mlp_bias=keys.has_tensor("blk.0.ffn_down.bias")
    )


def _layer_types(keys: Hyperparameters, *, listed: str, period: str, default_period: int, kind: str) -> list[str]:
    """Read which blocks are of `kind` and not full: those flagged in a list, or all but the last of each period."""
    if keys.is_list(listed):
        flags = [bool(flag) for flag in keys.numbers(listed)]
        if listed != period:
            keys.find(period, int)
    else:
        length = keys.size(period, default_period)
        flags = [(index + 1) % length > 0 for index in range(min(keys.size("block_count"), len(keys.model.tensors)))]
    return [kind if flag else "full_attention" for flag in flags]


def _sliding_window(keys: Hyperparameters, default_period: int) -> Settings:
    window = keys.get("attention.sliding_window", 0)
    key = "attention.sliding_window_pattern"
    kind = "sliding_attention" if window else "full_attention"
    layer_types = _layer_types(keys, listed=key, period=key, default_period=default_period, kind=kind)
    return dict(sliding_window=window or None, layer_types=layer_types)


def _llama(keys: Hyperparameters) -> Settings:
    """Read Llama, Mistral or Mixtral, which llama.cpp does not tell apart."""
    if keys.get("expert_count", 0):
        return _like_llama(keys, "mixtral") | _dense(keys) | _experts(keys)
    return _like_llama(keys, "llama") | _dense(keys) | _biases(keys)


def _qwen2(keys: Hyperparameters) -> Settings:
    return _like_llama(keys, "qwen2") | _dense(keys)


def _qwen3(keys: Hyperparameters) -> Settings:
    return _like_llama(keys, "qwen3") | _dense(keys) | _biases(keys)


def _qwen_experts(keys: Hyperparameters) -> Settings:
    return _experts(keys) | dict(moe_intermediate_size=keys.size("expert_feed_forward_length"), norm_topk_prob=True)


def _qwen3_moe(keys: Hyperparameters) -> Settings:
    keys.expect("expert_shared_feed_forward_length", 0)
    return _like_llama(keys, "qwen3_moe") | _qwen_experts(keys) | _biases(keys)


def _gated_delta_net(keys: Hyperparameters) -> Settings:
    num_value_heads = keys.size("ssm.time_step_rank")
    layer_types = _layer_types(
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
        partial_rotary_factor=1.0,  # unless the rotary settings have another
    )


def _qwen3_5(keys: Hyperparameters) -> Settings:
    return _like_llama(keys, "qwen3_5_text") | _gated_delta_net(keys) | _dense(keys)


def _qwen3_5_moe(keys: Hyperparameters) -> Settings:
    shared = dict(shared_expert_intermediate_size=keys.size("expert_shared_feed_forward_length"))
    return _like_llama(keys, "qwen3_5_moe_text") | _gated_delta_net(keys) | _qwen_experts(keys) | shared


def _gemma3(keys: Hyperparameters) -> Settings:
    config = _like_llama(keys, "gemma3_text") | _dense(keys) | _sliding_window(keys, default_period=6)
    local_rope = dict(rope_type="default", rope_theta=keys.get("rope.freq_base_swa", 10000.0))
    config["rope_parameters"] = dict(full_attention=config["rope_parameters"], sliding_attention=local_rope)
    # The file does not record this. It is the size of a head in all but the largest model.
    config["query_pre_attn_scalar"] = config["head_dim"]
    if config["num_hidden_layers"] == _GEMMA3_27B_BLOCKS:
        config["query_pre_attn_scalar"] = config["hidden_size"] // config["num_attention_heads"]
    return config


def _phi3(keys: Hyperparameters) -> Settings:
    config = _like_llama(keys, "phi3") | _dense(keys)
    return config | dict(
        sliding_window=keys.get("attention.sliding_window", 0) or None,
        original_max_position_embeddings=config["rope_parameters"].get("original_max_position_embeddings"),
    )


def _with_layer_norm(keys: Hyperparameters, model_type: str) -> Settings:
    """Read GPT-2, BLOOM or GPT-NeoX, under the names that any of their configs has."""
    shape = _shape(keys)
    keys.expect("attention.head_count_kv", shape["num_attention_heads"])
    eps = keys.require("attention.layer_norm_epsilon", float)
    return shape | _dense(keys) | dict(model_type=model_type, layer_norm_eps=eps, layer_norm_epsilon=eps)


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
    "gemma3": _gemma3,
    "gpt2": _gpt2,
    "gptneox": _gpt_neox,
    "llama": _llama,
    "mistral3": _llama,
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
