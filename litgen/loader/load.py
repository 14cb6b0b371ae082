"""From a model and options to a plan, and from the plan to a model that runs."""

import warnings
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import groupby, pairwise
from typing import Any

import torch

from litgen.errors import LitgenError
from litgen.loader.hooks import install_transfer_hooks
from litgen.loader.loaders import Checkpoint, Loaded, ModelLoader, Random
from litgen.loader.threads import limit_threads
from litgen.loader.transformers_loader import TransformersLoader
from litgen.loader.weight_mapping import format_names
from litgen.lora.apply import changes_tied_weights, merge, move_lora
from litgen.lora.reader import Adapter, read_adapter, saved_adapter, trained_vocab_size
from litgen.model import GPT, Config
from litgen.model.decoder import Decoder, check_length
from litgen.model.families import is_native
from litgen.model.transformers_model import TransformersModel, build_on_meta
from litgen.model.weights import EMBEDDING, HEAD, base_weights, set_weight
from litgen.ops.memory import writing_weights
from litgen.ops.transfer import copies_directly
from litgen.options import LoadOptions
from litgen.planner.budgets import limits_of, rooms_for
from litgen.planner.devices import is_count, resolve_devices
from litgen.planner.partition import chunk_sizes
from litgen.planner.plan import Plan
from litgen.planner.planner import Planner
from litgen.planner.weight_spec import WeightSpecs, block_of, forms_on
from litgen.source import Source
from litgen.validation import format_bytes


def model_on_meta(source: Source) -> Decoder:
    if not is_native(source):
        return build_on_meta(source)
    with torch.device("meta"):
        model = GPT(Config.from_checkpoint(source))
    resize_for_adapter(model, source)
    return model


def resize_for_adapter(model: Decoder, source: Source | None) -> None:
    """Give a model that is about to be loaded the vocabulary that the adapter to merge was trained with."""
    if source is None or source.adapter is None:
        return
    rows = trained_vocab_size(model, source, source.adapter)
    if rows is None:
        return
    assert isinstance(model, GPT)
    source.vocab_size_override = rows
    if rows == model.config.padded_vocab_size:
        return
    is_tied = model.is_tied
    model.config = replace(model.config, vocab_size=rows, padded_vocab_size=rows)
    for name, weight in base_weights(model, with_tied_head=True).items():
        if name in (EMBEDDING, HEAD, "lm_head.bias"):
            set_weight(model, name, torch.empty(rows, *weight.shape[1:], dtype=weight.dtype, device="meta"))
    model.transformer.wte.num_embeddings = model.lm_head.out_features = rows
    if is_tied:
        model.tie_head()


def origin_of(model: Any, source: Source | None, options: LoadOptions) -> ModelLoader:
    is_blank = source is None and is_on_meta(model)
    if isinstance(model, TransformersModel):
        return TransformersLoader(model, source, options)
    return Checkpoint(model, source) if source else Random(model) if is_blank else Loaded(model)


def is_on_meta(model: Decoder) -> bool:
    """Whether the model has no weights. Having only some is an error."""
    absent = [name for name, parameter in model.module.named_parameters() if parameter.is_meta]
    if 0 < len(absent) < len(list(model.module.parameters())):
        raise LitgenError(
            f"The model is only partly loaded. These are still on the meta device: {format_names(absent)}."
        )
    return bool(absent)


def check_split(split: Sequence[int], n_layer: int) -> None:
    if not isinstance(split, Sequence) or not all(type(size) is int and size >= 0 for size in split):
        raise LitgenError(f"split must list a count of blocks for each device, not {split!r}.")
    if sum(split) != n_layer:
        raise LitgenError(f"split {list(split)} adds up to {sum(split)} blocks, but the model has {n_layer}.")


def planner_for(
    model: Decoder,
    forms: WeightSpecs,
    options: LoadOptions,
    length: int | None,
    sequences: int,
    *,
    root: torch.device | None = None,
    here: bool = True,
) -> Planner:
    """With a `root` and a count of devices, the chunks are even. Unless `here`, `max_memory` describes the machine."""
    config, sizes, sequences = model.config, options.split, 1 if isinstance(model, TransformersModel) else sequences
    check_length(config.block_size if length is None else length, config)
    if sizes is not None:
        check_split(sizes, config.n_layer)
    must_exist = here or options.max_memory is None
    devices = resolve_devices(options.devices, root, config.n_layer, len(sizes or ()), must_exist=must_exist)
    if sizes is not None and len(sizes) != len(devices):
        raise LitgenError(f"split {list(sizes)} has {len(sizes)} entries for {len(devices)} devices.")
    if sizes is None and root is not None and is_count(options.devices):
        sizes = chunk_sizes(config.n_layer, len(devices))
    bare_root = root is not None and root != devices[0]
    spare_cpu = options.devices == "auto" and sizes is None and devices[0].type != "cpu"
    stages = [*([root] if root and bare_root else []), *devices, *[torch.device("cpu")] * spare_cpu]
    rooms = rooms_for(stages, limits_of(options, len(devices), len(stages), spare_cpu), model, here=here)
    return Planner(
        config, forms, options, rooms, sequences, length, config.block_size, sizes, bare_root, root is not None
    )


def with_adapters(
    model: Any, forms: WeightSpecs, adapters: Iterable[Adapter], merged: Adapter | None, options: LoadOptions
) -> WeightSpecs:
    """The weights' forms, and all that adapters add to them."""
    forms, separate = dict(forms), list(adapters)
    if merged is not None and (options.quantize or any(form.quant_config for form in forms.values())):
        separate.append(merged)
    elif merged is not None and changes_tied_weights(merged):
        forms.setdefault(HEAD, forms[EMBEDDING])
    for index, adapter in enumerate(separate):
        forms |= adapter.forms(model, f"adapter_{index}")
    return forms


def adapter_to_merge(model: Decoder, source: Source | None, options: LoadOptions) -> Adapter | None:
    if options.merge_adapter is not None and source is None:
        raise LitgenError("merge_adapter needs a checkpoint, so that no adapter is merged into the same weights twice.")
    saved = saved_adapter(source)
    if source is None or source.adapter is None:
        return saved
    if saved is not None:
        raise LitgenError(
            "This checkpoint was saved with an adapter beside its quantised weights. Use adapters for another."
        )
    adapter = read_adapter(model, source, source.adapter)
    _check_new_tokens(adapter, model.config, source)
    return adapter


def _check_new_tokens(adapter: Adapter, config: Config, source: Source) -> None:
    """PEFT draws the rows that an adapter added and did not save at random. Ours stay zero."""
    if (
        source.vocab_size_override is None
        or config.padded_vocab_size <= Config.from_checkpoint(source).padded_vocab_size
    ):
        return
    assert adapter.source is not None
    problem = f"The adapter {adapter.source.name} grew the vocabulary but did not save the"
    if HEAD not in adapter.replacements:
        raise LitgenError(
            f"{problem} head. Save it again with save_embedding_layers=True and no LoRA on the embedding."
        )
    if EMBEDDING not in adapter.replacements:
        warnings.warn(f"{problem} embedding, so the new tokens mean nothing in a prompt.", stacklevel=2)


def accepted(planner: Planner) -> Plan:
    if planner.plan.shortfall:
        raise LitgenError(planner.refusal())
    return planner.plan


def plan_in_place(model: Decoder, length: int | None, sequences: int, adapters: Iterable[Adapter]) -> Plan:
    """The plan for a model that stays where it is."""
    limit_threads()
    check_length(length or model.max_seq_length, model.config)
    runs = [(device, len(list(run))) for device, run in groupby(next(b.parameters()).device for b in model.blocks)]
    sequences = 1 if isinstance(model, TransformersModel) else sequences
    runs = runs if runs[0][0] == model.root else [(model.root, 0), *runs]
    rooms, sizes = rooms_for([device for device, _ in runs], None, model), [size for _, size in runs]
    forms = with_adapters(model, origin_of(model, None, LoadOptions()).forms(), adapters, None, LoadOptions())
    return accepted(Planner(model.config, forms, LoadOptions(), rooms, sequences, length, model.max_seq_length, sizes))


def spill_notice(planner: Planner, download: int) -> str | None:
    """What to say if blocks fit on no GPU."""
    if not planner.plan.spilt or planner.sizes is not None:
        return None
    notice = f"{planner.plan.spilt} of {planner.config.n_layer} blocks fit on no GPU, so they run on the CPU, slowly."
    if download:
        notice += f" The download is {format_bytes(download)}."
    if remedies := planner.remedies(without_cpu=True):
        notice += f" All would stay on GPUs with {', or with '.join(remedies)}."
    return notice


def announce_spill(planner: Planner, source: Source | None) -> None:
    if notice := spill_notice(planner, source.download_bytes() if source else 0):
        warnings.warn(notice, stacklevel=4)


def place(
    model: Decoder,
    source: Source | None,
    options: LoadOptions,
    length: int | None,
    sequences: int,
    root: torch.device | None = None,
    adapters: Iterable[Adapter] = (),
) -> Plan:
    """Plan, with room for the adapters; then give the model its weights, rotary tables and hooks, but no cache."""
    model.check_cache_is_free()
    limit_threads()
    resize_for_adapter(model, source)
    origin = origin_of(model, source, options)
    forecast = origin.forms()
    model.clear_kv_cache()
    merged = adapter_to_merge(model, source, options)

    def planner_of(forms: WeightSpecs) -> Planner:
        return planner_for(
            model, with_adapters(model, forms, adapters, merged, options), options, length, sequences, root=root
        )

    planner = planner_of(forecast)
    plan = accepted(planner)
    announce_spill(planner, source)
    for neighbours in pairwise([plan.root, *plan.block_devices, plan.root]):
        copies_directly(*neighbours)  # found out before the long load
    forms = forecast
    if isinstance(origin, Checkpoint) and (forms := origin.fetch()) != forecast:
        plan = accepted(planner_of(forms))
    if source is None and is_on_meta(model):
        warnings.warn("The model is on the meta device and has no checkpoint, so it gets random weights.", stacklevel=3)

    final = {stage.device: forms_on(stage.device, forms, options) for stage in plan.stages}
    blocks = plan.block_devices
    devices = {name: plan.root if (index := block_of(name)) is None else blocks[index] for name in forms}
    with writing_weights():
        origin.fill({name: (final[device][name], device) for name, device in devices.items()})
        for block, device in zip(model.blocks, blocks, strict=True):
            block.to(device)  # buffers of modules that a user put in
        move_lora(model.module, keep=source is None)
        if merged is not None and isinstance(model, GPT):
            merge(model, merged)
        if isinstance(model, GPT):
            model.update_config()
        model.max_seq_length = plan.length
    install_transfer_hooks(model, plan)
    return plan
