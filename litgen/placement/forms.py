"""The form that each weight takes: its shape, dtype and packing. Planning and loading both go by it."""

import math
from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from litgen.errors import LitgenError
from litgen.model import GPT
from litgen.ops.memory import zeros
from litgen.ops.packed import Packed, Packing, Weight, packed_shapes
from litgen.options import LoadOptions
from litgen.placement.devices import weight_dtype
from litgen.placement.quantise import packing_for

EMBEDDING, HEAD = "transformer.wte.weight", "lm_head.weight"


class Form(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype | None  # a packed weight in a checkpoint has none, and takes that of the others
    packing: Packing | None = None

    @property
    def nbytes(self) -> int:
        parts: Any = packed_shapes(self.shape, self.packing).values() if self.packing else [self[:2]]
        return sum(math.prod(shape) * dtype.itemsize for shape, dtype in parts)

    def blank(self, device: torch.device) -> Weight:
        assert self.dtype is not None
        if self.packing is None:
            return zeros(self.shape, self.dtype, device, dense=True)
        return Packed(self.shape, self.packing, self.dtype, device)


Forms = Mapping[str, Form]  # by the weight's name. A tied head is left out.


def named_weights(module: nn.Module) -> dict[str, Weight]:
    """A module's parameters, with each packed matrix as one. A tied head is listed as well as its embedding."""
    weights: dict[str, Weight] = {}
    for name, parameter in module.named_parameters(remove_duplicate=False):
        owner = module.get_submodule(path := name.rpartition(".")[0])
        weights.update({path: owner} if isinstance(owner, Packed) else {name: parameter})
    return weights


def own_weights(model: GPT, *, tied: bool = False) -> dict[str, Weight]:
    """Without adapters' copies, and without a tied head unless `tied` asks for it."""
    weights = {name: weight for name, weight in named_weights(model).items() if ".stand_ins." not in name}
    return {name: weight for name, weight in weights.items() if name != HEAD or tied or not model.is_tied}


def form_of(weight: Weight) -> Form:
    return Form(tuple(weight.shape), weight.dtype, weight.packing if isinstance(weight, Packed) else None)


def block_of(name: str) -> int | None:
    return int(name.split(".")[2]) if name.startswith("transformer.h.") else None


def forms_on(device: torch.device, given: Forms, options: LoadOptions) -> dict[str, Form]:
    """The form that each weight would take on this device."""
    sizes: Counter[torch.dtype] = Counter()
    for form in given.values():
        if form.dtype is not None:
            sizes[form.dtype] += math.prod(form.shape)
    usual = sizes.most_common(1)[0][0]
    dtypes = {dtype: weight_dtype(options.precision, dtype or usual, usual, device) for dtype in (None, *sizes)}
    is_quantised = any(form.packing for form in given.values())
    forms = {}
    for name, form in given.items():
        packing = packing_for(name, form.shape, options.quantize)
        if is_quantised and options.quantize and (packing and packing.kind) != (form.packing and form.packing.kind):
            raise LitgenError(f"These weights are quantised already, so leave out quantize={options.quantize}.")
        forms[name] = Form(form.shape, dtypes[form.dtype], form.packing or packing)
    return forms
