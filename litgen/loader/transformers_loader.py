"""Weights for a model of transformers'. It loads the tensors itself, since only it knows how they are converted."""

import copy
from collections.abc import Iterator
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from litgen.checkpoints.dtypes import stored_dtype
from litgen.checkpoints.names import is_unused_part, strip_wrapper_prefixes
from litgen.checkpoints.quant_config import is_stale, quantisation_settings
from litgen.checkpoints.tensors import open_tensors
from litgen.errors import LitgenError
from litgen.loader.loaders import Homes
from litgen.loader.weight_mapping import format_names
from litgen.model.transformers_model import TransformersModel
from litgen.model.weights import EMBEDDING, HEAD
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
            raise LitgenError(
                f"quantize is not supported on the general path, which {type(model.module).__name__} takes."
            )
        self._model = model
        self._source = source
        self._precision = options.precision
        if source is not None:
            _quantisation_to_unpack(source)  # refuses other formats before the download

    def _our_name(self, name: str, tensor: Tensor) -> str:
        """As the planner knows them."""
        module, blocks = self._model.module, f"{self._model.prefix}."
        for ours, owner in ((EMBEDDING, module.get_input_embeddings()), (HEAD, module.get_output_embeddings())):
            if tensor is getattr(owner, "weight", None):
                return ours
        return f"transformer.h.{name.removeprefix(blocks)}" if name.startswith(blocks) else f"other.{name}"

    def forms(self) -> WeightSpecs:
        stored = None if self._source is None else stored_dtype(self._source)
        weights = self._model.module.named_parameters()
        return {self._our_name(name, t): WeightSpec(tuple(t.shape), stored or t.dtype) for name, t in weights}

    def _read(self, source: Source, dtype: torch.dtype) -> Any:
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

    def _common_dtype(self, homes: Homes, forms: WeightSpecs) -> torch.dtype:
        """Choose one dtype for all, since nothing converts between blocks.

        It is the weights' own unless the user or a device asks for another. The plan's may only have been a forecast.
        """
        usual: Any = forms[EMBEDDING].dtype
        for name, (_, device) in homes.items():
            own = forms[name].dtype or usual
            if (dtype := weight_dtype(self._precision, own, usual, device)) != own:
                return dtype
        return usual

    def fill(self, homes: Homes) -> None:
        if self._source is not None:
            _download(self._source)
        module = self._model.module
        forms = self.forms()
        dtype = self._common_dtype(homes, forms)
        given = module
        if self._source is not None:
            given = self._read(self._source, dtype)
        elif self._model.root.type == "meta":
            given = type(module)._from_config(module.config, dtype=dtype)
        casts = given is module and dtype != forms[EMBEDDING].dtype
        blocks = {
            name.split(".")[2]: device for name, (_, device) in homes.items() if name.startswith("transformer.h.")
        }
        waiting: dict[int, list[str]] = {}  # the names of each tensor, so that tied ones stay tied
        for name, tensor in _tensors(given):
            waiting.setdefault(id(tensor), []).append(name)
        for names in waiting.values():
            moved: dict[torch.device, Tensor] = {}
            for name in names:
                path, _, attribute = name.rpartition(".")
                index = name.removeprefix(f"{self._model.prefix}.").partition(".")[0]
                device, tensor = blocks.get(index, homes[EMBEDDING][1]), getattr(given.get_submodule(path), attribute)
                if device not in moved:
                    moved[device] = transfer(tensor.detach(), device)
                    if isinstance(tensor, nn.Parameter):
                        moved[device] = nn.Parameter(moved[device].to(dtype if casts else None), tensor.requires_grad)
                for owner in (given, module):  # which frees the host's copy as it goes
                    setattr(owner.get_submodule(path), attribute, moved[device])
        if self._source is not None:
            module.eval()
