"""Split a model's blocks across devices, leaving it an ordinary module."""

import os
from collections.abc import Sequence
from itertools import chain
from typing import Any, TypeVar

import torch
from torch import nn

from litgen.errors import LitgenError
from litgen.loader.hooks import move_block_input, move_block_output
from litgen.loader.load import place
from litgen.model import GPT
from litgen.model.decoder import Decoder
from litgen.model.transformers_model import TransformersModel, is_transformers_model
from litgen.ops.memory import memory_errors
from litgen.ops.transfer import transfer
from litgen.options import LoadOptions, build
from litgen.planner.devices import resolve_device
from litgen.planner.partition import chunk_sizes
from litgen.source import as_source

__all__ = ["chunk_sizes", "layer_to_device", "move_block_input", "move_block_output", "replace_device", "sequential"]

Module = TypeVar("Module", bound=nn.Module)


def unwrap(model: Any) -> Decoder:
    """A `GPT` or a causal language model of transformers', also from inside Fabric's wrapper."""
    if isinstance(model, GPT):
        model.update_config()
        return model
    if is_transformers_model(model):
        return TransformersModel(model)
    from lightning.fabric import is_wrapped

    if not is_wrapped(model):
        kind = f"{type(model).__module__}.{type(model).__name__}"
        raise LitgenError(f"Expected a litgen.GPT or a causal language model of transformers', not a {kind}.")
    return unwrap(model.module)


def sequential(
    model: Module,
    root: torch.device | str,
    max_seq_length: int | None,
    devices: int | str | Sequence[int | str | torch.device],
    *,
    checkpoint: str | os.PathLike[str] | None = None,
    **options: Any,
) -> Module:
    """Deal the model's blocks out to `devices`, each with its cache, and keep the rest on `root`.

    Args:
        model: A `GPT` or a model of transformers', on meta or loaded, bare or set up by Fabric. It is changed in place.
        root: The device for the embedding, the final norm and the head.
        max_seq_length: The longest sequence to allow for. `None` takes the longest that fits.
        devices: A count of devices of the root's kind, which get even chunks; or "auto" or a list, planned by memory.
        checkpoint: A Hub id or path whose weights stream straight to their devices.
        options: The other fields of `LoadOptions`, such as `split`, `quantize` and `precision`, as for `LLM`.
    """
    gpt, loading = unwrap(model), build(LoadOptions, {"devices": devices, **options})
    if checkpoint is None and (loading.revision or loading.model_config or loading.key_file):
        raise LitgenError("revision, model_config and key_file need a checkpoint.")
    root = resolve_device(root)
    place(gpt, None if checkpoint is None else as_source(checkpoint, loading), loading, max_seq_length, 1, root)
    if isinstance(gpt, GPT):
        with memory_errors("Lower max_seq_length."):
            gpt.set_kv_cache(1)
    return model


def layer_to_device(module: nn.Module, chunk_on: type[nn.Module], chunk_sizes: Sequence[int]) -> dict[str, int]:
    """The index of a device for each submodule of type `chunk_on`, by name."""
    names = [name for name, child in module.named_modules() if isinstance(child, chunk_on)]
    if len(names) != sum(chunk_sizes):
        raise LitgenError(
            f"The module has {len(names)} of {chunk_on.__name__}, but the chunks are {list(chunk_sizes)}."
        )
    indices = (index for index, size in enumerate(chunk_sizes) for _ in range(size))
    return dict(zip(names, indices, strict=True))


def replace_device(module: Module, replace: torch.device, by: torch.device) -> Module:
    """Move the submodules whose own tensors are on `replace` to `by`."""
    moving = []
    for path, child in module.named_modules():
        tensors = chain(child.named_parameters(path, recurse=False), child.named_buffers(path, recurse=False))
        devices = {name: tensor.device for name, tensor in tensors}
        if len(set(devices.values())) > 1:
            raise LitgenError(f"Cannot move a submodule that is on multiple devices: {devices}")
        if torch.device(replace) in devices.values():
            moving.append(child)
    for child in reversed(moving):  # children first, as `Module.to` goes
        child._apply(lambda tensor: transfer(tensor, torch.device(by)), recurse=False)
    return module
