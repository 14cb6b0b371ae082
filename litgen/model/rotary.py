"""Rotary position tables, with the ways that models stretch them to a longer context."""

import math
from typing import Any

import torch
from torch import Tensor

from litgen.errors import LitgenError
from litgen.model.families.family import ORIGINAL_MAX_POSITIONS
from litgen.model.families.rope import SCALING_KEYS


def check_scaling(scaling: dict[str, Any], size: int) -> None:
    kind = scaling.get("rope_type")
    if kind not in SCALING_KEYS:
        raise LitgenError(f"Rotary scaling of type {kind!r} is not supported; it can be {', '.join(SCALING_KEYS)}.")
    required, optional = SCALING_KEYS[kind]
    if missing := {name for name in required if not isinstance(scaling.get(name), int | float) or scaling[name] <= 0}:
        raise LitgenError(f"Rotary scaling of type {kind} needs a positive {', '.join(sorted(missing))}.")
    if unknown := scaling.keys() - required - optional - {"rope_type"}:
        raise LitgenError(f"Rotary scaling of type {kind} does not support {', '.join(sorted(unknown))}.")
    for name in ("short_factor", "long_factor") if kind == "longrope" else ():
        if not isinstance(scaling.get(name), list) or len(scaling[name]) != size // 2:
            raise LitgenError(f"Rotary scaling of type longrope needs a {name} for each of its {size // 2} pairs.")


def _longrope_tables(length: int, speeds: Tensor, scaling: dict[str, Any]) -> tuple[Tensor, Tensor]:
    """The rows for a short sequence, then, if one can be longer, the rows for a long one."""
    trained, growth = scaling[ORIGINAL_MAX_POSITIONS], math.log(max(scaling["factor"], 1))
    gain = scaling.get("attention_factor") or math.sqrt(1 + growth / math.log(trained))
    counts = {"short_factor": min(length, trained), "long_factor": length * (length > trained)}
    angles = torch.cat([_angles(count, speeds / speeds.new_tensor(scaling[name])) for name, count in counts.items()])
    return angles.cos().mul_(gain), angles.sin_().mul_(gain)


def _angles(length: int, speeds: Tensor) -> Tensor:
    return torch.arange(length, dtype=torch.float32, device="cpu")[:, None] * speeds


def _yarn_share(scaling: dict[str, Any], size: int, base: float) -> Tensor:
    """How much of the stretch each pair takes: none if it turns often within the trained context, all if seldom."""
    fast, slow = (
        size / 2 * math.log(scaling[ORIGINAL_MAX_POSITIONS] / (2 * math.pi * turns), base)
        for turns in (scaling.get("beta_fast") or 32, scaling.get("beta_slow") or 1)
    )
    if scaling.get("truncate", True):
        fast, slow = math.floor(fast), math.ceil(slow)
    fast, slow = max(fast, 0), min(slow, size - 1)
    return ((torch.arange(size // 2, dtype=torch.float32, device="cpu") - fast) / (slow - fast or 0.001)).clamp(0, 1)


def _yarn_gain(scaling: dict[str, Any]) -> float:
    if scaling.get("attention_factor") is not None:
        return scaling["attention_factor"]
    growth = 0.1 * math.log(max(scaling["factor"], 1))
    if scaling.get("mscale") and scaling.get("mscale_all_dim"):
        return (1 + growth * scaling["mscale"]) / (1 + growth * scaling["mscale_all_dim"])
    return 1 + growth


def rotary_tables(length: int, size: int, base: float, scaling: dict[str, Any] | None) -> tuple[Tensor, Tensor]:
    """Cosines and sines, each `(length, size / 2)`. Always float32: 16-bit angles drift within a page of text."""
    speeds = 1.0 / base ** (torch.arange(0, size, 2, dtype=torch.float32, device="cpu") / size)
    gain = 1.0
    # Dynamic scaling changes nothing within the trained context, and `Config` allows no longer one.
    if scaling is not None and scaling["rope_type"] != "dynamic":
        if scaling["rope_type"] == "longrope":
            return _longrope_tables(length, speeds, scaling)
        share: Tensor | float = 1.0
        if scaling["rope_type"] == "llama3":
            low, high = scaling["low_freq_factor"], scaling["high_freq_factor"]
            turns = speeds * scaling[ORIGINAL_MAX_POSITIONS] / (2 * math.pi)
            share = ((high - turns) / (high - low)).clamp(0, 1)
        elif scaling["rope_type"] == "yarn":
            share, gain = _yarn_share(scaling, size, base), _yarn_gain(scaling)
        speeds = speeds * (1 - share) + speeds / scaling["factor"] * share
    angles = _angles(length, speeds)
    return angles.cos().mul_(gain), angles.sin_().mul_(gain)
