"""The part of a model that one process holds, when there are several."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from litgen.errors import LitgenError
from litgen.loader.loaders import Checkpoint, Random
from litgen.loader.weight_mapping import MappedWeight, SourceSlice
from litgen.lora.apply import merge
from litgen.lora.reader import Adapter
from litgen.model import GPT, Config
from litgen.model.tensor_parallel import REPLICATED, ShardSpec, ShardSpecs, TPGroup, with_prefix
from litgen.ops.lora import LoRAWeights
from litgen.ops.memory import writing_weights
from litgen.ops.packed import BITS, GROUP_ALIGNMENT, QuantizedRows, unpack_words
from litgen.options import LoadOptions
from litgen.planner.weight_spec import WeightSpec, WeightSpecs, block_of, forms_on
from litgen.source import Source


def _columns(values: Tensor, columns: np.ndarray | None) -> Tensor:
    if columns is None:
        return values
    is_run = columns[-1] - columns[0] == len(columns) - 1
    return values[:, columns[0] : columns[-1] + 1] if is_run else values[:, torch.from_numpy(columns)]


def _cut_form(name: str, form: WeightSpec, cut: ShardSpec) -> WeightSpec:
    quant_config = form.quant_config
    if (
        quant_config is not None and cut.columns is not None
    ):  # a cut through a group makes smaller groups, with its scale
        start, end = int(cut.columns[0]), int(cut.columns[-1]) + 1
        is_row = quant_config.group >= form.shape[1]
        group = (
            -(-(end - start) // GROUP_ALIGNMENT) * GROUP_ALIGNMENT if is_row else math.gcd(quant_config.group, start)
        )
        if quant_config.desc_act or group % GROUP_ALIGNMENT:
            how = (
                "with its inputs reordered (desc_act)"
                if quant_config.desc_act
                else f"in groups that a cut at {start} breaks"
            )
            raise LitgenError(f"{name} is quantised {how}, so tensor_parallel cannot cut it. Use processes instead.")
        quant_config = quant_config._replace(group=group)
    return WeightSpec(cut.shape(form.shape), form.dtype, quant_config)


@dataclass(frozen=True)
class _CutMatch:
    """A match that reads only one rank's part."""

    whole: MappedWeight
    cut: ShardSpec
    form: WeightSpec

    @property
    def parts(self) -> list[Any]:
        return self.whole.parts

    @property
    def channel_scales(self) -> Tensor:
        return _columns(self.whole.channel_scales[None], self.cut.columns)[0]

    def slices(self) -> Iterator[tuple[int, Any]]:
        whole, rows, columns = self.whole, self.cut.rows, self.cut.columns
        if rows is not None and not whole.transposed:
            parts, pieces, start = [], [], 0
            for part, piece in zip(whole.parts, whole.pieces, strict=True):
                if len(own := rows[(start <= rows) & (rows < start + piece.taken)] - start):
                    parts.append(part)
                    pieces.append(SourceSlice(piece.name, piece.size, own if piece.rows is None else piece.rows[own]))
                start += piece.taken
            whole, rows = replace(whole, parts=parts, pieces=pieces), None
        for start, values in whole.slices():
            if not isinstance(values, QuantizedRows):
                yield start, _columns(values if rows is None else values[torch.from_numpy(rows)], columns)
            elif columns is None:
                yield start, values
            else:
                assert self.form.quant_config is not None and self.whole.form.quant_config is not None
                groups = torch.from_numpy(
                    columns[:: self.form.quant_config.group] // self.whole.form.quant_config.group
                )
                is_packed, bits = values.codes.dtype == torch.int32, BITS[self.form.quant_config.kind]
                codes = unpack_words(values.codes, bits) if is_packed else values.codes
                yield start, QuantizedRows(_columns(codes, columns), values.scales[:, groups], values.zeros[:, groups])


class ModelShard:
    """A model of which only some blocks, or parts of them, get weights. The rest stay on the meta device."""

    def __init__(self, config: Config, blocks: range, holds_ends: bool, shard: TPGroup) -> None:
        with torch.device("meta"):
            self.whole, self.model = (
                GPT(config),
                GPT(config).eval(),
            )  # checkpoints and adapters are matched to the first
        self.blocks, self._holds_ends = blocks, holds_ends
        self._cuts: ShardSpecs = {}
        for index, block in enumerate(self.model.blocks if shard.ranks > 1 else ()):
            self._cuts |= with_prefix(f"transformer.h.{index}", block.cut(shard))

    def cut_of(self, name: str) -> ShardSpec:
        return self._cuts.get(name, REPLICATED)

    def holds(self, name: str) -> bool:
        block = block_of(name)
        return (self._holds_ends if block is None else block in self.blocks) and not self.cut_of(name).absent

    def forms(self, forms: WeightSpecs) -> dict[str, WeightSpec]:
        return {name: _cut_form(name, form, self.cut_of(name)) for name, form in forms.items()}

    def matches(self, source: Source) -> dict[str, Any]:
        whole = Checkpoint(self.whole, source).matches
        forms = self.forms({name: match.form for name, match in whole.items()})
        return {name: _CutMatch(match, self.cut_of(name), forms[name]) for name, match in whole.items()}

    def final_forms(self, forms: WeightSpecs, options: LoadOptions, device: torch.device) -> dict[str, WeightSpec]:
        final = forms_on(device, forms, options)
        for name, form in final.items():
            # Ranks that each balanced the columns by their own rows could never be put together again.
            if form.quant_config and not forms[name].quant_config and self.cut_of(name).rows is not None:
                final[name] = form._replace(quant_config=form.quant_config._replace(smoothed=False))
        return final

    def adapter(self, adapter: Adapter) -> Adapter:
        own = Adapter(adapter.source, vocab_size=adapter.vocab_size)
        for path, (down, up) in adapter.updates.items():
            if self.holds(f"{path}.weight"):
                cut = self.cut_of(f"{path}.weight")
                own.updates[path] = LoRAWeights(_columns(down, cut.columns), _columns(up, cut.rows))
        for name, pieces in adapter.replacements.items():
            cut = self.cut_of(name)
            for start, values in pieces if self.holds(name) else ():
                if cut.rows is not None:
                    first, end = np.searchsorted(cut.rows, [start, start + len(values)]).tolist()
                    start, values = first, values[torch.from_numpy(cut.rows[first:end] - start)]
                own.replacements.setdefault(name, []).append((start, _columns(values, cut.columns)))
        return own

    def load(
        self, weights: Source | torch.dtype, options: LoadOptions, device: torch.device, merged: Adapter | None,
        between_weights: Callable[[], None] = lambda: None,
    ) -> None:  # fmt: skip
        """From a checkpoint, or at random in this dtype."""
        origin: Checkpoint | Random = Random(self.model)
        if isinstance(weights, Source):
            matches = self.matches(weights)
            forms = {name: match.form for name, match in matches.items()}
            own = {n: m for n, m in matches.items() if self.holds(n)}
            origin = Checkpoint(self.model, weights, own, between_weights)
        else:
            forms = self.forms(
                {name: form._replace(dtype=weights) for name, form in Random(self.whole).forms().items()}
            )
        homes = {
            name: (form, device) for name, form in self.final_forms(forms, options, device).items() if self.holds(name)
        }
        with writing_weights():
            origin.fill(homes)
            for path in (name.removesuffix(".bias") for name, cut in self._cuts.items() if cut.absent):
                self.model.get_submodule(path).register_parameter("bias", None)
            if merged is not None:
                merge(self.model, self.adapter(merged))
