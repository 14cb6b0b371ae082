"""What a load would do, from the config alone."""

import os
from typing import Any

from litgen.executor.distributed.device_info import check_parallel, device_names, parallel_planner, query_device
from litgen.loader.load import adapter_to_merge, model_on_meta, origin_of, planner_for, spill_notice, with_adapters
from litgen.lora.reader import read_adapters
from litgen.options import AdapterOptions, ContextOptions, LoadOptions, ParallelOptions, pick
from litgen.planner.memory_estimate import process_bytes
from litgen.source import as_source


def forecast(checkpoint: str | os.PathLike[str], **options: Any) -> dict[str, Any]:
    """The plan as plain data. With `max_memory`, the devices need not be this machine's."""
    loading, context = pick(LoadOptions, options), pick(ContextOptions, options)
    source = as_source(checkpoint, loading)
    model = model_on_meta(source)
    adapters = list(read_adapters(model, source, pick(AdapterOptions, options)).values())
    forms, merged = origin_of(model, source, loading).forms(), adapter_to_merge(model, source, loading)
    parallel, ranks = pick(ParallelOptions, options), []
    if parallel.ranks == 1:
        forms = with_adapters(model, forms, adapters, merged, loading)
        planner = planner_for(model, forms, loading, context.max_seq_length, context.max_batch_size, here=False)
    else:
        whole = check_parallel(model, loading, parallel, context.max_seq_length)
        names = device_names(loading, parallel.ranks)
        seats = [query_device(name, rank, here=loading.max_memory is None) for rank, name in enumerate(names)]
        planner = parallel_planner(whole, forms, adapters, merged, seats, loading, parallel, context)
        ranks = [{"rank": rank, "device": seat.device} for rank, seat in enumerate(seats)]
    plan, download = planner.plan, source.download_bytes()
    stages = [
        {
            "device": str(stage.device),
            "blocks": len(stage.blocks),
            "first_block": stage.blocks.start,
            "weight_bytes": stage.weight_bytes,
            "cache_bytes": stage.cache_bytes,
            "working_bytes": stage.working_bytes,
            "usable_bytes": stage.room,
            "ranks": ranks[index * parallel.tensor_parallel :][: parallel.tensor_parallel],
        }
        for index, stage in enumerate(plan.stages)
        if stage.blocks or not index or loading.devices != "auto"
    ]
    return {
        "fits": not plan.shortfall,
        "stages": stages,
        "max_seq_length": plan.length,
        "cache_tokens": plan.cache_tokens,
        "process_bytes": process_bytes(model.config),
        "download_bytes": download,
        "shortfall_bytes": plan.shortfall,
        "advice": planner.refusal() if plan.shortfall else spill_notice(planner, 0),
    }
