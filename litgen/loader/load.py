"""The one load path: resolve (`resolve.py`), then plan, then load some stages.

One process loads every stage, and a worker loads its own. `litgen plan` stops after `make_planner`, and `litgen save`
streams the last step a layer at a time.
"""

import copy
import warnings
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import torch

from litgen.loader.hooks import install_transfer_hooks
from litgen.loader.resolve import ResolvedModel, is_on_meta
from litgen.loader.shard import ModelShard
from litgen.lora.apply import changes_tied_weights, merge, move_lora
from litgen.lora.reader import Adapter
from litgen.model import GPT
from litgen.model.decoder import Decoder, check_length
from litgen.model.tensor_parallel import TPGroup
from litgen.model.weights import EMBEDDING, HEAD, Role
from litgen.ops.memory import writing_weights
from litgen.ops.transfer import copies_directly
from litgen.planner.fixes import Advisor, Changes
from litgen.planner.plan import Plan
from litgen.planner.planner import Planner
from litgen.planner.topology import Topology
from litgen.planner.weight_spec import WeightSpec, WeightSpecs, specs_on

_ONE_RANK = TPGroup()


def _lora_specs(adapter: Adapter, base: WeightSpecs, label: str) -> dict[str, WeightSpec]:
    """Describe what an adapter takes beside the weights, in the blocks that hold it."""
    num_values = {f"{path}.weight": down.numel() + up.numel() for path, (down, up) in adapter.updates.items()}
    for name in adapter.replacements:
        num_values[name] = num_values.get(name, 0) + torch.Size(base.get(name, base[EMBEDDING]).local_shape).numel()
    return {
        f"{name}.{label}": WeightSpec(shape=(size,), dtype=torch.float32, layer=base.get(name, base[EMBEDDING]).layer)
        for name, size in num_values.items()
    }


def _specs_with_adapters(resolved: ResolvedModel, shard: ModelShard) -> WeightSpecs:
    base = shard.weight_specs(resolved.loader.weight_specs())
    specs = dict(base)
    unmerged = list(resolved.adapters.values())
    if (merged := resolved.merged_adapter) is not None:
        if resolved.options.load.quantize or any(spec.is_prequantised for spec in base.values()):
            unmerged.append(merged)  # it stays beside quantised weights
        elif changes_tied_weights(merged):
            specs.setdefault(HEAD, replace(base[EMBEDDING], role=Role.HEAD))
    for index, adapter in enumerate(unmerged):
        specs |= _lora_specs(shard.adapter(adapter, {*base, HEAD}), base, f"adapter_{index}")
    return specs


def make_planner(resolved: ResolvedModel, topology: Topology, default_seq_length: int | None = None) -> Planner:
    """Set up the plan for a model and its adapters. Unless the user gave a length, it tries `default_seq_length`."""
    model = resolved.model
    context = resolved.options.context
    if context.max_seq_length is not None:
        check_length(context.max_seq_length, model.config)
    tp_size = topology.tp_size
    if tp_size > 1:  # the first rank's cuts start at 0, so only a later rank's can be impossible
        ModelShard(model, TPGroup(tp_size - 1, tp_size)).weight_specs(resolved.loader.weight_specs())
    shard = ModelShard(model, TPGroup(0, tp_size))
    return Planner(
        config=model.config,
        weights=_specs_with_adapters(resolved, shard),
        caches=shard.model.kv_cache_specs(),
        topology=topology,
        options=resolved.options.load,
        max_batch_size=context.max_batch_size if model.supports_batching else 1,
        max_seq_length=context.max_seq_length,
        default_seq_length=default_seq_length or model.config.block_size,
    )


def make_advisor(resolved: ResolvedModel, topology: Topology, default_seq_length: int | None = None) -> Advisor:
    """Set up the plan, along with the means to plan the same model with other options."""

    def replan(changes: Changes) -> Planner:
        changed = copy.copy(resolved)
        changed.options = resolved.options.with_changes(changes)
        stages = topology
        if topology.rebuild is not None:
            stages = topology.rebuild(changed.options.load)
        return make_planner(changed, stages, default_seq_length)

    return Advisor(make_planner(resolved, topology, default_seq_length), replan)


def plan_and_download(resolved: ResolvedModel, topology: Topology) -> Plan:
    """Refuse a model that does not fit before fetching it, and plan again if its weights are not as forecast."""
    source = resolved.source
    is_forecast = source is not None and not source.holds_weights()
    advisor = make_advisor(resolved, topology)
    plan = advisor.require_fit()
    if notice := advisor.offload_notice(source.download_bytes() if source else 0):
        warnings.warn(notice, stacklevel=4)
    if resolved.options.parallel.ranks == 1:
        for neighbours in pairwise([plan.root, *plan.block_devices, plan.root]):
            copies_directly(*neighbours)  # a bad link is found before the long load
    if source is None and is_on_meta(resolved.model):
        warnings.warn("The model is on the meta device and has no checkpoint, so it gets random weights.", stacklevel=4)
    resolved.loader.download()
    return make_advisor(resolved, topology).require_fit() if is_forecast else plan


@dataclass(frozen=True)
class LoadedShard:
    """What one process holds of a model. The rest stays on the meta device."""

    shard: ModelShard
    weight_names: Container[str]

    @property
    def model(self) -> Decoder:
        return self.shard.model

    def adapter(self, adapter: Adapter) -> Adapter:
        """Cut an adapter down to the weights that are here."""
        return self.shard.adapter(adapter, self.weight_names)


def load_stages(
    resolved: ResolvedModel,
    plan: Plan,
    stages: Sequence[int],
    *,
    tp_group: TPGroup = _ONE_RANK,
    device: torch.device | None = None,
    check_health: Callable[[], None] = lambda: None,
) -> LoadedShard:
    """Give the model the weights and rotary tables of some stages, but no cache.

    Args:
        resolved: The model.
        plan: Where its blocks go.
        stages: Indices into `plan.stages`. The first rank of stage 0 also gets all that is outside the blocks.
        tp_group: This process's rank within a stage.
        device: This process's own name for the stage's device, if the plan has another rank's.
        check_health: Called between weights, and may raise to end the load.
    """
    shard = ModelShard(resolved.model, tp_group)
    model = shard.model
    devices: dict[int | None, torch.device] = {}  # by layer
    for stage in (plan.stages[index] for index in stages):
        devices |= dict.fromkeys(stage.blocks, device or stage.device)
    if 0 in stages and tp_group.rank == 0:
        devices[None] = plan.root
    stored = shard.weight_specs(resolved.loader.weight_specs())
    on_device = {each: specs_on(each, stored, resolved.options.load) for each in set(devices.values())}
    specs = {name: on_device[devices[spec.layer]][name] for name, spec in stored.items() if spec.layer in devices}
    loaded = LoadedShard(shard, {*specs, HEAD} if None in devices else set(specs))
    merged = resolved.merged_adapter

    model.clear_kv_cache()
    with writing_weights():
        resolved.loader.load_weights(model, specs, check_health)
        shard.drop_absent_biases()
        for layer, block in enumerate(model.blocks):
            if layer in devices and tp_group.ranks == 1:
                block.to(devices[layer])  # buffers of modules that a user put in
        move_lora(model.module, keep=resolved.source is None)
        if merged is not None:
            merge(model.require_native("adapters"), loaded.adapter(merged))
        if isinstance(model, GPT):
            model.update_config()
        model.max_seq_length = plan.max_seq_length
    return loaded


def load_model(resolved: ResolvedModel, topology: Topology) -> Plan:
    """Plan and load a whole model in this process, with the hooks that carry `model(x)` from device to device."""
    plan = plan_and_download(resolved, topology)
    load_stages(resolved, plan, range(len(plan.stages)))
    install_transfer_hooks(resolved.model, plan)
    return plan
