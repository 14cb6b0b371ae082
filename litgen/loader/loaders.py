"""Give a `GPT` its weights: from a checkpoint, from where they are, or at random."""

import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from litgen.checkpoints.dtypes import stored_dtype
from litgen.checkpoints.files import TensorFile
from litgen.checkpoints.names import is_task_head
from litgen.checkpoints.quant_config import Scheme, scheme_of
from litgen.checkpoints.weight_names import format_names
from litgen.errors import LitgenError
from litgen.loader.stored import open_checkpoint
from litgen.loader.weight_mapping import WEIGHTS_PER_CHUNK, MappedWeight, map_weights
from litgen.loader.weight_writer import write_floats, write_mapped
from litgen.model import GPT, Config
from litgen.model.decoder import Decoder
from litgen.model.tensor_parallel import REPLICATED
from litgen.model.weights import EMBEDDING, HEAD, Role, get_weight, named_weights, set_weight
from litgen.ops.packed import Packed, Weight
from litgen.ops.transfer import transfer
from litgen.planner.weight_spec import WeightSpec, WeightSpecs, weight_specs_of
from litgen.source import Source

_MAY_DIFFER = ("name", "block_size", "vocab_size", "padding_multiple", "tie_embeddings")  # from a checkpoint's config


class ModelLoader(Protocol):
    def weight_specs(self) -> WeightSpecs:
        """Describe the weights as they are stored. Until they are downloaded, this is a forecast from the config."""

    def download(self) -> None:
        """Fetch the weights, if they are elsewhere."""

    def load_weights(self, model: Decoder, specs: WeightSpecs, check_health: Callable[[], None]) -> None:
        """Give `model` the weights in `specs`, each on its device. `check_health` may raise to end a long load."""


@contextmanager
def _new_weights(model: GPT, specs: WeightSpecs) -> Iterator[dict[str, Weight]]:
    """Yield weights to fill. The model gets them only when all are full, and is on the meta device until then."""
    blanks = {
        name: torch.empty(weight.shape, dtype=weight.dtype, device="meta")
        for name, weight in named_weights(model).items()
    }
    _set_weights(model, blanks, is_tied=HEAD not in specs)
    # All are mapped before any is written, so that neighbours share huge pages.
    weights = {name: spec.allocate() for name, spec in specs.items()}
    yield weights
    _set_weights(model, weights, is_tied=HEAD not in specs)


def _set_weights(model: GPT, weights: dict[str, Weight] | dict[str, Tensor], *, is_tied: bool) -> None:
    for name, weight in weights.items():
        set_weight(model, name, weight)
    if is_tied:
        model.tie_head()


def forecast_specs(specs: WeightSpecs, dtype: torch.dtype, scheme: Scheme | None) -> WeightSpecs:
    """Guess from a checkpoint's config how its weights are stored."""
    forecast = {name: spec.stored_as(dtype) for name, spec in specs.items()}
    if scheme is None:
        return forecast
    for name, spec in specs.items():
        if spec.layer is not None and (quant_config := scheme.forecast(spec.role, spec.shape, dtype)):
            forecast[name] = spec.stored_as(None, quant_config)
    return forecast


class CheckpointLoader:
    """Streams a checkpoint's tensors straight to their devices."""

    def __init__(self, model: GPT, source: Source, *, resize_vocab: bool = False) -> None:
        """With `resize_vocab`, the model's embedding and head may have more or fewer rows than the stored ones."""
        self._model = model
        self._source = source
        self._resize_vocab = resize_vocab
        self._scheme = scheme_of(source) if source.gguf is None else None
        self._is_downloaded = False
        self._open_file: TensorFile | None = None

    @cached_property
    def _mapping(self) -> dict[str, MappedWeight]:
        source = self._source
        is_tied = self._checked_config().tie_embeddings or self._model.config.tie_embeddings
        tensors, family = open_checkpoint(source, self._model.config)
        mapping = map_weights(
            self._model, tensors, family, where=source.name, is_tied=is_tied, resize_vocab=self._resize_vocab
        )
        if heads := format_names(filter(is_task_head, tensors)):
            warnings.warn(f"{source.name} has a head for another task, which is not run: {heads}.", stacklevel=2)
        return mapping

    def _checked_config(self) -> Config:
        """Return the checkpoint's config. One that was read from it may have overrides, and any other must agree."""
        ours = self._model.config
        theirs = Config.from_checkpoint(self._source)
        may_differ = (*_MAY_DIFFER, "padded_vocab_size") if self._resize_vocab else _MAY_DIFFER
        differences = [
            f"{name} {getattr(theirs, name)}, not {value}"
            for name, value in vars(ours).items()
            if name not in may_differ and value != getattr(theirs, name)
        ]
        if ours.name != theirs.name and differences:
            raise LitgenError(
                f"{theirs.name} has {format_names(differences)}, so its weights do not belong in this model. "
                "Build the model from Config.from_checkpoint, which takes overrides."
            )
        return theirs

    def download(self) -> None:
        self._mapping  # noqa: B018  # opening the files fetches them
        if self._source.gguf is not None:  # of which opening reads only the headers
            self._source.to_read(self._source.gguf.files)
        self._is_downloaded = True

    def weight_specs(self) -> WeightSpecs:
        specs = weight_specs_of(self._model)
        if not self._is_downloaded and not self._source.holds_weights():
            return forecast_specs(specs, stored_dtype(self._source), self._scheme)
        specs.setdefault(HEAD, replace(specs[EMBEDDING], role=Role.HEAD))  # a stored head may untie it
        return {name: self._as_stored(specs[name], mapped) for name, mapped in self._mapping.items()}

    def _as_stored(self, spec: WeightSpec, mapped: MappedWeight) -> WeightSpec:
        if (quantised := mapped.quantised) is None:
            return spec.stored_as(mapped.dtype)
        return spec.stored_as(quantised.dtype, quantised.quant_config)

    def load_weights(self, model: Decoder, specs: WeightSpecs, check_health: Callable[[], None]) -> None:
        in_file_order = sorted(specs, key=lambda name: str(self._mapping[name].parts[0].file.path))
        with _new_weights(model.require_native("loading"), specs) as weights:
            for name in in_file_order:
                check_health()
                self.read_into(name, specs, weights[name])

    def read_into(self, name: str, specs: WeightSpecs, target: Weight) -> None:
        """Read one weight. A file is closed once reading moves on to another, which frees its mapped pages."""
        mapped = self._mapping[name]
        file = mapped.parts[0].file
        if self._open_file is not None and self._open_file.path is not file.path:
            self._open_file.close()
        self._open_file = file
        write_mapped(name, mapped, specs[name], target)


def _noise(shape: tuple[int, ...], device: torch.device, rows: np.ndarray | None) -> Iterator[tuple[int, Tensor]]:
    num_rows = math.prod(shape[:-1])
    step = max(1, WEIGHTS_PER_CHUNK // shape[-1])
    for start in range(0, num_rows, step):
        yield start, torch.randn(min(step, num_rows - start), shape[-1], device=device).mul_(0.02)


class _LoaderWithoutCheckpoint:
    """Takes the shapes and dtypes of the weights from the model itself."""

    def __init__(self, model: GPT) -> None:
        self._model = model

    def weight_specs(self) -> WeightSpecs:
        return weight_specs_of(self._model)

    def download(self) -> None:
        """Do nothing, since there is nothing to fetch."""


class DummyLoader(_LoaderWithoutCheckpoint):
    """Draws random weights, for timing a shape."""

    def load_weights(self, model: Decoder, specs: WeightSpecs, check_health: Callable[[], None]) -> None:
        with _new_weights(model.require_native("loading"), specs) as weights:
            for name, weight in weights.items():
                if isinstance(weight, Packed):
                    shape = specs[name].local_shape
                    own = replace(specs[name], shape=shape, shard=REPLICATED, quant_config=weight.quant_config)
                    write_floats(name, partial(_noise, shape, weight.device), own, weight)
                elif weight.dim() > 1:
                    weight.normal_(std=0.02)
                elif name.endswith(".weight"):  # a norm's
                    weight.fill_(1 - model.config.norm_offset / 2)


def chunks_on(weight: Tensor, device: torch.device, rows: np.ndarray | None) -> Iterator[tuple[int, Tensor]]:
    step = max(1, WEIGHTS_PER_CHUNK // weight[0].numel())
    for start in range(0, len(weight), step):
        yield start, transfer(weight.detach()[start : start + step], device)


class InPlaceLoader(_LoaderWithoutCheckpoint):
    """Moves, casts or quantises the weights that a model has, one at a time."""

    def load_weights(self, model: Decoder, specs: WeightSpecs, check_health: Callable[[], None]) -> None:
        for name, spec in specs.items():
            assert spec.device is not None
            weight = get_weight(self._model, name)
            if isinstance(weight, Packed):
                weight._apply(partial(transfer, device=spec.device)).to(spec.dtype)
            elif not spec.describes(weight):
                moved = spec.allocate()
                target = torch.atleast_1d(moved) if isinstance(moved, Tensor) else moved
                write_floats(name, partial(chunks_on, torch.atleast_1d(weight), spec.device), spec, target)
                _set_weights(self._model, {name: moved}, is_tied=HEAD not in specs)
