"""Rotary position tables, with the ways that models stretch them to a longer context."""

import math

import torch
from torch import Tensor

from litgen.model.config import Config
from litgen.model.families.family import ORIGINAL_MAX_POSITIONS, Settings

TABLE_NAMES = ("cos", "sin", "local_cos", "local_sin")  # the local ones are for sliding blocks


def model_rotary_tables(config: Config, length: int, device: torch.device) -> dict[str, Tensor]:
    """Build a model's tables for sequences up to `length`, by the names of their buffers."""
    variants = [(config.rotary_size, config.rope_base, config.rope_scaling)]
    if config.rope_local_base_freq:
        variants.append((config.rotary_size_for(config.head_size), config.rope_local_base_freq, None))
    tables: list[Tensor] = []
    for size, base, scaling in variants:
        if device.type == "meta":
            tables += [torch.empty(length, size // 2, device="meta")] * 2
        else:
            tables += rotary_tables(length, size, base, scaling)
    return {name: table.to(device) for name, table in zip(TABLE_NAMES, tables, strict=False)}


def rotary_tables(length: int, size: int, base: float, scaling: Settings | None) -> tuple[Tensor, Tensor]:
    """Compute cosines and sines, each `(length, size / 2)`. They are float32, as 16-bit angles soon drift."""
    inv_freq = 1.0 / base ** (torch.arange(0, size, 2, dtype=torch.float32, device="cpu") / size)
    attention_factor = 1.0
    # Dynamic scaling changes nothing within the trained context, and `Config` allows no longer one.
    if scaling is None or scaling["rope_type"] == "dynamic":
        angles = _angles(length, inv_freq)
    elif scaling["rope_type"] == "proportional":  # the slower pairs stand still
        inv_freq[int(scaling["partial_rotary_factor"] * size // 2) :] = 0
        angles = _angles(length, inv_freq / scaling["factor"])
    elif scaling["rope_type"] == "longrope":
        angles = _longrope_angles(length, inv_freq, scaling)
        attention_factor = _longrope_attention_factor(scaling)
    else:
        ramp: Tensor | float = 1.0  # how far each frequency is interpolated; linear scaling takes them all the way
        if scaling["rope_type"] == "llama3":
            ramp = _llama3_ramp(inv_freq, scaling)
        elif scaling["rope_type"] == "yarn":
            ramp = _yarn_ramp(scaling, size, base)
            attention_factor = _yarn_attention_factor(scaling)
        angles = _angles(length, inv_freq * (1 - ramp) + inv_freq / scaling["factor"] * ramp)
    return angles.cos().mul_(attention_factor), angles.sin_().mul_(attention_factor)


def _angles(length: int, inv_freq: Tensor) -> Tensor:
    return torch.arange(length, dtype=torch.float32, device="cpu")[:, None] * inv_freq


def _longrope_angles(length: int, inv_freq: Tensor, scaling: Settings) -> Tensor:
    """Return the rows for a short sequence and then, if one can be longer than that, the rows for a long one."""
    original_length = scaling[ORIGINAL_MAX_POSITIONS]
    short = _angles(min(length, original_length), inv_freq / inv_freq.new_tensor(scaling["short_factor"]))
    if length <= original_length:
        return short
    long = _angles(length, inv_freq / inv_freq.new_tensor(scaling["long_factor"]))
    return torch.cat([short, long])


def _longrope_attention_factor(scaling: Settings) -> float:
    if scaling.get("attention_factor"):
        return scaling["attention_factor"]
    return math.sqrt(1 + math.log(max(scaling["factor"], 1)) / math.log(scaling[ORIGINAL_MAX_POSITIONS]))


def _llama3_ramp(inv_freq: Tensor, scaling: Settings) -> Tensor:
    low = scaling["low_freq_factor"]
    high = scaling["high_freq_factor"]
    num_rotations = inv_freq * scaling[ORIGINAL_MAX_POSITIONS] / (2 * math.pi)
    return ((high - num_rotations) / (high - low)).clamp(0, 1)


def _yarn_ramp(scaling: Settings, size: int, base: float) -> Tensor:
    """Return 0 for each pair that rotates often within the trained context, rising to 1 for those that seldom do."""

    def pair_with(num_rotations: float) -> float:
        return size / 2 * math.log(scaling[ORIGINAL_MAX_POSITIONS] / (2 * math.pi * num_rotations), base)

    low = pair_with(scaling.get("beta_fast") or 32)
    high = pair_with(scaling.get("beta_slow") or 1)
    if scaling.get("truncate", True):
        low = math.floor(low)
        high = math.ceil(high)
    low = max(low, 0)
    high = min(high, size - 1)
    pairs = torch.arange(size // 2, dtype=torch.float32, device="cpu")
    return ((pairs - low) / (high - low or 0.001)).clamp(0, 1)


def _yarn_attention_factor(scaling: Settings) -> float:
    if scaling.get("attention_factor") is not None:
        return scaling["attention_factor"]
    growth = 0.1 * math.log(max(scaling["factor"], 1))
    if scaling.get("mscale") and scaling.get("mscale_all_dim"):
        return (1 + growth * scaling["mscale"]) / (1 + growth * scaling["mscale_all_dim"])
    return 1 + growth
