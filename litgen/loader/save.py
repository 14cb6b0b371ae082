"""List the weights that a save writes: those of a loaded model, or a checkpoint's, loaded a layer at a time."""

from collections import defaultdict
from collections.abc import Iterator

import torch

from litgen.checkpoints.native import MERGED
from litgen.checkpoints.writing import Entry
from litgen.errors import LitgenError
from litgen.loader.loaders import CheckpointLoader
from litgen.loader.resolve import ResolvedModel
from litgen.loader.shard import ModelShard
from litgen.lora.apply import lora_layers, merge
from litgen.model import GPT
from litgen.model.tensor_parallel import TPGroup
from litgen.model.weights import EMBEDDING, HEAD, base_weights, get_weight, set_weight
from litgen.ops.lora import LoRAWeights
from litgen.ops.packed import Packed
from litgen.planner.weight_spec import specs_on


def _lora_entries(path: str, lora: LoRAWeights) -> list[Entry]:
    return [Entry(path + ending, factor, tuple(factor.shape)) for ending, factor in zip(MERGED, lora, strict=True)]


def _shapes(model: GPT) -> set[tuple[str, tuple[int, ...]]]:
    return {(name, tuple(weight.shape)) for name, weight in base_weights(model).items()}


def entries_in_memory(model: GPT) -> Iterator[Entry]:
    with torch.device("meta"):
        differences = _shapes(GPT(model.config)) ^ _shapes(model)
    if differences:
        raise LitgenError(f"The model cannot be saved, because {min(differences)[0]} is not what its config describes.")
    weights = base_weights(model)
    names_by_storage = defaultdict(list)
    for name, weight in weights.items():
        storage = id(weight) if isinstance(weight, Packed) else weight.untyped_storage().data_ptr()
        names_by_storage[storage, weight.device, weight.dtype].append(name)
    shared = {name: names[0] for names in names_by_storage.values() for name in names if len(names) > 1}
    for name, weight in weights.items():
        yield Entry(name, weight, tuple(weight.shape), storage_name=shared.get(name))
    for path, layer in lora_layers(model):
        if layer.merged is not None:
            yield from _lora_entries(path, layer.merged.updates()[1])


def entries_from_checkpoint(resolved: ResolvedModel, tp_group: TPGroup) -> Iterator[Entry]:
    """Stream one rank's entries through the CPU. Only the first rank has the weights that are not cut."""
    loader = resolved.loader
    assert isinstance(loader, CheckpointLoader)
    loader.download()
    merged = resolved.merged_adapter
    shard = ModelShard(resolved.model, tp_group)
    model = shard.model.require_native("saving")
    specs = specs_on(torch.device("cpu"), shard.weight_specs(loader.weight_specs()), resolved.options.load)
    names_by_module = defaultdict(list)
    for name, spec in specs.items():
        is_cut = spec.shard.rows is not None or spec.shard.columns is not None
        if tp_group.rank == 0 or is_cut:
            names_by_module[name.rpartition(".")[0]].append(name)
    layers = dict(lora_layers(model))

    for names in names_by_module.values():
        for name in names:
            weight = specs[name].allocate()
            loader.read_into(name, specs, weight)
            set_weight(model, name, weight)
        if EMBEDDING in names and HEAD not in specs:
            model.tie_head()
            names.append(HEAD)
        if merged is not None:
            merge(model, shard.adapter(merged, names))
        for name in names:
            if name != HEAD or not model.is_tied:
                spec = specs.get(name, specs[EMBEDDING])
                yield Entry(name, get_weight(model, name), spec.shape, spec.shard)
        for name in names:  # free them
            path = name.rpartition(".")[0]
            if path in layers and layers[path].merged is not None:
                layers[path].merged = None
                if merged is not None and tp_group.rank == 0:
                    yield from _lora_entries(path, merged.updates[path])
            set_weight(model, name, torch.empty(specs.get(name, specs[EMBEDDING]).shape, device="meta"))
