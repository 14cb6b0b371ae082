"""Estimate one stream's decode, whose time goes in reading each weight that a token uses."""

from collections import Counter
from collections.abc import Mapping, Sequence

from litgen.planner.planner import Planner

# The share of a plain read's bandwidth that decoding reaches: 0.70 to 0.96 on one CPU. No GPU has been measured.
_EFFICIENCY = 0.8


def bytes_read_by_device(planner: Planner, rank_devices: Sequence[str]) -> list[Counter[str]]:
    """Count what each device reads for a token, in each of the phases that follow one another.

    Args:
        planner: Its plan's stages are the first phases, and the head is the last.
        rank_devices: The device of each rank of each stage. Ranks on one device share its bandwidth.
    """
    tp_size = planner.topology.tp_size
    phases = []
    for index, num_bytes in enumerate(planner.block_read_bytes(planner.plan.stages)):
        phase: Counter[str] = Counter()
        for device in rank_devices[index * tp_size : (index + 1) * tp_size]:
            phase[device] += num_bytes
        phases.append(+phase)  # a stage with no blocks needs no figure
    return [*phases, Counter({rank_devices[0]: planner.head_read_bytes})]


def decode_tokens_per_second(phases: Sequence[Counter[str]], bandwidths: Mapping[str, float | None]) -> float | None:
    """Divide the bytes by each device's bytes a second. Return `None` if a device that reads has no figure."""
    seconds = 0.0
    for phase in phases:
        slowest = 0.0
        for device, num_bytes in phase.items():
            bandwidth = bandwidths[device]
            if bandwidth is None:
                return None
            slowest = max(slowest, num_bytes / bandwidth)
        seconds += slowest
    return _EFFICIENCY / seconds
