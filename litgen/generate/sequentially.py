"""Split a model's blocks across devices, leaving it an ordinary module."""

import os
from collections.abc import Sequence
from itertools import chain
from typing import Never

import torch
from torch import nn

from litgen.errors import LitgenError
from litgen.loader.hooks import move_block_input, move_block_output
from litgen.loader.load import load_model
from litgen.loader.resolve import ResolvedModel
from litgen.loader.threads import limit_threads
from litgen.model import GPT
from litgen.model.decoder import Decoder
from litgen.model.transformers_model import TransformersModel, is_transformers_model
from litgen.ops.memory import memory_errors
from litgen.ops.transfer import transfer
from litgen.options import LLMOptions, LoadOptions, names_of
from litgen.planner.devices import resolve_device
from litgen.planner.partition import chunk_sizes
from litgen.planner.topology import local_topology
from litgen.source import as_source
from litgen.validation import check_names

__all__ = ["chunk_sizes", "layer_to_device", "move_block_input", "move_block_output", "replace_device", "sequential"]

Name = str | os.PathLike[str]  # of a checkpoint: a Hub id, a path or a URL


def unwrap(model: nn.Module) -> Decoder:
    """Return a `GPT` or a causal language model of transformers', also from inside Fabric's wrapper."""
    if isinstance(model, GPT):
        model.update_config()
        return model
    if is_transformers_model(model):
        return TransformersModel(model)
    from lightning.fabric import is_wrapped

    if not is_wrapped(model):
        kind = f"{type(model).__module__}.{type(model).__name__}"
        raise LitgenError(f"Expected a litgen.GPT or a causal language model of transformers', not a {kind}.")
    return unwrap(model.module)  # type: ignore[arg-type]


def sequential[Module: nn.Module](
    model: Module,
    root: torch.device | str,
    max_seq_length: int | None,
    devices: int | str | Sequence[int | str | torch.device],
    *,
    checkpoint: Name | None = None,
    split: Sequence[int] | None = None,
    max_memory: int | str | Sequence[int | str] | None = None,
    quantize: str | None = None,
    precision: str | None = None,
    merge_adapter: Name | None = None,
    model_config: Name | None = None,
    key_file: Name | None = None,
    revision: str | None = None,
    **unknown: Never,  # so that a misspelling gets a suggestion
) -> Module:
    """Deal the model's blocks out to `devices`, each with its cache, and keep the rest on `root`.

    Example:
        >>> name = "EleutherAI/pythia-14m"
        >>> with torch.device("meta"):
        ...     model = GPT(Config.from_checkpoint(name))
        >>> model = sequential(model, "cuda:0", 2048, 2, checkpoint=name)
        >>> logits = model(torch.tensor([[1, 2, 3]]))

    Args:
        model: A `GPT` or a model of transformers', on meta or loaded, bare or set up by Fabric. It is changed in place.
        root: The device for the embedding, the final norm and the head.
        max_seq_length: The longest sequence to allow for. `None` takes the longest that fits.
        devices: A count of devices of the root's kind, which get even chunks; or "auto" or a list, planned by memory.
        checkpoint: A Hub id or path whose weights stream straight to their devices.
        split: How many blocks each device gets.
        max_memory: The most to take on each device, such as "24GiB,12GiB", or one size for all.
        quantize: "int8" or "int4" rounds the weights as they load.
        precision: "32-true", "bf16-true" or "16-true". By default the weights' own.
        merge_adapter: A LoRA adapter to fold into the checkpoint's weights.
        model_config: A Hub id or folder whose config goes with bare weights.
        key_file: The key that decrypts the weights.
        revision: A branch, tag or commit of a model on the Hub.

    Returns:
        `model`, an ordinary module whose hooks carry activations from device to device.
    """
    check_names(list(unknown), names_of(LoadOptions))
    decoder = unwrap(model)
    load_options = {
        "devices": devices,
        "split": split,
        "max_memory": max_memory,
        "quantize": quantize,
        "precision": precision,
        "merge_adapter": merge_adapter,
        "model_config": model_config,
        "key_file": key_file,
        "revision": revision,
    }
    options = LLMOptions.from_dict({**load_options, "max_seq_length": max_seq_length, "max_batch_size": 1})
    if checkpoint is None and (revision or model_config or key_file):
        raise LitgenError("revision, model_config and key_file need a checkpoint.")
    root = resolve_device(root)
    source = None if checkpoint is None else as_source(checkpoint, options.load)
    decoder.clear_kv_cache()  # so that its memory counts as free
    limit_threads()
    load_model(ResolvedModel(decoder, source, options), local_topology(decoder, options.load, root=root))
    if isinstance(decoder, GPT):
        with memory_errors("Lower max_seq_length."):
            decoder.set_kv_cache(1)
    return model


def layer_to_device(module: nn.Module, chunk_on: type[nn.Module], chunk_sizes: Sequence[int]) -> dict[str, int]:
    """Return the index of a device for each submodule of type `chunk_on`, by name."""
    names = [name for name, child in module.named_modules() if isinstance(child, chunk_on)]
    if len(names) != sum(chunk_sizes):
        raise LitgenError(
            f"The module has {len(names)} of {chunk_on.__name__}, but the chunks are {list(chunk_sizes)}."
        )
    indices = (index for index, size in enumerate(chunk_sizes) for _ in range(size))
    return dict(zip(names, indices, strict=True))


def replace_device[Module: nn.Module](module: Module, replace: torch.device, by: torch.device) -> Module:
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
