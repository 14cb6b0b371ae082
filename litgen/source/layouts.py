"""Find the files that hold the weights: one file, an index's shards, a file per rank, or DeepSpeed's list."""

import os
from collections.abc import Iterable, Sequence
from itertools import count, takewhile
from pathlib import Path
from typing import TYPE_CHECKING

from litgen.errors import LitgenError
from litgen.source.file_names import ADAPTER_CONFIG, LITGPT_LORA_WEIGHTS, LITGPT_WEIGHTS, MANIFEST, PART, WEIGHT_FILES
from litgen.source.remote import RANK_PATTERN

if TYPE_CHECKING:
    from litgen.source.source import Source


def find_entry_file(source: "Source") -> str | None:
    """Return the file that holds or lists the weights, or None if there are no full weights."""
    if source.chosen_file is not None:
        return source.chosen_file
    if source.manifest is not None:
        return MANIFEST
    stale_index = None
    for file in _candidates(source):
        if file not in source:
            continue
        if not file.endswith(".index.json") or any(shard in source for shard in _index_shards(source, file)):
            return file
        stale_index = stale_index or file  # tools that write other weights copy it along with the config
    if stale_index and ADAPTER_CONFIG in source:
        return None
    return stale_index


def weight_files(source: "Source") -> list[str]:
    """List the files that hold the weights, with their index first if they have one."""
    if source.gguf is not None:
        return list(source.gguf.files)
    entry_file = find_entry_file(source)
    if entry_file is None:
        raise LitgenError(f"{source.name} holds no weights: it has none of {', '.join(_candidates(source))}.")
    if source.manifest is not None:
        return list(source.manifest["files"])
    if source.chosen_file is None:
        _check_unambiguous(source, entry_file)

    if entry_file.endswith(".lora"):
        raise LitgenError(
            f"{entry_file} in {source.name} is an unmerged LoRA. Merge it first with `litgpt merge_lora`."
        )
    if entry_file.endswith(".index.json"):
        return [entry_file, *_index_shards(source, entry_file)]
    if entry_file.endswith(".json"):
        return _deepspeed_files(source, entry_file)
    ranks = rank_files(source)
    if ranks:
        return [file for files in ranks for file in files]
    return [entry_file]


def rank_files(source: "Source") -> list[list[str]]:
    """List each tensor-parallel rank's files, or nothing if another engine did not save the weights by rank."""
    if source.gguf is not None:
        return []
    entry_file = find_entry_file(source) or ""
    if entry_file == PART.format(0, 0):
        ranks: list[list[str]] = []
        while PART.format(len(ranks), 0) in source:
            parts = (PART.format(len(ranks), part) for part in count())
            ranks.append(_until_missing(source, parts))
        return ranks

    match = RANK_PATTERN.search(entry_file)
    if match is None:
        return []
    placeholder = match[0]  # such as %03d
    source.require([entry_file.replace(placeholder, placeholder % 0)])
    files = (entry_file.replace(placeholder, placeholder % rank) for rank in count())
    return [[file] for file in _until_missing(source, files)]


def _until_missing(source: "Source", files: Iterable[str]) -> list[str]:
    return list(takewhile(lambda file: file in source, files))


def _candidates(source: "Source") -> Sequence[str]:
    if source.is_litgpt:
        return (LITGPT_WEIGHTS, LITGPT_LORA_WEIGHTS)
    return WEIGHT_FILES


def _index_shards(source: "Source", index: str) -> list[str]:
    weight_map = source.settings(index).get("weight_map")
    if not isinstance(weight_map, dict) or not all(isinstance(shard, str) for shard in weight_map.values()):
        raise LitgenError(f"{index} in {source.name} has no `weight_map` from tensors to files.")
    return sorted(set(weight_map.values()))


def _check_unambiguous(source: "Source", weights: str) -> None:
    """Refuse a folder that holds two models."""
    folder = source.name.rstrip("/")
    index = f"{weights}.index.json"
    if index in source:
        shards = _index_shards(source, index)
        if weights not in shards and all(shard in source for shard in shards):
            raise LitgenError(
                f"{source.name} holds both {weights} and a complete {index}, which may be different models. "
                f"Give the one that you mean as the checkpoint: {folder}/{weights} or {folder}/{index}."
            )
    merges_own_adapter = source.adapter is not None and source.adapter.location == source.location
    if source.adapter_weights and not merges_own_adapter:
        raise LitgenError(
            f"{source.name} holds both full weights and an adapter, which they may or may not include already. "
            f"For the weights alone, give {folder}/{weights} as the checkpoint. "
            f"To apply the adapter to them, set merge_adapter to {source.name}."
        )


def _deepspeed_files(source: "Source", index: str) -> list[str]:
    settings = source.settings(index)
    listed = settings.get("checkpoints")
    if listed is None:
        raise LitgenError(f"{source.name} lists no checkpoints. Give the folder of the model, or a weights file.")
    kind = str(settings.get("type"))
    unsupported = None
    if kind.lower() not in ("ds_model", "bloom"):
        unsupported = f"shards of type {kind}"
    elif isinstance(listed, dict) or settings.get("parallelization") == "tp":
        unsupported = "kernel-injected shards"
    if unsupported:
        raise LitgenError(f"{source.name} lists DeepSpeed's {unsupported}, which are not supported. Use `litgen save`.")

    if not isinstance(listed, list):
        listed = [listed]
    base_dir = settings.get("base_dir") or ""
    return [_find_deepspeed_file(source, str(entry), base_dir) for entry in listed]


def _find_deepspeed_file(source: "Source", entry: str, base_dir: str) -> str:
    """Look for a listed file beside the list, and then where it was when the list was written."""
    if Path(entry).name in source:
        return Path(entry).name
    original = os.path.join(base_dir, entry)
    if source.is_local and (source.store.folder / original).is_file():
        source.store.files.add(original)
    return original
