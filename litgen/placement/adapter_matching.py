"""Match a PEFT adapter's tensors to a model's modules, accounting for every one."""

import os
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from litgen.checkpoints.peft import PeftAdapter
from litgen.checkpoints.saved import MERGED, open_saved
from litgen.errors import LitgenError
from litgen.model import GPT
from litgen.model.decoder import Decoder
from litgen.model.families import FAMILIES, family_of, is_native
from litgen.model.families.family import Family
from litgen.model.modules import Adaptable, Embedding
from litgen.ops.low_rank import Update
from litgen.options import AdapterOptions
from litgen.placement.forms import EMBEDDING, HEAD, Form, own_weights
from litgen.placement.matching import Piece, shortener, some, spellings
from litgen.source import Source


@dataclass
class Adapter:
    """What an adapter changes, on the host and in our layout."""

    checkpoint: str  # by which another process finds it
    updates: dict[str, Update] = field(default_factory=dict)  # by module
    replacements: dict[str, list[tuple[int, Tensor]]] = field(default_factory=dict)  # by weight: rows, from an index on

    @property
    def modules(self) -> set[str]:
        return {*self.updates, *(name.rpartition(".")[0] for name in self.replacements)}

    def forms(self, model: GPT, label: str) -> dict[str, Form]:
        """What it takes beside the model, under names that tell the planner which block holds each."""
        sizes = {name: update.down.numel() + update.up.numel() for name, update in self.updates.items()}
        sizes |= {name: own_weights(model, tied=True)[name].shape.numel() for name in self.replacements}
        return {f"{name}.{label}": Form((size,), torch.float32) for name, size in sizes.items()}


class _Reader:
    def __init__(self, model: GPT, peft: PeftAdapter, family: Family) -> None:
        self._model, self._peft, self._family, self._short = model, peft, family, shortener(family)
        self._tensors = {self._short(name): (name, tensor) for name, tensor in peft.tensors().items()}
        self._targets = [f".{self._short(target)}" for target in peft.targets_in_every_block()]
        self.adapter, self._unused, self._missing = Adapter(str(peft.source.address[0])), set(self._tensors), set[str]()

    def _refuse(self, problem: str) -> LitgenError:
        return LitgenError(f"The adapter {self._peft.name} {problem}. Is it for another base model?")

    def _take(self, name: str, shape: tuple[int, ...]) -> Tensor:
        if name not in self._tensors:
            raise self._refuse(f"lacks {name}")
        tensor = self._tensors[name][1]
        if tensor.shape != shape or not tensor.is_float:
            raise self._refuse(f"has {tensor.name} of shape {tensor.shape}, where floats of shape {shape} are needed")
        self._unused.discard(name)
        if not (values := tensor.read().to(torch.float32, copy=True)).isfinite().all():
            raise LitgenError(f"{tensor.name} in the adapter {self._peft.name} has values that are not numbers.")
        return values

    def _update(self, piece: Piece, start: int, shape: tuple[int, ...], looks_up: bool) -> Update | None:
        module = piece.name.removesuffix(".weight")
        first, second = (f"{module}.lora_embedding_{x}" if looks_up else f"{module}.lora_{x}.weight" for x in "AB")
        if first not in self._tensors:
            if f".{module}".endswith(tuple(self._targets)) and piece.name not in self._tensors:
                self._missing.add(module)
            return None
        full_name = self._tensors[first][0].rpartition(".lora_")[0]
        rank, rows = self._peft.rank(full_name), slice(None) if piece.rows is None else torch.from_numpy(piece.rows)
        down = self._take(first, (rank, piece.size if looks_up else shape[1]))
        up = self._take(second, (shape[1] if looks_up else piece.size, rank)).T * self._peft.scale(full_name)
        if looks_up:
            return Update(down[:, rows], up)
        return Update(down, F.pad(up[:, rows], (start, shape[0] - start - piece.taken)))

    def _replacement(self, name: str, piece: Piece, start: int, shape: tuple[int, ...], transposed: bool) -> None:
        module, _, kind = piece.name.rpartition(".")
        for key in filter(self._tensors.__contains__, (piece.name, f"{module}.base_layer.{kind}")):
            values = self._take(key, shape[::-1]).T if transposed else self._take(key, (piece.size, *shape[1:]))
            values = values if piece.rows is None else values[torch.from_numpy(piece.rows)]
            # PEFT writes a base layer into the model's own tensor, and so into both ends of a tied one.
            is_shared = key != piece.name and name in (EMBEDDING, HEAD) and self._model.is_tied
            for changed in (EMBEDDING, HEAD) if is_shared else (name,):
                self.adapter.replacements.setdefault(changed, []).append((start, values))

    def read(self) -> Adapter:
        for name, weight in own_weights(self._model, tied=True).items():
            path, shape, updates = name.rpartition(".")[0], tuple(weight.shape), []
            module = self._model.get_submodule(path)
            ways = spellings(name, shape, self._family, self._model.config) if isinstance(module, Adaptable) else []
            for pieces, transposed in ways:
                start = 0
                for piece in pieces:
                    self._replacement(name, piece, start, shape, transposed)
                    if len(shape) == 2:
                        updates.append(self._update(piece, start, shape, isinstance(module, Embedding)))
                    start += piece.taken
            if found := [update for update in updates if update is not None]:
                self.adapter.updates[path] = Update(*map(torch.cat, zip(*found, strict=True)))
        if self._unused:
            raise self._refuse(
                f"has tensors that apply to nothing here: {some(sorted(self._tensors[n][0] for n in self._unused))}"
            )
        if self._missing or not self.adapter.modules:
            raise self._refuse(f"has no tensors for {some(sorted(self._missing)) or 'any module'}")
        return self.adapter


def saved_adapter(source: Source | None) -> Adapter | None:
    """The updates that stayed beside packed weights when a checkpoint was saved."""
    names = source.manifest["weights"] if source and source.manifest else ()
    if source is None or not (paths := [name.removesuffix(MERGED[0]) for name in names if name.endswith(MERGED[0])]):
        return None
    tensors = open_saved(source)
    return Adapter(
        "", {path: Update(*(tensors[path + end].read().float().clone() for end in MERGED)) for path in paths}
    )


def read_adapters(model: Decoder, base: Source | None, options: AdapterOptions) -> dict[str, Adapter]:
    return {name: read_adapter(model, base, checkpoint) for name, checkpoint in (options.adapters or {}).items()}


def read_adapter(model: Decoder, base: Source | None, checkpoint: str | os.PathLike[str]) -> Adapter:
    """`base` is the checkpoint that the model came from, if that is known."""
    if not isinstance(model, GPT):
        raise LitgenError(f"adapters are not supported on the general path, which {type(model.module).__name__} takes.")
    peft = PeftAdapter(checkpoint)
    if peft.settings.get("ensure_weight_tying") and model.is_tied:
        raise LitgenError(f"The adapter {peft.name} sets ensure_weight_tying, which is not supported.")
    if base is not None:
        peft.check_base(base)
    is_known = base is not None and not base.is_litgpt and not base.manifest and is_native(base)
    errors: list[Any] = []
    for family in [family_of(base)[0]] if base is not None and is_known else FAMILIES.values():  # names tell the layout
        try:
            return _Reader(model, peft, family).read()
        except LitgenError as error:
            errors.append(error)
    raise min(errors, key=lambda error: "apply to nothing" in str(error))
