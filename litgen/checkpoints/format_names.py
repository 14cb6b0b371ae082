"""The names in format 1 of a saved checkpoint, where they differ from those in the code."""

import re

import torch

from litgen.model.families.litgpt import STORED_RECURRENT_NAMES
from litgen.ops.packed import QuantConfig
from litgen.source.manifest import Packing

ROW_TENSORS = ("words", "scales", "zeros", "offsets", "sub_scales")  # the fields of `QuantizedRows`
_OUR_RECURRENT_NAMES = {stored: ours for ours, stored in STORED_RECURRENT_NAMES.items()}
_MIXER_CHILD = re.compile(r"(?<=\.attn\.)\w+")


def stored_name(name: str) -> str:
    """Return the name under which a parameter is saved."""
    return _MIXER_CHILD.sub(lambda found: STORED_RECURRENT_NAMES.get(found[0], found[0]), name)


def our_name(name: str) -> str:
    """Return the name of the parameter that a saved weight is."""
    return _MIXER_CHILD.sub(lambda found: _OUR_RECURRENT_NAMES.get(found[0], found[0]), name)


def to_packing(config: QuantConfig) -> Packing:
    """Describe a quantised weight for the manifest."""
    packing: Packing = {
        "kind": config.kind,
        "group": config.group,
        "scale_dtype": str(config.scale_dtype).removeprefix("torch."),
        "ordered": config.desc_act,
        "balanced": config.smoothed,
    }
    if config.num_orders > 1:
        packing["num_orders"] = config.num_orders
    if config.zero != "stored":
        packing["zero"] = config.zero
    if config.sub_group:
        packing["sub_group"] = config.sub_group
    return packing


def from_packing(packing: Packing) -> QuantConfig:
    """Read a quantised weight's description from the manifest."""
    return QuantConfig(
        kind=packing["kind"],
        group=packing["group"],
        scale_dtype=getattr(torch, packing["scale_dtype"]),
        desc_act=packing["ordered"],
        smoothed=packing["balanced"],
        num_orders=packing.get("num_orders", 1),
        zero=packing.get("zero", "stored"),
        sub_group=packing.get("sub_group", 0),
    )
