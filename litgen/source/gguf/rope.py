"""Translate a GGUF file's rotary settings into transformers' `rope_parameters`."""

from litgen.errors import LitgenError
from litgen.source.gguf.hyperparameters import Hyperparameters
from litgen.source.reading import Settings

# llama.cpp stores some kinds of scaling as tensors, with a divisor for each frequency.
FACTORS = "rope_freqs.weight"  # Llama 3's
_SHORT_FACTORS = "rope_factors_short.weight"  # LongRoPE's
_LONG_FACTORS = "rope_factors_long.weight"
ROPE_TENSORS = (FACTORS, _SHORT_FACTORS, _LONG_FACTORS)


def _by_factors(keys: Hyperparameters, context: int, trained_context: int) -> Settings:
    """Describe stored divisors as LongRoPE, which with only one set of them is the same at any length."""
    model = keys.model
    if keys.has_tensor(FACTORS):
        short = long = model.vector(FACTORS)
        trained_context = context
    elif keys.has_tensor(_SHORT_FACTORS) and keys.has_tensor(_LONG_FACTORS):
        short = model.vector(_SHORT_FACTORS)
        long = model.vector(_LONG_FACTORS)
    else:
        raise LitgenError(f"{model.name} has LongRoPE, which needs both {_SHORT_FACTORS} and {_LONG_FACTORS}.")
    if not all(factor > 0 for factor in short + long):
        raise LitgenError(f"{model.name} has rotary factors that are not positive numbers.")
    return dict(
        rope_type="longrope",
        short_factor=short,
        long_factor=long,
        original_max_position_embeddings=trained_context,
        attention_factor=keys.get("rope.scaling.attn_factor", 1.0),
    )


def _yarn(keys: Hyperparameters, factor: float, trained_context: int) -> Settings:
    scaling: Settings = dict(
        rope_type="yarn",
        factor=factor,
        original_max_position_embeddings=trained_context,
        beta_fast=keys.find("rope.scaling.yarn_beta_fast", float),
        beta_slow=keys.find("rope.scaling.yarn_beta_slow", float),
        truncate=keys.find("rope.scaling.yarn_truncate", bool),
    )
    return {name: value for name, value in scaling.items() if value is not None}


def _scaling(keys: Hyperparameters) -> Settings:
    context = keys.size("context_length")
    trained_context = keys.get("rope.scaling.original_context_length", 0) or context
    kind = keys.get("rope.scaling.type", "linear")
    factor = keys.get("rope.scaling.factor", keys.get("rope.scale_linear", 0.0)) or 1.0
    if kind not in ("none", "linear", "yarn", "longrope"):
        raise keys.unsupported("rope.scaling.type", kind)
    is_scaled = kind != "none" and factor != 1
    if kind == "longrope" or any(map(keys.has_tensor, ROPE_TENSORS)):
        if is_scaled:
            raise keys.unsupported("rope.scaling.factor, beside a factor for each frequency,", factor)
        return _by_factors(keys, context, trained_context)
    if not is_scaled:
        return dict(rope_type="default")
    if kind == "yarn":
        return _yarn(keys, factor, trained_context)
    return dict(rope_type="linear", factor=factor)


def rope_parameters(keys: Hyperparameters, head_size: int) -> Settings:
    parameters = _scaling(keys) | dict(rope_theta=keys.get("rope.freq_base", 10000.0))
    rotary_size = keys.size("rope.dimension_count", head_size)
    if rotary_size != head_size:
        fraction = rotary_size / head_size
        if int(fraction * head_size) < rotary_size:  # it is multiplied out and rounded down again
            fraction = (rotary_size + 0.5) / head_size
        parameters["partial_rotary_factor"] = fraction
    return parameters
