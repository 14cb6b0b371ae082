"""What a load would do, from the config alone."""

import os
from collections.abc import Sequence
from typing import TypedDict

import torch

from litgen.errors import LitgenError
from litgen.loader.load import make_advisor
from litgen.loader.resolve import ResolvedModel, build_model
from litgen.loader.threads import limit_threads
from litgen.ops.bandwidth import measure_bandwidth
from litgen.options import LLMOptions
from litgen.planner.budgets import DeviceInfo, query_rank
from litgen.planner.devices import as_count, gpu_count
from litgen.planner.memory_estimate import process_bytes
from litgen.planner.planner import Planner
from litgen.planner.speed_estimate import bytes_read_by_device, decode_tokens_per_second
from litgen.planner.topology import distributed_topology, local_topology, rank_device_names
from litgen.source import as_source


class RankReport(TypedDict):
    rank: int
    device: str


class StageReport(TypedDict):
    device: str
    blocks: int
    first_block: int
    weight_bytes: int
    cache_bytes: int
    working_bytes: int
    usable_bytes: int
    ranks: list[RankReport]  # empty with one process


class BandwidthReport(TypedDict):
    device: str
    bytes_per_second: float | None
    is_measured: bool


class PlanReport(TypedDict):
    fits: bool
    stages: list[StageReport]
    max_seq_length: int
    cache_tokens: int
    process_bytes: int
    download_bytes: int
    shortfall_bytes: int
    advice: str | None
    fixes: list[list[str]]  # each is the words to add to the command line; empty if the model fits
    decode_tokens_per_second: float | None  # of one stream; `None` if it does not fit or a bandwidth is unknown
    bandwidths: list[BandwidthReport]  # of the devices that a token passes; empty if the model does not fit


def _given_bandwidths(given: int | Sequence[int] | None, devices: Sequence[str]) -> dict[str, int]:
    """Match the user's figures to the devices. The CPU beside GPUs takes only a figure that is listed for it."""
    if given is None:
        return {}
    distinct = list(dict.fromkeys(devices))
    gpus = [device for device in distinct if device != "cpu"]
    if isinstance(given, int):
        return dict.fromkeys(gpus or distinct, given)
    for named in (distinct, gpus):
        if len(named) == len(given):
            return dict(zip(named, given, strict=True))
    raise LitgenError(f"bandwidth has {len(given)} entries for the devices {', '.join(distinct)}.")


def _bandwidth_report(name: str, given: int | None) -> BandwidthReport:
    """Take the user's figure, or else measure the device if it is here."""
    device = torch.device(name)
    is_absent = device.type == "cuda" and device.index >= gpu_count()
    if given is not None or is_absent:
        return BandwidthReport(device=name, bytes_per_second=given, is_measured=False)
    limit_threads()  # as a load does
    measured = measure_bandwidth(device)
    return BandwidthReport(device=name, bytes_per_second=measured, is_measured=measured is not None)


def _estimate_speed(
    planner: Planner, rank_devices: Sequence[str], bandwidth: int | Sequence[int] | None
) -> tuple[float | None, list[BandwidthReport]]:
    """Return one stream's tokens a second, and the bandwidths that it follows from."""
    given = _given_bandwidths(bandwidth, rank_devices)
    if planner.plan.shortfall:
        return None, []
    phases = bytes_read_by_device(planner, rank_devices)
    readers = [device for device in dict.fromkeys(rank_devices) if any(device in phase for phase in phases)]
    reports = [_bandwidth_report(device, given.get(device)) for device in readers]
    speed = decode_tokens_per_second(phases, {report["device"]: report["bytes_per_second"] for report in reports})
    return speed, reports


def _cpu_notice(options: LLMOptions) -> str | None:
    """Say so if a count of devices, whose sizes were likely meant for cards, stands for the CPU."""
    count = as_count(options.load.devices)
    if count is None or options.load.max_memory is None or gpu_count():
        return None
    cards = ",".join(f"cuda:{index}" for index in range(count))
    return f"This machine has no GPU, so this plan is for the CPU. To plan for cards, name them: --devices {cards}."


def plan_report(
    checkpoint: str | os.PathLike[str], options: LLMOptions, bandwidth: int | Sequence[int] | None = None
) -> PlanReport:
    """Describe the plan as plain data. With `max_memory`, the devices need not be this machine's.

    `bandwidth` is in bytes a second: one figure for every GPU, or one for each device.
    """
    source = as_source(checkpoint, options.load)
    resolved = ResolvedModel(build_model(source), source, options)
    ranks: list[DeviceInfo] = []
    if options.parallel.ranks == 1:
        topology = local_topology(resolved.model, options.load, is_here=False)
    else:
        names = rank_device_names(resolved.model, options)
        ranks = [query_rank(name, rank, is_here=options.load.max_memory is None) for rank, name in enumerate(names)]
        topology = distributed_topology(ranks, options)
    advisor = make_advisor(resolved, topology)
    plan = advisor.planner.plan
    rank_devices = [rank.device for rank in ranks] or topology.device_names
    speed, bandwidths = _estimate_speed(advisor.planner, rank_devices, bandwidth)
    fixes = advisor.find_fixes() if plan.shortfall else []
    advice = str(advisor.error(fixes)) if plan.shortfall else advisor.offload_notice()

    stages = []
    for index, stage in enumerate(plan.stages):
        if index and not stage.blocks and options.load.devices == "auto":
            continue
        members = [rank for rank in range(len(ranks)) if rank // topology.tp_size == index]
        report = StageReport(
            device=str(stage.device),
            blocks=len(stage.blocks),
            first_block=stage.blocks.start,
            weight_bytes=stage.weight_bytes,
            cache_bytes=stage.cache_bytes,
            working_bytes=stage.working_bytes,
            usable_bytes=stage.usable_bytes,
            ranks=[RankReport(rank=rank, device=ranks[rank].device) for rank in members],
        )
        stages.append(report)
    return PlanReport(
        fits=not plan.shortfall,
        stages=stages,
        max_seq_length=plan.max_seq_length,
        cache_tokens=plan.cache_tokens,
        process_bytes=process_bytes(resolved.model.config),
        download_bytes=source.download_bytes(),
        shortfall_bytes=plan.shortfall,
        advice=" ".join(filter(None, [_cpu_notice(options), advice])) or None,
        fixes=[fix.flags for fix in fixes],
        decode_tokens_per_second=speed,
        bandwidths=bandwidths,
    )
