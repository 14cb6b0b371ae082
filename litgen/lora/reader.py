"""Match a PEFT adapter's tensors to a model's modules, accounting for every one."""

import os
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from litgen.checkpoints.files import StoredTensor
from litgen.checkpoints.format_names import our_name
from litgen.checkpoints.names import is_unused_part
from litgen.checkpoints.native import MERGED, open_saved
from litgen.checkpoints.peft import PeftAdapter
from litgen.checkpoints.weight_names import (
    SourceSlice,
    candidate_names,
    count_unlisted,
    format_names,
    prefix_stripper,
    unused_prefixes,
)
from litgen.errors import LitgenError
from litgen.model import GPT
from litgen.model.decoder import Decoder
from litgen.model.families import FAMILIES, family_of, is_native
from litgen.model.families.family import Family
from litgen.model.modules import Embedding, LoRALayer
from litgen.model.weights import EMBEDDING, HEAD, base_weights
from litgen.ops.lora import LoRAWeights
from litgen.source import Source

_VOCABULARY_MODULES = ("transformer.wte", "lm_head")
# Where PEFT's wrappers keep a whole weight: a copy that was trained, or the base model's own tensor.
_OWN_COPY = ("", ".modules_to_save")
_BASE_COPY = (".base_layer", ".original_module", ".token_adapter.base_layer")

Replacement = list[tuple[int, Tensor]]  # rows of a weight, each run with the index of its first


@dataclass
class Adapter:
    """What an adapter changes, on the host and in our layout."""

    source: Source | None  # `None` if it was saved within a checkpoint
    updates: dict[str, LoRAWeights] = field(default_factory=dict)  # by module
    replacements: dict[str, Replacement] = field(default_factory=dict)  # by weight
    vocab_size: int | None = None  # if it has fewer tokens than the model

    @property
    def modules(self) -> set[str]:
        """The paths of the modules that it changes."""
        return {*self.updates, *(name.rpartition(".")[0] for name in self.replacements)}


class _Target(NamedTuple):
    """The rows of one of our weights that one tensor of the base checkpoint holds, as Q does of the fused QKV."""

    name: str  # of our weight
    shape: tuple[int, ...]  # of all of our weight
    start: int  # our first row
    stored: SourceSlice
    is_transposed: bool


class _Reader:
    """Reads an adapter on the assumption that it has the tensor names of one family."""

    def __init__(self, model: GPT, peft: PeftAdapter, family: Family, never_run: tuple[str, ...] = ()) -> None:
        self._model = model
        self._peft = peft
        self._family = family
        self._never_run = never_run  # prefixes of modules that the base model stores and does not use
        shorten = prefix_stripper(family)
        tensors = peft.tensors()
        self._full_names = {shorten(name): name for name in tensors}
        self._tensors = {key: tensors[name] for key, name in self._full_names.items()}
        self._required_suffixes = tuple(f".{shorten(target)}" for target in peft.targets_in_every_block())
        self._unused = set(self._tensors)
        self._missing: set[str] = set()
        self._vocab_modules = {name: self._stored_modules(name) for name in (EMBEDDING, HEAD)}
        self.adapter = Adapter(peft.source)

    def _stored_modules(self, name: str) -> list[str]:
        """List what the family calls the module of the embedding or the head."""
        shape = tuple(base_weights(self._model, with_tied_head=True)[name].shape)
        candidates = candidate_names(name, shape, self._family, self._model.config)
        return [candidate.slices[0].name.removesuffix(".weight") for candidate in candidates]

    def vocab_size(self) -> int | None:
        """Return the rows of the embedding or head that the adapter saved, if it saved either."""
        for module in (*self._vocab_modules[EMBEDDING], *self._vocab_modules[HEAD]):
            for key in self._saved_forms(module, "weight"):
                return self._tensors[key].shape[0]
        return None

    def _saved_forms(self, module: str, kind: str) -> list[str]:
        """List the adapter's whole copies of a weight, the one that its forward pass uses first."""
        keys = (f"{module}{wrapper}.{kind}" for wrapper in (*_OWN_COPY, *_BASE_COPY))
        return [key for key in keys if key in self._tensors]

    def _refuse(self, problem: str) -> LitgenError:
        return LitgenError(f"The adapter {self._peft.name} {problem}. Is it for another base model?")

    def _take(self, name: str, shape: tuple[int, ...]) -> Tensor:
        """Read a tensor as float32, check it, and mark it as used."""
        if name not in self._tensors:
            raise self._refuse(f"lacks {name}")
        tensor = self._tensors[name]
        if tensor.shape != shape or not tensor.is_float:
            raise self._refuse(f"has {tensor.name} of shape {tensor.shape}, where floats of shape {shape} are needed")
        self._unused.discard(name)
        values = tensor.read().to(torch.float32, copy=True)
        if not values.isfinite().all():
            raise LitgenError(f"{tensor.name} in the adapter {self._peft.name} has values that are not numbers.")
        return values

    def _read_lora(self, target: _Target, is_embedding: bool) -> LoRAWeights | None:
        """Read A and B for some rows of a weight, scaled and padded into an update of the whole weight."""
        stored = target.stored
        module = stored.name.removesuffix(".weight")
        template = "{}.lora_embedding_{}" if is_embedding else "{}.lora_{}.weight"
        key_a = template.format(module, "A")
        key_b = template.format(module, "B")
        if key_a not in self._tensors:
            if f".{module}".endswith(self._required_suffixes) and stored.name not in self._tensors:
                self._missing.add(module)
            return None

        full_name = self._full_names[key_a].rpartition(".lora_")[0]
        rank = self._peft.rank(full_name)
        scale = self._peft.scale(full_name)
        num_rows, num_columns = target.shape
        our_rows = slice(None) if stored.rows is None else torch.from_numpy(stored.rows)
        if is_embedding:
            down = self._take(key_a, (rank, stored.num_stored_rows))
            up = self._take(key_b, (num_columns, rank)).T * scale
            return LoRAWeights(down[:, our_rows], up)
        down = self._take(key_a, (rank, num_columns))
        up = self._take(key_b, (stored.num_stored_rows, rank)).T * scale
        padding = (target.start, num_rows - target.start - stored.num_rows)
        return LoRAWeights(down, F.pad(up[:, our_rows], padding))

    def _read_replacement(self, target: _Target) -> None:
        """Read a weight that the adapter saved whole, if it did."""
        stored = target.stored
        module, _, kind = stored.name.rpartition(".")
        keys = self._saved_forms(module, kind)
        if not keys:
            return
        self._unused.difference_update(keys)
        if target.is_transposed:
            values = self._take(keys[0], target.shape[::-1]).T
        else:
            values = self._take(keys[0], (stored.num_stored_rows, *target.shape[1:]))
        if stored.rows is not None:
            values = values[torch.from_numpy(stored.rows)]
        self.adapter.replacements.setdefault(target.name, []).append((target.start, values))

    def _targets(self, name: str, shape: tuple[int, ...]) -> Iterator[_Target]:
        for candidate in candidate_names(name, shape, self._family, self._model.config):
            start = 0
            for stored in candidate.slices:
                yield _Target(name, shape, start, stored, candidate.is_transposed)
                start += stored.num_rows

    def _read_weight(self, name: str, shape: tuple[int, ...], is_embedding: bool) -> None:
        """Read all that the adapter has for one of our weights. Updates of its parts are stacked along their rank."""
        updates = []
        for target in self._targets(name, shape):
            self._read_replacement(target)
            update = self._read_lora(target, is_embedding) if len(shape) == 2 else None
            if update is not None:
                updates.append(update)
        if updates:
            down = torch.cat([update.down for update in updates])
            up = torch.cat([update.up for update in updates])
            self.adapter.updates[name.rpartition(".")[0]] = LoRAWeights(down, up)

    def _share_tied_weight(self, shape: tuple[int, ...]) -> None:
        """Give a tied head what was saved for the embedding, and the reverse, unless that was trained as a copy."""
        replacements = self.adapter.replacements
        for saved, other in ((EMBEDDING, HEAD), (HEAD, EMBEDDING)):
            if other in replacements:
                continue
            for module in self._vocab_modules[saved]:
                for key in self._saved_forms(module, "weight"):
                    wrapper = key.removeprefix(module).removesuffix(".weight")
                    full_name = self._full_names[key].removesuffix(f"{wrapper}.weight")
                    if wrapper in _BASE_COPY or not self._peft.has_own_copy(full_name):
                        replacements.setdefault(other, [(0, self._take(key, shape))])

    def _trained_tokens(self, name: str, shape: tuple[int, ...]) -> list[tuple[int, Tensor]]:
        """Read the single rows of the embedding or head that `trainable_token_indices` trained."""
        for module in self._vocab_modules[name]:
            key = f"{module}.token_adapter.trainable_tokens_delta"
            if key in self._tensors:
                indices = self._peft.trained_tokens(self._full_names[key].rpartition(".token_adapter")[0])
                if not all(0 <= index < shape[0] for index in indices):
                    raise self._refuse(f"trained token {max(indices)}, in a vocabulary of {shape[0]}")
                rows = self._take(key, (len(indices), shape[1]))
                return list(zip(indices, rows.split(1), strict=True))
        return []

    def _read_vocab_rows(self, shape: tuple[int, ...]) -> None:
        """Read trained rows of the embedding and the head, which a tied model shares between them."""
        tokens = {name: self._trained_tokens(name, shape) for name in (EMBEDDING, HEAD)}
        if self._model.is_tied:
            self._share_tied_weight(shape)
            tokens[HEAD] = tokens[HEAD] or tokens[EMBEDDING]
        for name, rows in tokens.items():
            if rows:
                self.adapter.replacements.setdefault(name, []).extend(rows)

    def read(self, vocab_size: int) -> Adapter:
        """Read the adapter, which was trained with `vocab_size` rows in its embedding and head."""
        weights = base_weights(self._model, with_tied_head=True)
        for name, weight in weights.items():
            path = name.rpartition(".")[0]
            module = self._model.get_submodule(path)
            if not isinstance(module, LoRALayer):
                continue
            shape = tuple(weight.shape)
            if path in _VOCABULARY_MODULES:
                shape = (vocab_size, *shape[1:])
            self._read_weight(name, shape, isinstance(module, Embedding))
        self._read_vocab_rows((vocab_size, weights[EMBEDDING].shape[1]))
        self._check_complete()
        return self.adapter

    def _check_complete(self) -> None:
        """Refuse an adapter that has a tensor left over, or lacks one that its config promises."""
        unused = sorted(self._full_names[name] for name in self._unused)
        suspects = sorted(self._full_names[name] for name in self._unused if not name.startswith(self._never_run))
        unexplained = [name for name in suspects if not is_unused_part(name)]
        if unexplained:
            raise self._refuse(f"has tensors that apply to nothing here: {format_names(unexplained)}")
        if self._missing or not self.adapter.modules:
            raise self._refuse(f"has no tensors for {format_names(sorted(self._missing)) or 'any module'}")
        if unused:
            warnings.warn(
                f"The adapter {self._peft.name} has tensors for parts that are not run: {format_names(unused)}.",
                stacklevel=2,
            )


def _pad_vocabulary(adapter: Adapter, vocab_size: int, model_rows: int) -> None:
    """Fit an adapter that cut the vocabulary short to a model that keeps all its rows, for other requests."""
    padding = (0, model_rows - vocab_size)
    if update := adapter.updates.get("transformer.wte"):
        adapter.updates["transformer.wte"] = LoRAWeights(F.pad(update.down, padding), update.up)
    if update := adapter.updates.get("lm_head"):
        adapter.updates["lm_head"] = LoRAWeights(update.down, F.pad(update.up, padding))
    adapter.vocab_size = vocab_size


def saved_adapter(source: Source | None) -> Adapter | None:
    """Read the updates that stayed beside packed weights when a checkpoint was saved, if there are any."""
    if source is None or not source.manifest:
        return None
    down_suffix = MERGED[0]
    names = map(our_name, source.manifest["weights"])
    paths = [name.removesuffix(down_suffix) for name in names if name.endswith(down_suffix)]
    if not paths:
        return None
    tensors = {name: tensor for name, tensor in open_saved(source).items() if isinstance(tensor, StoredTensor)}
    updates = {}
    for path in paths:
        down, up = (tensors[path + ending].read().float().clone() for ending in MERGED)
        updates[path] = LoRAWeights(down, up)
    return Adapter(None, updates)


def _readers(model: Decoder, base: Source | None, source: Source) -> Iterator[_Reader]:
    """Yield a reader for the base's family, or if that is unknown for each family that the model could be of."""
    gpt = model.require_native("adapters")
    peft = PeftAdapter(source)
    if base is not None:
        peft.check_base(base)
        if not base.is_litgpt and not base.manifest and is_native(base):
            family, settings = family_of(base)
            yield _Reader(gpt, peft, family, unused_prefixes(family, settings))
            return
    # One stored name can mean different modules in two families, so a family must have names for all the model's.
    names = list(base_weights(gpt))
    num_unlisted = [count_unlisted(names, family) for family in FAMILIES.values()]
    for family, count in zip(FAMILIES.values(), num_unlisted, strict=True):
        if count == min(num_unlisted):
            yield _Reader(gpt, peft, family)


def trained_vocab_size(model: Decoder, base: Source, source: Source) -> int | None:
    """Return the rows that the embedding had in training, if the adapter shows them."""
    for reader in _readers(model, base, source):
        if vocab_size := reader.vocab_size():
            return vocab_size
    return None


def read_adapter(model: Decoder, base: Source | None, checkpoint: str | os.PathLike[str] | Source) -> Adapter:
    """Read a PEFT adapter for `model`. `base` is the checkpoint that the model came from, if that is known."""
    source = checkpoint if isinstance(checkpoint, Source) else Source(checkpoint)
    model_rows = model.config.padded_vocab_size
    errors = []
    for reader in _readers(model, base, source):
        vocab_size = reader.vocab_size() or model_rows
        if vocab_size > model_rows:
            raise LitgenError(
                f"The adapter {source.name} grew the vocabulary from {model_rows} to {vocab_size} tokens, so it cannot "
                "share the base model with other requests. Give it as the checkpoint, or as merge_adapter."
            )
        try:
            adapter = reader.read(vocab_size)
        except LitgenError as error:
            errors.append(error)
            continue
        if vocab_size < model_rows:
            _pad_vocabulary(adapter, vocab_size, model_rows)
        return adapter
    # A family whose names do not match at all has the least to say.
    raise min(errors, key=lambda error: "apply to nothing" in str(error))
