"""The part of a model that one tensor-parallel rank holds."""

from collections.abc import Container
from dataclasses import replace

import numpy as np
import torch

from litgen.errors import LitgenError
from litgen.loader.weight_writer import select_columns
from litgen.lora.reader import Adapter
from litgen.model import GPT
from litgen.model.decoder import Decoder
from litgen.model.tensor_parallel import REPLICATED, ShardSpecs, TPGroup, with_prefix
from litgen.ops.lora import LoRAWeights
from litgen.planner.weight_spec import WeightSpec, WeightSpecs


def _check_can_cut(name: str, spec: WeightSpec) -> None:
    if not spec.is_prequantised or spec.sliced_quant_config is not None:
        return
    assert spec.quant_config is not None and spec.shard.columns is not None
    how = f"in groups that a cut to columns {spec.shard.columns[0]} to {spec.shard.columns[-1]} breaks"
    if spec.quant_config.desc_act:
        how = "with its inputs reordered (desc_act)"
    raise LitgenError(f"{name} is quantised {how}, so tensor_parallel cannot cut it. Use processes instead.")


class ModelShard:
    """With one rank, `model` is the whole model. With more, it is a copy on meta whose layers know their parts."""

    def __init__(self, whole: Decoder, tp_group: TPGroup) -> None:
        self.model = whole
        self._shards: ShardSpecs = {}
        if tp_group.ranks == 1:
            return
        with torch.device("meta"):
            self.model = GPT(whole.config).eval()
        for index, block in enumerate(self.model.blocks):
            self._shards |= with_prefix(f"transformer.h.{index}", block.shard(tp_group))

    def weight_specs(self, whole: WeightSpecs) -> dict[str, WeightSpec]:
        """Describe this rank's part of each weight. A bias that another rank adds is left out."""
        specs = {}
        for name, spec in whole.items():
            shard = self._shards.get(name, REPLICATED)
            if not shard.absent:
                specs[name] = replace(spec, shard=shard)
                _check_can_cut(name, specs[name])
        return specs

    def drop_absent_biases(self) -> None:
        for name, shard in self._shards.items():
            if shard.absent:
                self.model.module.get_submodule(name.removesuffix(".bias")).register_parameter("bias", None)

    def adapter(self, adapter: Adapter, held: Container[str]) -> Adapter:
        """Cut an adapter down to this rank's parts of the weights that are named in `held`."""
        own = Adapter(adapter.source, vocab_size=adapter.vocab_size)
        for path, (down, up) in adapter.updates.items():
            if f"{path}.weight" in held:
                shard = self._shards.get(f"{path}.weight", REPLICATED)
                own.updates[path] = LoRAWeights(select_columns(down, shard.columns), select_columns(up, shard.rows))
        for name, pieces in adapter.replacements.items():
            if name not in held:
                continue
            shard = self._shards.get(name, REPLICATED)
            for start, values in pieces:
                if shard.rows is not None:
                    first, end = np.searchsorted(shard.rows, [start, start + len(values)]).tolist()
                    values = values[torch.from_numpy(shard.rows[first:end] - start)]
                    start = first
                own.replacements.setdefault(name, []).append((start, select_columns(values, shard.columns)))
        return own
