"""The form that each weight takes: its shape, dtype and packing. Planning and loading both go by it."""

import math
from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from litgen.errors import LitgenError
from litgen.loader.quantise import packing_for
from litgen.ops.memory import zeros
from litgen.ops.packed import Packed, QuantConfig, Weight, packed_shapes
from litgen.options import LoadOptions
from litgen.planner.devices import weight_dtype


class WeightSpec(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype | None  # a packed weight in a checkpoint has none, and takes that of the others
    quant_config: QuantConfig | None = None

    @property
    def nbytes(self) -> int:
        parts: Any = packed_shapes(self.shape, self.quant_config).values() if self.quant_config else [self[:2]]
        return sum(math.prod(shape) * dtype.itemsize for shape, dtype in parts)

    def blank(self, device: torch.device) -> Weight:
        assert self.dtype is not None
        if self.quant_config is None:
            return zeros(self.shape, self.dtype, device, dense=True)
        return Packed(self.shape, self.quant_config, self.dtype, device)


WeightSpecs = Mapping[str, WeightSpec]  # by the weight's name. A tied head is left out.


def form_of(weight: Weight) -> WeightSpec:
    return WeightSpec(tuple(weight.shape), weight.dtype, weight.quant_config if isinstance(weight, Packed) else None)


def block_of(name: str) -> int | None:
    return int(name.split(".")[2]) if name.startswith("transformer.h.") else None


def forms_on(device: torch.device, given: WeightSpecs, options: LoadOptions) -> dict[str, WeightSpec]:
    """The form that each weight would take on this device."""
    sizes: Counter[torch.dtype] = Counter()
    for form in given.values():
        if form.dtype is not None:
            sizes[form.dtype] += math.prod(form.shape)
    usual = sizes.most_common(1)[0][0]
    dtypes = {dtype: weight_dtype(options.precision, dtype or usual, usual, device) for dtype in (None, *sizes)}
    is_quantised = any(form.quant_config for form in given.values())
    forms = {}
    for name, form in given.items():
        quant_config = packing_for(name, form.shape, options.quantize)
        if (
            is_quantised
            and options.quantize
            and (quant_config and quant_config.kind) != (form.quant_config and form.quant_config.kind)
        ):
            raise LitgenError(f"These weights are quantised already, so leave out quantize={options.quantize}.")
        forms[name] = WeightSpec(form.shape, dtypes[form.dtype], form.quant_config or quant_config)
    return forms
