"""Weights for a model of transformers'. It loads the tensors itself, since only it knows how they are converted."""

import copy
from collections.abc import Callable, Iterator, Mapping
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from litgen.checkpoints.dtypes import stored_dtype
from litgen.checkpoints.names import is_unused_part, strip_wrapper_prefixes
from litgen.checkpoints.quant_config import is_stale, quantisation_settings
from litgen.checkpoints.tensors import open_tensors
from litgen.checkpoints.weight_names import format_names
from litgen.errors import LitgenError
from litgen.model.decoder import Decoder
from litgen.model.transformers_model import TransformersModel
from litgen.model.weights import Role
from litgen.ops.transfer import transfer
from litgen.options import LoadOptions
from litgen.planner.devices import weight_dtype
from litgen.planner.weight_spec import WeightSpec, WeightSpecs
from litgen.source import Source
from litgen.source.remote import Remote

_UNPACKED = ("mxfp4", "fp8")  # transformers can load these as plain weights


def _tensors(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    return chain(module.named_parameters(remove_duplicate=False), module.named_buffers(remove_duplicate=False))


def _quantisation_to_unpack(source: Source) -> dict[str, Any]:
    """Return the settings by which transformers unpacks the weights, or nothing if they are plain."""
    settings = quantisation_settings(source)
    if not settings or is_stale(source, settings):
        return {}
    if (method := settings["quant_method"]) not in _UNPACKED:
        raise LitgenError(f"Checkpoints that are quantised with {method} are not supported on the general path.")
    return settings | {"dequantize": True}


def _download(source: Source) -> None:
    is_tensorized = source.key or source.weight_files()[0].endswith(".tensors")
    if isinstance(source.store, Remote) or source.rank_files() or is_tensorized:
        raise LitgenError("The general path reads only Hugging Face files, from a folder or the Hub.")
    source.to_read(source.weight_files())


def _state_dict(source: Source) -> dict[str, Tensor]:
    """Map the checkpoint's tensors into memory, under the names that the bare model gives them."""
    state: dict[str, Tensor] = {}
    for name, stored in open_tensors(source).items():
        bare_name = strip_wrapper_prefixes(name)
        if bare_name in state:
            raise LitgenError(f"{source.name} holds {bare_name} twice, once under a wrapper's prefix.")
        state[bare_name] = stored.file.tensor(name)
    return state


class TransformersLoader:
    def __init__(self, model: TransformersModel, source: Source | None, options: LoadOptions) -> None:
        if options.quantize is not None:
            model.require_native("quantize")
        self._model = model
        self._source = source
        self._precision = options.precision
        if source is not None:
            _quantisation_to_unpack(source)  # refuses other formats before the download

    def _layer_of(self, name: str) -> int | None:
        blocks = f"{self._model.prefix}."
        return int(name.removeprefix(blocks).partition(".")[0]) if name.startswith(blocks) else None

    def _role_of(self, weight: Tensor) -> Role:
        module = self._model.module
        if weight is module.get_input_embeddings().weight:
            return Role.EMBEDDING
        if weight is getattr(module.get_output_embeddings(), "weight", None):
            return Role.HEAD
        return Role.OTHER

    def weight_specs(self) -> WeightSpecs:
        stored = None if self._source is None else stored_dtype(self._source)
        return {
            name: WeightSpec(
                shape=tuple(weight.shape),
                dtype=stored or weight.dtype,
                layer=self._layer_of(name),
                role=self._role_of(weight),
            )
            for name, weight in self._model.module.named_parameters()
        }

    def download(self) -> None:
        if self._source is not None:
            _download(self._source)

    def load_weights(self, model: Decoder, specs: WeightSpecs, check_health: Callable[[], None]) -> None:
        module = self._model.module
        stored = self.weight_specs()
        usual = next(spec.dtype for spec in stored.values() if spec.role == Role.EMBEDDING)
        assert usual is not None
        dtype = self._common_dtype(specs, stored, usual)
        devices = {spec.layer: spec.device for spec in specs.values() if spec.device is not None}
        if self._source is not None:
            self._move(self._read(self._source, dtype), devices, None)
            module.eval()
        elif self._model.root.type == "meta":
            self._move(type(module)._from_config(module.config, dtype=dtype), devices, None)
        else:
            self._move(module, devices, None if dtype == usual else dtype)

    def _read(self, source: Source, dtype: torch.dtype) -> nn.Module:
        config = copy.deepcopy(self._model.module.config)
        for part in (config, config.get_text_config()):
            vars(part).pop("quantization_config", None)
        if quantisation := _quantisation_to_unpack(source):
            config.quantization_config = quantisation
        state = _state_dict(source)
        try:
            loaded, report = type(self._model.module).from_pretrained(
                None, config=config, state_dict=state, dtype=dtype, output_loading_info=True
            )
        except Exception as error:  # transformers has no error class of its own
            raise LitgenError(f"transformers cannot load {source.name}: {' '.join(str(error).split())}") from None
        if missing := report["missing_keys"]:
            raise LitgenError(f"{source.name} lacks {format_names(sorted(missing))}.")
        if extra := [name for name in report["unexpected_keys"] if not is_unused_part(name)]:
            raise LitgenError(f"{source.name} has tensors that it has no place for: {format_names(sorted(extra))}.")
        for name, weight in loaded.named_parameters():  # PyTorch's attention can turn a NaN into ordinary numbers
            if weight.numel() and weight.is_floating_point() and weight.detach().amax().isnan():
                raise LitgenError(f"{name} in {source.name} has values that are not numbers.")
        return loaded

    def _common_dtype(self, specs: WeightSpecs, stored: WeightSpecs, usual: torch.dtype) -> torch.dtype:
        """Choose one dtype, since nothing converts between blocks: the weights' own, unless another is needed."""
        for name, spec in specs.items():
            assert spec.device is not None
            own = stored[name].dtype or usual
            dtype = weight_dtype(own, spec.device, usual=usual, precision=self._precision)
            if dtype != own:
                return dtype
        return usual

    def _move(self, loaded: nn.Module, devices: Mapping[int | None, torch.device], dtype: torch.dtype | None) -> None:
        """Give the model the tensors of `loaded`, each on its layer's device, and cast its parameters to `dtype`."""
        names_by_tensor: dict[int, list[str]] = {}  # so that tied weights stay tied
        for name, tensor in _tensors(loaded):
            names_by_tensor.setdefault(id(tensor), []).append(name)
        for names in names_by_tensor.values():
            moved: dict[torch.device, Tensor] = {}
            for name in names:
                path, _, attribute = name.rpartition(".")
                device = devices.get(self._layer_of(name), devices[None])
                tensor = getattr(loaded.get_submodule(path), attribute)
                if device not in moved:
                    moved[device] = transfer(tensor.detach(), device)
                    if isinstance(tensor, nn.Parameter):
                        moved[device] = nn.Parameter(moved[device].to(dtype), tensor.requires_grad)
                for owner in (loaded, self._model.module):  # which frees the host's copy as it goes
                    setattr(owner.get_submodule(path), attribute, moved[device])
