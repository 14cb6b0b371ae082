"""Describe each weight: its shape, type, place in the model and device. Planning and loading both go by it."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch

from litgen.errors import LitgenError
from litgen.model import GPT
from litgen.model.tensor_parallel import REPLICATED, ShardSpec
from litgen.model.weights import Role, base_weights, named_weights, roles_of
from litgen.ops.memory import zeros
from litgen.ops.packed import GROUP_ALIGNMENT, RUN, Packed, QuantConfig, Weight, packed_shapes
from litgen.options import LoadOptions
from litgen.planner.devices import weight_dtype

# Small, or read otherwise than by a product, or deciding a choice.
_NEVER_QUANTISED = Role.POSITION_EMBEDDING | Role.RECURRENT_GATE | Role.ROUTER | Role.OPAQUE | Role.LATENT_UP
_ALWAYS_INT8 = Role.EMBEDDING | Role.LOOKUP_TABLE | Role.HEAD  # four bits here would add a quarter to the error
_COARSE_GROUPS = Role.ATTENTION_OUTPUT | Role.GATE_PROJECTION  # these lose little from larger groups


@dataclass(frozen=True, kw_only=True)
class WeightSpec:
    shape: tuple[int, ...]  # of the whole weight
    dtype: torch.dtype | None  # a quantised weight in a checkpoint has none, and takes that of the others
    quant_config: QuantConfig | None = None  # of the whole weight
    is_prequantised: bool = False  # its codes exist already, and are not ours to choose
    layer: int | None = None  # `None` outside the blocks
    role: Role = Role.OTHER
    shard: ShardSpec = REPLICATED  # the part that this rank holds
    device: torch.device | None = None  # once it is placed

    def stored_as(self, dtype: torch.dtype | None, quant_config: QuantConfig | None = None) -> "WeightSpec":
        return replace(self, dtype=dtype, quant_config=quant_config, is_prequantised=quant_config is not None)

    @property
    def local_shape(self) -> tuple[int, ...]:
        return self.shard.shape(self.shape)

    @property
    def sliced_quant_config(self) -> QuantConfig | None:
        """How this rank holds its part of the whole weight's codes, or `None` if the cut does not allow that."""
        whole = self.quant_config
        if whole is None:
            return None
        if self.shard.columns is None:
            return whole if self.shard.rows is None else whole.of_rows(self.shard.rows)
        if whole.zero != "stored":  # GGML's layouts keep whole runs of codes, and have no padding
            group = math.gcd(whole.group, int(self.shard.columns[0]), len(self.shard.columns))
            return None if group % RUN else whole._replace(group=group)
        if whole.group >= self.shape[1]:  # one scale for each row
            group = math.ceil(len(self.shard.columns) / GROUP_ALIGNMENT) * GROUP_ALIGNMENT
        else:  # a cut through a group makes smaller groups, which repeat its scale
            group = math.gcd(whole.group, int(self.shard.columns[0]))
        if whole.desc_act or whole.parts or group % GROUP_ALIGNMENT:
            return None
        return whole._replace(group=group)

    @property
    def local_quant_config(self) -> QuantConfig | None:
        """How this rank's part is quantised. Where the whole's codes cannot be cut, it is quantised on its own."""
        if self.quant_config is None:
            return None
        return self.sliced_quant_config or quant_config_for(self.local_shape, self.role, self.quant_config.kind)

    @property
    def nbytes(self) -> int:
        if (quant_config := self.local_quant_config) is not None:
            buffers = packed_shapes(self.local_shape, quant_config).values()
            return sum(math.prod(shape) * dtype.itemsize for shape, dtype in buffers)
        assert self.dtype is not None
        return math.prod(self.local_shape) * self.dtype.itemsize

    def allocate(self) -> Weight:
        assert self.dtype is not None and self.device is not None
        if (quant_config := self.local_quant_config) is not None:
            is_head = bool(self.role & (Role.HEAD | Role.EMBEDDING))  # which may be tied
            return Packed(self.local_shape, quant_config, self.dtype, self.device, is_head=is_head)
        return zeros(self.local_shape, self.dtype, self.device, dense=True)

    def describes(self, weight: Weight) -> bool:
        quant_config = weight.quant_config if isinstance(weight, Packed) else None
        return (self.dtype, self.quant_config, self.device) == (weight.dtype, quant_config, weight.device)


WeightSpecs = Mapping[str, WeightSpec]  # by the weight's name. A tied head is left out.


def weight_specs_of(model: GPT) -> dict[str, WeightSpec]:
    """Describe the weights as the model has them."""
    roles = roles_of(model)
    layers = {
        f"transformer.h.{layer}.{name}": layer
        for layer, block in enumerate(model.blocks)
        for name in named_weights(block)
    }
    specs = {}
    for name, weight in base_weights(model).items():
        spec = WeightSpec(
            shape=tuple(weight.shape), dtype=None, layer=layers.get(name), role=roles.get(name, Role.OTHER)
        )
        specs[name] = spec.stored_as(weight.dtype, weight.quant_config if isinstance(weight, Packed) else None)
    return specs


def quant_config_for(shape: tuple[int, ...], role: Role, quantize: str | None) -> QuantConfig | None:
    """Choose how the `quantize` option rounds a weight, or `None` to leave it."""
    if quantize is None or len(shape) < 2 or role & _NEVER_QUANTISED:
        return None
    num_inputs = shape[-1]
    if quantize == "int8" or role & _ALWAYS_INT8:
        return QuantConfig("int8", next((size for size in (128, 64) if num_inputs % size == 0), 32))
    is_coarse = role & _COARSE_GROUPS and num_inputs % 64 == 0
    return QuantConfig("int4", 64 if is_coarse else 32, smoothed=True)


def _usual_dtype(specs: WeightSpecs) -> torch.dtype:
    num_weights: Counter[torch.dtype] = Counter()
    for spec in specs.values():
        if spec.dtype is not None:
            num_weights[spec.dtype] += math.prod(spec.shape)
    return num_weights.most_common(1)[0][0]


def _kind(quant_config: QuantConfig | None) -> str | None:
    return None if quant_config is None else quant_config.kind


def specs_on(device: torch.device, stored: WeightSpecs, options: LoadOptions) -> dict[str, WeightSpec]:
    """Describe each weight as it would be loaded on this device, with `precision` and `quantize` applied."""
    usual = _usual_dtype(stored)
    own_dtypes = {spec.dtype for spec in stored.values()}
    dtypes = {own: weight_dtype(own or usual, device, usual=usual, precision=options.precision) for own in own_dtypes}
    is_prequantised = any(spec.is_prequantised for spec in stored.values())
    specs = {}
    for name, spec in stored.items():
        wanted = quant_config_for(spec.shape, spec.role, options.quantize)
        if is_prequantised and options.quantize and _kind(wanted) != _kind(spec.quant_config):
            raise LitgenError(f"These weights are quantised already, so leave out quantize={options.quantize}.")
        dtype = torch.float32 if spec.role & Role.FLOAT32 else dtypes[spec.dtype]
        specs[name] = replace(spec, dtype=dtype, quant_config=spec.quant_config or wanted, device=device)
    return specs
