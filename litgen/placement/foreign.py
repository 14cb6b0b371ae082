"""Weights for a model of transformers'. It reads its own files, since only it knows how their tensors are converted."""

import copy
from collections.abc import Iterator
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from litgen.errors import LitgenError
from litgen.model.general import General
from litgen.ops.transfer import transfer
from litgen.options import LoadOptions
from litgen.placement.forms import EMBEDDING, HEAD, Form, Forms
from litgen.placement.matching import some
from litgen.placement.stored import stored_dtype
from litgen.placement.weights import Homes
from litgen.source import Source
from litgen.source.remote import Remote

_UNPACKED = ("mxfp4", "fp8")  # transformers can load these as plain weights


def _tensors(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    return chain(module.named_parameters(remove_duplicate=False), module.named_buffers(remove_duplicate=False))


class Foreign:
    def __init__(self, model: General, source: Source | None, options: LoadOptions) -> None:
        if options.quantize is not None:
            raise LitgenError(
                f"quantize is not supported on the general path, which {type(model.module).__name__} takes."
            )
        self._model, self._source = model, source
        self._quantisation = (source.settings("config.json") if source else {}).get("quantization_config")
        if self._quantisation and (method := self._quantisation.get("quant_method")) not in _UNPACKED:
            raise LitgenError(f"Checkpoints that are quantised with {method} are not supported on the general path.")

    def _our_name(self, name: str, tensor: Tensor) -> str:
        """As the planner knows them."""
        module, blocks = self._model.module, f"{self._model.prefix}."
        for ours, owner in ((EMBEDDING, module.get_input_embeddings()), (HEAD, module.get_output_embeddings())):
            if tensor is getattr(owner, "weight", None):
                return ours
        return f"transformer.h.{name.removeprefix(blocks)}" if name.startswith(blocks) else f"other.{name}"

    def forms(self) -> Forms:
        stored = None if self._source is None else stored_dtype(self._source)
        weights = self._model.module.named_parameters()
        return {self._our_name(name, t): Form(tuple(t.shape), stored or t.dtype) for name, t in weights}

    def _read(self, source: Source, dtype: torch.dtype) -> Any:
        config = copy.deepcopy(self._model.module.config)
        if self._quantisation:
            config.quantization_config = self._quantisation | {"dequantize": True}
        if (
            isinstance(source.store, Remote)
            or source.key
            or source.rank_files()
            or source.weight_files()[0].endswith(".tensors")
        ):
            raise LitgenError("The general path reads only Hugging Face files, from a folder or the Hub.")
        first, *_ = source.to_read(source.weight_files())
        config.transformers_weights = first.name if ".safetensors" in first.name else None
        try:
            loaded, report = type(self._model.module).from_pretrained(
                first.parent, config=config, dtype=dtype, output_loading_info=True, weights_only=True
            )
        except Exception as error:  # transformers has no error class of its own
            raise LitgenError(f"transformers cannot load {source.name}: {' '.join(str(error).split())}") from None
        for kind, problem in (("missing_keys", "lacks"), ("unexpected_keys", "has tensors that it has no place for:")):
            if report[kind]:
                raise LitgenError(f"{source.name} {problem} {some(sorted(report[kind]))}.")
        return loaded

    def fill(self, homes: Homes) -> None:
        module, forms = self._model.module, self.forms()
        # One dtype for all, since nothing converts between blocks: the one that a device or the user asks for.
        asked = [form.dtype for name, (form, _) in homes.items() if form.dtype != forms[name].dtype]
        dtype: Any = asked[0] if asked else forms[EMBEDDING].dtype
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
