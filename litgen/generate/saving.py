"""Save a model as it is loaded: from memory, or streamed from a checkpoint a layer at a time."""

import json
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import asdict, replace
from typing import Any

import torch

from litgen.checkpoints import tensorized
from litgen.checkpoints.bucket_destination import Bucket
from litgen.checkpoints.destination import Destination
from litgen.checkpoints.local_destination import open_folder
from litgen.checkpoints.native import MERGED
from litgen.checkpoints.output_key import OutputKey
from litgen.checkpoints.writing import Entry, Writer
from litgen.errors import LitgenError
from litgen.loader.load import adapter_to_merge, model_on_meta
from litgen.loader.loaders import OpenFileCache, read_weight
from litgen.loader.shard import ModelShard
from litgen.lora.apply import merge
from litgen.lora.reader import Adapter
from litgen.model import GPT, Config
from litgen.model.tensor_parallel import ShardSpec, TPGroup
from litgen.model.weights import EMBEDDING, HEAD, base_weights, named_weights, set_weight
from litgen.ops.memory import no_grad_no_autocast
from litgen.ops.packed import Packed
from litgen.options import LoadOptions, SaveOptions
from litgen.source import Source
from litgen.source.remote import is_url
from litgen.text.defaults import end_ids, generation_settings
from litgen.text.tokenizer import Tokenizer
from litgen.text.tokenizer_saving import save_tokenizer

_CPU = torch.device("cpu")


def _update_entries(path: str, update: Any) -> list[Entry]:
    return [Entry(path + ending, factor, tuple(factor.shape)) for ending, factor in zip(MERGED, update, strict=True)]


def entries_in_memory(model: GPT) -> Iterator[Entry]:
    weights, sharers = base_weights(model), defaultdict(list)
    with torch.device("meta"):
        expected = {name: tuple(weight.shape) for name, weight in base_weights(GPT(model.config)).items()}
    if odd := set(expected.items()) ^ {(name, tuple(weight.shape)) for name, weight in weights.items()}:
        raise LitgenError(f"The model cannot be saved, because {min(odd)[0]} is not what its config describes.")
    for name, weight in weights.items():
        storage = id(weight) if isinstance(weight, Packed) else weight.untyped_storage().data_ptr()
        sharers[storage, weight.device, weight.dtype].append(name)
    shared = {name: names[0] for names in sharers.values() for name in names if len(names) > 1}
    for name, weight in weights.items():
        yield Entry(name, weight, tuple(weight.shape), shares=shared.get(name))
    for path, module in model.named_modules():
        if getattr(module, "merged", None) is not None and ".modules_to_save." not in path:
            yield from _update_entries(path, module.merged.updates()[1])


def _streamed(
    config: Config, source: Source, options: LoadOptions, merged: Adapter | None, shard: TPGroup
) -> Iterator[Entry]:
    """One rank's entries. Only the first has the weights that are not cut."""
    share = ModelShard(config, range(config.n_layer), not shard.rank, shard)
    model, matches = share.model, share.matches(source)
    forms = share.final_forms({name: match.form for name, match in matches.items()}, options, _CPU)
    own = merged and share.adapter(merged)
    shapes = {name: tuple(weight.shape) for name, weight in named_weights(share.whole).items()}
    layers, files = defaultdict(list), OpenFileCache()
    for name in filter(share.holds, matches):
        if not shard.rank or any(index is not None for index in share.cut_of(name)[:2]):
            layers[name.rpartition(".")[0]].append(name)
    for names in layers.values():
        for name in names:
            set_weight(model, name, read_weight(name, files.turn_to(matches[name]), forms[name], _CPU))
        if EMBEDDING in names and HEAD not in matches:
            model.tie_head()
            names.append(HEAD)
        paths = list(dict.fromkeys(name.rpartition(".")[0] for name in names))
        if own is not None:
            changed = {name: own.replacements[name] for name in names if name in own.replacements}
            updates = {path: own.updates[path] for path in paths if path in own.updates and f"{path}.weight" in names}
            merge(model, replace(own, updates=updates, replacements=changed))
        for name in names:
            if name != HEAD or not model.is_tied:
                owner, _, kind = name.rpartition(".")
                yield Entry(
                    name, getattr(model.get_submodule(owner), kind), shapes[name], ShardSpec(*share.cut_of(name)[:2])
                )
        for owner in paths:
            module: Any = model.get_submodule(owner)
            if getattr(module, "merged", None) is not None and merged is not None and not shard.rank:
                yield from _update_entries(owner, merged.updates[owner])
            module.merged = None
        for name in names:
            set_weight(model, name, torch.empty(shapes[name], device="meta"))


def _open_destination(output: str | os.PathLike[str], overwrite: bool, inputs: Iterable[object]) -> Destination:
    if is_url(output):
        return Bucket(str(output), overwrite, inputs)
    return open_folder(output, overwrite, inputs)


def _write_text(destination: Destination, tokenizer: Tokenizer, source: Source) -> list[str]:
    """Write the tokenizer and the generation config, and return the names of their files."""
    folder = destination.draft
    before = set(folder.rglob("*"))
    save_tokenizer(tokenizer, folder)
    settings = generation_settings(source) | {"eos_token_id": sorted(end_ids(source, tokenizer.eos_id))}
    (folder / "generation_config.json").write_text(json.dumps(settings))
    paths = sorted(path for path in folder.rglob("*") if path.is_file() and path not in before)
    for path in paths:
        destination.finished(path)
    return [str(path.relative_to(folder)) for path in paths]


def write(
    ranks: Iterable[Iterable[Entry]], config: Config, tokenizer: Tokenizer, source: Source,
    output: str | os.PathLike[str], options: SaveOptions, adapter: object = None,
) -> None:  # fmt: skip
    """`source` and `adapter` are what the model was loaded from."""
    if options.container == "tensorizer":
        tensorized.check_encryption() if options.output_key_file else tensorized.library()
    name, _, companion, key_file = source.address
    inputs = [name, companion, key_file, tokenizer.source.address[0], adapter, options.output_key_file]
    try:
        with closing(_open_destination(output, options.overwrite, inputs)) as destination, no_grad_no_autocast():
            key = None if options.output_key_file is None else OutputKey(options.output_key_file)
            writer = Writer(destination.draft, destination.finished, options.part_bytes, key.secret if key else None)
            for entries in ranks:
                writer.write_rank(entries)
            text_files = _write_text(destination, tokenizer, source)
            saved = replace(config, name="", tie_embeddings=config.tie_embeddings and not writer.has(HEAD))
            manifest = writer.manifest(asdict(saved), text_files=text_files)
            if key is None:
                destination.publish(manifest)
            else:
                key.publish(destination, manifest)
    except OSError as error:
        raise LitgenError(f"Nothing was saved to {output}: {error}") from None


def save_checkpoint(
    source: Source,
    tokenizer: Tokenizer,
    loading: LoadOptions,
    ranks: int,
    output: str | os.PathLike[str],
    options: SaveOptions,
) -> None:
    """It needs no GPU, and holds one layer and one part at a time."""
    model = model_on_meta(source)
    if not isinstance(model, GPT):
        raise LitgenError("Saving is not supported on the general path.")
    merged = adapter_to_merge(model, source, loading)
    each = (_streamed(model.config, source, loading, merged, TPGroup(rank, ranks)) for rank in range(ranks))
    write(each, model.config, tokenizer, source, output, options, loading.merge_adapter)
