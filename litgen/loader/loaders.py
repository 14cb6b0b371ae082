"""Put a model's weights on their devices: from a checkpoint, from where they are, or at random."""

import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any, Protocol

import torch
from torch import Tensor

from litgen.checkpoints.names import is_task_head
from litgen.checkpoints.quant_config import scheme_of
from litgen.checkpoints.quantised import join_quantised
from litgen.errors import LitgenError
from litgen.loader.quantise import Slices, quantise
from litgen.loader.stored import open_checkpoint, stored_dtype
from litgen.loader.weight_mapping import MappedWeight, format_names, match_tensors
from litgen.model import GPT, Config
from litgen.model.weights import HEAD, base_weights, named_weights, set_weight
from litgen.ops.packed import Packed, QuantConfig, Weight
from litgen.ops.transfer import transfer
from litgen.planner.weight_spec import WeightSpec, WeightSpecs, block_of, form_of
from litgen.source import Source

Homes = dict[str, tuple[WeightSpec, torch.device]]
_FREE_FIELDS = ("name", "block_size", "vocab_size", "padding_multiple", "tie_embeddings")
_SLICE = 1 << 22  # weights


class ModelLoader(Protocol):
    def forms(self) -> WeightSpecs:
        """The weights as they come."""

    def fill(self, homes: Homes) -> None:
        """Give the model its weights."""


@contextmanager
def _new_weights(model: GPT, homes: Homes) -> Iterator[dict[str, Weight]]:
    """Weights to fill. The model gets them only when all are full, and is on the meta device until then."""
    for name, form in {name: form_of(weight) for name, weight in named_weights(model).items()}.items():
        set_weight(model, name, torch.empty(form.shape, dtype=form.dtype, device="meta"))
    if HEAD not in homes:
        model.tie_head()
    # All are mapped before any is written, so that neighbours share huge pages.
    weights = {name: form.blank(device) for name, (form, device) in homes.items()}
    yield weights
    for name, weight in weights.items():
        set_weight(model, name, weight)
    if HEAD not in homes:
        model.tie_head()


def _write(name: str, slices: Slices, target: Weight) -> None:
    if isinstance(target, Packed):
        quantise(name, slices, target)
        return
    for start, rows in slices():
        written = target[start : start + len(rows)].copy_(rows)
        if target.dtype == torch.float16 != rows.dtype and written.isinf().any():
            raise LitgenError(f"{name} has values too large for float16. Use precision bf16-true or 32-true.")


def _read_into(name: str, match: Any, target: Weight) -> None:
    if match.form.quant_config is None:
        _write(name, match.slices, target)
        return
    assert isinstance(target, Packed)
    for start, codes in match.slices():
        target.write(start, codes)
    if target.order is not None:
        target.order.copy_(match.parts[0].order)
    if target.channel_scales is not None:
        target.channel_scales.copy_(match.channel_scales)


def read_weight(name: str, match: Any, form: WeightSpec, device: torch.device) -> Weight:
    _read_into(name, match, weight := form.blank(device))
    return weight


class OpenFileCache:
    """Closes a file once reading moves on to another."""

    _file: Any = None

    def turn_to(self, match: MappedWeight) -> MappedWeight:
        if self._file is not None and self._file.path is not match.parts[0].file.path:
            self._file.close()
        self._file = match.parts[0].file
        return match


class Checkpoint:
    def __init__(
        self, model: GPT, source: Source, matches: Any = None, between_weights: Callable[[], None] = lambda: None
    ) -> None:
        """With `matches`, only those weights are read."""
        self._model, self._source, self._between_weights = model, source, between_weights
        self._scheme = scheme_of(source)
        self._unreported_heads: list[str] = []
        if matches is not None:
            self.matches = matches

    @cached_property
    def matches(self) -> dict[str, MappedWeight]:
        source = self._source
        tied = self._checked_config().tie_embeddings or self._model.config.tie_embeddings
        tensors, family = open_checkpoint(source, self._model.config)
        if self._scheme is not None:
            tensors = join_quantised(tensors, self._scheme, source.name)
        self._unreported_heads = [name for name in tensors if is_task_head(name)]
        resize_vocab = source.vocab_size_override is not None
        return match_tensors(self._model, tensors, family, source.name, tied, resize_vocab=resize_vocab)

    def _checked_config(self) -> Config:
        """A config that was read from this checkpoint may have overrides. Any other must agree with it."""
        ours, theirs = self._model.config, Config.from_checkpoint(self._source)
        pairs = {name: (value, getattr(theirs, name)) for name, value in vars(ours).items() if name not in _FREE_FIELDS}
        if self._source.vocab_size_override is not None:
            del pairs["padded_vocab_size"]
        if ours.name != theirs.name and (odd := [f"{n} {b}, not {a}" for n, (a, b) in pairs.items() if a != b]):
            raise LitgenError(
                f"{theirs.name} has {format_names(odd)}, so its weights do not belong in this model. "
                "Build the model from Config.from_checkpoint, which takes overrides."
            )
        return theirs

    def fetch(self) -> WeightSpecs:
        """Fetch the weights, and return the forms in which they are stored."""
        forms = {name: match.form for name, match in self.matches.items()}
        if self._unreported_heads:
            heads = format_names(self._unreported_heads)
            warnings.warn(f"{self._source.name} has a head for another task, which is not run: {heads}.", stacklevel=2)
            self._unreported_heads = []
        return forms

    def forms(self) -> WeightSpecs:
        """Until the weights are here, a forecast from the config."""
        if self._source.holds_weights():
            return self.fetch()
        dtype, scheme, forms = stored_dtype(self._source), self._scheme, {}
        for name, weight in base_weights(self._model).items():
            shape = tuple(weight.shape)
            forms[name] = WeightSpec(shape, dtype)
            if scheme is not None and len(shape) > 1 and block_of(name) is not None:
                scales = torch.float16 if dtype == torch.float16 and not scheme.block else torch.float32
                forms[name] = WeightSpec(
                    shape, None, QuantConfig(f"int{scheme.bits}", scheme.group or shape[-1], scales)
                )
        return forms

    def fill(self, homes: Homes) -> None:
        with _new_weights(self._model, homes) as weights:
            by_file = sorted(self.matches, key=lambda name: str(self.matches[name].parts[0].file.path))
            files = OpenFileCache()
            for name in by_file:
                self._between_weights()
                _read_into(name, files.turn_to(self.matches[name]), weights[name])


def _noise(shape: tuple[int, ...], device: torch.device) -> Iterator[tuple[int, Tensor]]:
    rows, step = math.prod(shape[:-1]), max(1, _SLICE // shape[-1])
    for start in range(0, rows, step):
        yield start, torch.randn(min(step, rows - start), shape[-1], device=device).mul_(0.02)


class Random:
    def __init__(self, model: GPT) -> None:
        self._model = model

    def forms(self) -> WeightSpecs:
        return {name: form_of(weight) for name, weight in base_weights(self._model).items()}

    def fill(self, homes: Homes) -> None:
        with _new_weights(self._model, homes) as weights:
            for name, weight in weights.items():
                if isinstance(weight, Packed):
                    quantise(name, partial(_noise, weight.shape, weight.device), weight)
                elif weight.dim() > 1:
                    weight.normal_(std=0.02)
                elif name.endswith(".weight"):  # a norm's
                    weight.fill_(1 - self._model.config.norm_offset / 2)


def _slices_on(weight: Tensor, device: torch.device) -> Iterator[tuple[int, Tensor]]:
    step = max(1, _SLICE // weight[0].numel())
    for start in range(0, len(weight), step):
        yield start, transfer(weight.detach()[start : start + step], device)


class Loaded(Random):
    """The weights that the model has."""

    def fill(self, homes: Homes) -> None:
        model = self._model
        for name, (form, device) in homes.items():
            owner, _, attribute = name.rpartition(".")
            weight = getattr(model.get_submodule(owner), attribute)
            if isinstance(weight, Packed):
                weight._apply(partial(transfer, device=device)).to(form.dtype)
            elif (form_of(weight), weight.device) != (form, device):
                moved: Any = form.blank(device)
                _write(
                    name, partial(_slices_on, torch.atleast_1d(weight), device), moved if form.shape else moved[None]
                )
                set_weight(model, name, moved)
                if HEAD not in homes:
                    model.tie_head()
