"""Detect whether `torchrun` or SLURM started this process as one of several.

Fabric is imported only if one of them seems to have.
"""

import os
from functools import cache
from typing import NamedTuple

_FIRST_SPECIAL_STEP = 0xFFFFFFF0  # SLURM numbers a batch script and the shell of `salloc` from here up


class Cluster(NamedTuple):
    """This process's place among a launcher's ranks, and where they meet."""

    rank: int
    size: int
    local_rank: int
    address: str  # of the first rank's host
    port: int
    is_one_host: bool
    has_store: bool  # the launcher runs one at that address


@cache
def detect() -> Cluster | None:
    """Return this process's place among the launcher's ranks, or `None` if it is alone."""
    if "TORCHELASTIC_RUN_ID" in os.environ:
        return _from_torchrun()
    if "SLURM_NTASKS" in os.environ:
        return _from_slurm()
    return None


def _from_torchrun() -> Cluster | None:
    from lightning.fabric.plugins.environments import TorchElasticEnvironment

    environment = TorchElasticEnvironment()
    if environment.world_size() == 1:
        return None
    is_one_host = os.environ.get("LOCAL_WORLD_SIZE") == os.environ["WORLD_SIZE"]
    has_store = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    if is_one_host and not has_store:
        address = "127.0.0.1"
    else:
        address = environment.main_address
    return Cluster(
        rank=environment.global_rank(),
        size=environment.world_size(),
        local_rank=environment.local_rank(),
        address=address,
        port=environment.main_port,
        is_one_host=is_one_host,
        has_store=has_store,
    )


def _from_slurm() -> Cluster | None:
    """Read the job step that `srun` started, which may be smaller than the job.

    Fabric's `SLURMEnvironment` refuses a step without `--ntasks-per-node` and ignores jobs of certain names.
    """
    step = os.environ.get("SLURM_STEP_ID", "")
    if not step.isdecimal() or int(step) >= _FIRST_SPECIAL_STEP:  # without `srun`, a script is one process
        return None
    if "SLURM_PTY_PORT" in os.environ and any(map(os.isatty, range(3))):  # typed into `srun --pty bash`
        return None
    size = int(os.environ.get("SLURM_STEP_NUM_TASKS") or os.environ["SLURM_NTASKS"])
    if size == 1:
        return None
    is_one_host = (os.environ.get("SLURM_STEP_NUM_NODES") or os.environ.get("SLURM_NNODES")) == "1"
    if is_one_host:
        address = "127.0.0.1"
    else:
        address = os.environ.get("MASTER_ADDR") or _first_slurm_host()
    # Steps of one job may run side by side, so each has a port of its own.
    port = 15000 + (int(os.environ.get("SLURM_JOB_ID", 0)) + 997 * int(step)) % 10000
    return Cluster(
        rank=int(os.environ["SLURM_PROCID"]),
        size=size,
        local_rank=int(os.environ["SLURM_LOCALID"]),
        address=address,
        port=int(os.environ.get("MASTER_PORT", port)),
        is_one_host=is_one_host,
        has_store=False,
    )


def _first_slurm_host() -> str:
    from lightning.fabric.plugins.environments import SLURMEnvironment

    hosts = os.environ.get("SLURM_STEP_NODELIST") or os.environ.get("SLURM_NODELIST", "127.0.0.1")
    return SLURMEnvironment.resolve_root_node_address(hosts)
