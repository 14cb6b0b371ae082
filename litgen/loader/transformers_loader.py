"""Weights for a model of transformers'.

Matrices stream straight to their devices, plain or packed. transformers loads the rest, which is small, since only it
knows how those tensors are converted and how its buffers are computed.
"""

import copy
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property, partial

import torch
from torch import Tensor, nn

from litgen.checkpoints.dtypes import stored_dtype
from litgen.checkpoints.files import StoredTensor
from litgen.checkpoints.names import is_unused_part, strip_wrapper_prefixes
from litgen.checkpoints.quant_config import Scheme, is_stale, quantisation_settings, scheme_of
from litgen.checkpoints.quantised import StoredQuantized, dequantised, join_quantised
from litgen.checkpoints.tensors import open_tensors
from litgen.checkpoints.weight_names import format_names
from litgen.errors import LitgenError
from litgen.loader.loaders import chunks_on, forecast_specs
from litgen.loader.transformers_mapping import map_matrices, matrix_shape
from litgen.loader.weight_mapping import MappedWeight, Stored, is_filler_bias
from litgen.loader.weight_writer import write_floats, write_mapped
from litgen.model.decoder import Decoder
from litgen.model.families.deepseek_v3 import count_draft_blocks
from litgen.model.packed_tensor import PackedTensor
from litgen.model.transformers_model import TransformersModel
from litgen.model.transformers_weights import get_tensor, is_weight, names_by_tensor, role_of, set_tensor
from litgen.model.weights import Role
from litgen.ops.packed import Packed, Weight
from litgen.ops.transfer import transfer
from litgen.options import LoadOptions
from litgen.planner.devices import weight_dtype
from litgen.planner.weight_spec import WeightSpec, WeightSpecs
from litgen.source import Settings, Source
from litgen.source.remote import Remote


def _quantisation_to_unpack(source: Source) -> Settings:
    """Return the settings by which transformers unpacks MXFP4 experts, which it holds transposed, or else nothing."""
    settings = quantisation_settings(source)
    if settings.get("quant_method") != "mxfp4" or is_stale(source, settings):
        return {}
    return settings | {"dequantize": True}


def _download(source: Source) -> None:
    is_tensorized = source.key or source.weight_files()[0].endswith(".tensors")
    if isinstance(source.store, Remote) or source.rank_files() or is_tensorized:
        raise LitgenError("The general path reads only Hugging Face files, from a folder or the Hub.")
    source.to_read(source.weight_files())


def _open_checkpoint(source: Source, scheme: Scheme | None) -> dict[str, Stored]:
    """Return the checkpoint's tensors, under the names that the bare model gives them."""
    plain = open_tensors(source)
    stored = plain if scheme is None else join_quantised(plain, scheme, source.name)
    tensors: dict[str, Stored] = {}
    for name, tensor in stored.items():
        bare_name = strip_wrapper_prefixes(name)
        if bare_name in tensors:
            raise LitgenError(f"{source.name} holds {bare_name} twice, once under a wrapper's prefix.")
        tensors[bare_name] = tensor
    return tensors


def _read_whole(stored: Stored, dtype: torch.dtype) -> Tensor:
    if isinstance(stored, StoredQuantized):
        return dequantised(stored, dtype).read()
    assert isinstance(stored, StoredTensor)
    return stored.file.tensor(stored.name)


def _check_numbers(name: str, weight: Tensor, where: str) -> None:
    """Refuse a NaN, which PyTorch's attention can turn into ordinary numbers."""
    if weight.numel() and weight.is_floating_point() and weight.detach().amax().isnan():
        raise LitgenError(f"{name} in {where} has values that are not numbers.")


def _as_tensor(weight: Weight, original: Tensor) -> Tensor:
    """Wrap a matrix as transformers' module expects to find it."""
    if isinstance(weight, Packed):
        return PackedTensor(weight, original.shape)
    return nn.Parameter(weight.view(original.shape), original.requires_grad)


class TransformersLoader:
    """Loads a checkpoint into a model of transformers', or else moves, casts and quantises the weights that it has."""

    def __init__(self, model: TransformersModel, source: Source | None, options: LoadOptions) -> None:
        self._model = model
        self._source = source
        self._precision = options.precision
        self._is_downloaded = False
        self._scheme = None
        if source is not None and not _quantisation_to_unpack(source):
            self._scheme = scheme_of(source)  # refuses other formats before the download

    @cached_property
    def _tensors(self) -> dict[str, Stored]:
        assert self._source is not None
        return _open_checkpoint(self._source, self._scheme)

    @cached_property
    def _contents(self) -> tuple[dict[str, MappedWeight], dict[str, Stored]]:
        """The matrices that stream, by the weight's name, and the other tensors, by their own."""
        return map_matrices(self._model.module, self._tensors)

    def _layer_of(self, name: str) -> int | None:
        blocks = f"{self._model.prefix}."
        return int(name.removeprefix(blocks).partition(".")[0]) if name.startswith(blocks) else None

    def _own_specs(self) -> dict[str, WeightSpec]:
        """Describe the weights as the model has them. A tied one goes by its first name."""
        module = self._model.module
        specs = {}
        for name, *_ in names_by_tensor(module):
            weight = get_tensor(module, name)
            if is_weight(weight):
                role = role_of(module, name)
                spec = WeightSpec(shape=matrix_shape(weight), dtype=None, layer=self._layer_of(name), role=role)
                quant_config = weight.packed.quant_config if isinstance(weight, PackedTensor) else None
                specs[name] = spec.stored_as(weight.dtype, quant_config)
        return specs

    def weight_specs(self) -> WeightSpecs:
        specs = self._own_specs()
        if self._source is None:
            return specs
        dtype = stored_dtype(self._source)
        if not self._is_downloaded and not self._source.holds_weights():
            return forecast_specs(specs, dtype, self._scheme)
        streamed, _ = self._contents
        packed = {name: mapped.quantised.quant_config for name, mapped in streamed.items() if mapped.quantised}
        return {name: spec.stored_as(dtype, packed.get(name)) for name, spec in specs.items()}

    def download(self) -> None:
        if self._source is not None:
            _download(self._source)
        self._is_downloaded = True

    def load_weights(self, model: Decoder, specs: WeightSpecs, check_health: Callable[[], None]) -> None:
        module = self._model.module
        stored = self.weight_specs()
        usual = next(spec.dtype for spec in stored.values() if spec.role == Role.EMBEDDING)
        assert usual is not None
        dtype = self._common_dtype(specs, stored, usual)
        if self._source is not None:
            self._place(self._read_unstreamed(self._source, dtype), specs, self._contents[0], None)
            module.eval()
        elif self._model.root.type == "meta":
            self._place(type(module)._from_config(module.config, dtype=dtype), specs, {}, None)
        else:
            self._place(module, specs, {}, None if dtype == usual else dtype)
        if any(spec.quant_config is not None for spec in specs.values()):
            module.set_experts_implementation("eager")  # which reads one expert at a time

    def _read_unstreamed(self, source: Source, dtype: torch.dtype) -> nn.Module:
        """Have transformers build the model on the host, with placeholders that take no memory for what streams."""
        module = self._model.module
        config = copy.deepcopy(module.config)
        for part in (config, config.get_text_config()):
            vars(part).pop("quantization_config", None)
        if quantisation := _quantisation_to_unpack(source):
            config.quantization_config = quantisation
        streamed, others = self._contents
        state = {name: _read_whole(stored, dtype) for name, stored in others.items()}
        for name in streamed:
            state[name] = torch.zeros((), dtype=dtype, device="cpu").expand(get_tensor(module, name).shape)
        try:
            loaded, report = type(module).from_pretrained(
                None, config=config, state_dict=state, dtype=dtype, output_loading_info=True
            )
        except Exception as error:  # transformers has no error class of its own
            raise LitgenError(f"transformers cannot load {source.name}: {' '.join(str(error).split())}") from None
        if missing := report["missing_keys"]:
            raise LitgenError(f"{source.name} lacks {format_names(sorted(missing))}.")
        drafts = self._draft_prefixes(source)
        extra = [name for name in report["unexpected_keys"] if not (is_unused_part(name) or name.startswith(drafts))]
        if extra := [name for name in extra if not is_filler_bias(name, self._tensors)]:
            raise LitgenError(f"{source.name} has tensors that it has no place for: {format_names(sorted(extra))}.")
        return loaded

    def _draft_prefixes(self, source: Source) -> tuple[str, ...]:
        """Name the blocks for multi-token prediction, which transformers passes over only at published depths."""
        settings = source.settings("config.json")
        count = count_draft_blocks(settings.get("text_config") or settings)
        return tuple(f"{self._model.prefix}.{len(self._model.blocks) + index}." for index in range(count))

    def _common_dtype(self, specs: WeightSpecs, stored: WeightSpecs, usual: torch.dtype) -> torch.dtype:
        """Choose one dtype, since nothing converts between blocks: the weights' own, unless another is needed."""
        for name, spec in specs.items():
            assert spec.device is not None
            own = stored[name].dtype or usual
            dtype = weight_dtype(own, spec.device, usual=usual, precision=self._precision)
            if dtype != own:
                return dtype
        return usual

    def _place(
        self, loaded: nn.Module, specs: WeightSpecs, streamed: Mapping[str, MappedWeight], dtype: torch.dtype | None
    ) -> None:
        """Give the model the tensors of `loaded`, each on its layer's device, and cast its weights to `dtype`."""
        devices = {spec.layer: spec.device for spec in specs.values() if spec.device is not None}
        spec_names = {name: names[0] for names in names_by_tensor(self._model.module) for name in names}
        for names in names_by_tensor(loaded):
            tensor = get_tensor(loaded, names[0])
            spec_name = spec_names.get(names[0], names[0])
            placed: dict[torch.device, Tensor] = {}  # so that tied weights stay tied
            for name in names:
                device = devices.get(self._layer_of(name), devices[None])
                if device not in placed and is_weight(tensor):
                    spec = replace(specs[spec_name], device=device, dtype=dtype or tensor.dtype)
                    placed[device] = self._place_weight(name, tensor, spec, streamed.get(spec_name))
                elif device not in placed:
                    placed[device] = transfer(tensor, device)
                for owner in (loaded, self._model.module):  # which frees the host's copy as it goes
                    set_tensor(owner, name, placed[device])

    def _place_weight(self, name: str, tensor: Tensor, spec: WeightSpec, mapped: MappedWeight | None) -> Tensor:
        assert spec.device is not None
        weight: Weight
        if mapped is not None:
            weight = spec.allocate()
            write_mapped(name, mapped, spec, weight)
            for part in mapped.parts:
                part.file.close()  # which frees its mapped pages
        elif isinstance(tensor, PackedTensor):
            weight = tensor.packed._apply(partial(transfer, device=spec.device)).to(spec.dtype)
        elif spec.quant_config is not None:
            weight = spec.allocate()
            write_floats(name, partial(chunks_on, tensor.flatten(0, -2), spec.device), spec, weight)
        else:
            weight = transfer(tensor.detach(), spec.device).to(spec.dtype)
        if self._source is not None and isinstance(weight, Tensor):
            _check_numbers(name, weight, self._source.name)
        return _as_tensor(weight, tensor)
