"""Read a Hugging Face config's rotary settings into fields of `Config`."""

from litgen.errors import LitgenError, UnsupportedSettingError
from litgen.model.families.family import ORIGINAL_MAX_POSITIONS, Settings, notice_ignored, refuse

# For each type of scaling, the keys that it requires and those that it may have.
SCALING_KEYS: dict[str, tuple[set[str], set[str]]] = {
    "dynamic": ({"factor", ORIGINAL_MAX_POSITIONS}, set()),
    "linear": ({"factor"}, {ORIGINAL_MAX_POSITIONS}),
    "llama3": ({"factor", "low_freq_factor", "high_freq_factor", ORIGINAL_MAX_POSITIONS}, set()),
    "longrope": ({"factor", ORIGINAL_MAX_POSITIONS}, {"attention_factor", "short_factor", "long_factor"}),
    "proportional": ({"factor", "partial_rotary_factor"}, set()),
    "yarn": (
        {"factor", ORIGINAL_MAX_POSITIONS},
        {"attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate", "finetuned"},
    ),
}
# These change the maths of the architectures that define them.
_UNSUPPORTED_KEYS = ("alpha", "llama_4_scaling_beta", "short_mscale", "long_mscale")
_UNSCALED_KEYS = ("rope_theta", "partial_rotary_factor")


def rope_parameters(settings: Settings) -> Settings:
    """Return the rotary settings in either spelling: `rope_scaling` of transformers 4, or `rope_parameters` of 5.

    Model cards say to add `rope_scaling` to a config. If that has `rope_parameters`, the trained base is kept.
    """
    parameters = settings.get("rope_parameters") or {}
    scaling = settings.get("rope_scaling") or {}
    if not isinstance(parameters, dict) or not isinstance(scaling, dict):
        raise LitgenError("The config's rope_scaling and rope_parameters must each be an object or null.")
    if not scaling:
        return parameters
    return {key: parameters[key] for key in _UNSCALED_KEYS if key in parameters} | scaling


def without_unused_keys(scaling: Settings) -> Settings:
    """Drop the keys that this type of scaling does not read, with a notice."""
    refuse(scaling, *_UNSUPPORTED_KEYS)
    kind = scaling["rope_type"]
    if kind != "default" and kind not in SCALING_KEYS:
        return scaling  # `Config` refuses it
    required, optional = SCALING_KEYS.get(kind, (set(), set()))
    used = {"rope_type", *required, *optional}
    notice_ignored("rotary settings", scaling.keys() - used)
    return {key: value for key, value in scaling.items() if key in used}


def context_length(max_positions: int, scaling: Settings | None) -> int:
    """Return the longest context. YaRN lengthens it even if `max_position_embeddings` was left as it was."""
    if not scaling or scaling.get("rope_type") != "yarn":
        return max_positions
    factor = scaling.get("factor")
    trained = scaling.get(ORIGINAL_MAX_POSITIONS)
    if not isinstance(factor, int | float) or not isinstance(trained, int | float):
        return max_positions
    return max(max_positions, round(trained * factor))


def rotary(settings: Settings, base: float, fraction: float) -> Settings:
    """Return the rotary fields and `block_size`. `base` and `fraction` apply unless the rotary settings give theirs."""
    scaling = {
        key: value
        for key, value in rope_parameters(settings).items()
        if value is not None and not key.startswith("mrope_")  # an image's sections all rotate alike for text
    }
    base = scaling.pop("rope_theta", base)
    fraction = scaling.pop("partial_rotary_factor", fraction)
    if any(isinstance(scaling.get(key), dict) for key in ("full_attention", "sliding_attention")):
        raise LitgenError("Rotary settings for each type of layer are not supported for this model_type.")
    has_factor = any(key.endswith("factor") for key in scaling)
    implied_kind = None if has_factor else "default"  # a factor with no type is refused, not dropped
    kind = scaling.setdefault("rope_type", scaling.pop("type", implied_kind))
    max_positions = settings.get("max_position_embeddings", 2048)
    if kind in ("llama3", "yarn", "longrope"):
        original_length = scaling.get(ORIGINAL_MAX_POSITIONS, max_positions)
        scaling[ORIGINAL_MAX_POSITIONS] = settings.get(ORIGINAL_MAX_POSITIONS) or original_length
    if kind in ("yarn", "longrope"):
        scaling.setdefault("factor", max_positions / scaling[ORIGINAL_MAX_POSITIONS])
    if kind == "dynamic":  # transformers starts to scale here, whatever else the config says
        scaling[ORIGINAL_MAX_POSITIONS] = max_positions
    if kind == "proportional":  # its pairs span the whole head, and the fraction says how many of them turn
        scaling = {"factor": 1.0, "partial_rotary_factor": fraction} | scaling
        fraction = 1.0
    scaling = without_unused_keys(scaling)
    return {
        "block_size": context_length(max_positions, scaling),
        "rope_base": base,
        "rotary_percentage": fraction,
        "rope_scaling": None if kind == "default" else scaling,
    }


def check_scaling(scaling: Settings, rotary_size: int) -> None:
    """Refuse a `Config.rope_scaling` of an unknown type, or with a key missing or too many."""
    kind = scaling.get("rope_type")
    if kind not in SCALING_KEYS:
        raise UnsupportedSettingError(
            f"Rotary scaling of type {kind!r} is not supported; it can be {', '.join(SCALING_KEYS)}."
        )
    required, optional = SCALING_KEYS[kind]
    missing = {name for name in required if not isinstance(scaling.get(name), int | float) or scaling[name] <= 0}
    if missing:
        raise LitgenError(f"Rotary scaling of type {kind} needs a positive {', '.join(sorted(missing))}.")
    unknown = scaling.keys() - required - optional - {"rope_type"}
    if unknown:
        raise LitgenError(f"Rotary scaling of type {kind} does not support {', '.join(sorted(unknown))}.")
    if kind == "longrope":
        num_pairs = rotary_size // 2
        for name in ("short_factor", "long_factor"):
            if not isinstance(scaling.get(name), list) or len(scaling[name]) != num_pairs:
                raise LitgenError(f"Rotary scaling of type longrope needs a {name} for each of its {num_pairs} pairs.")
