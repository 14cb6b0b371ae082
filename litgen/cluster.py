"""Whether `torchrun` or SLURM started this process as one of several. Fabric is imported only if one seems to have."""

import os
from functools import cache
from typing import NamedTuple


class Cluster(NamedTuple):
    rank: int
    size: int
    local_rank: int
    address: str  # of the first rank's host
    port: int
    is_one_host: bool
    has_store: bool  # the launcher runs one at that address


@cache
def detect() -> Cluster | None:
    if not {"TORCHELASTIC_RUN_ID", "SLURM_NTASKS"} & set(os.environ):
        return None
    from lightning.fabric.plugins.environments import SLURMEnvironment, TorchElasticEnvironment

    if TorchElasticEnvironment.detect():
        found: TorchElasticEnvironment | SLURMEnvironment = TorchElasticEnvironment()
        is_one_host = os.environ.get("LOCAL_WORLD_SIZE") == os.environ["WORLD_SIZE"]
    elif SLURMEnvironment.detect() and "SLURM_STEP_ID" in os.environ:  # without `srun`, a batch script is one process
        found, is_one_host = SLURMEnvironment(), os.environ.get("SLURM_NNODES") == "1"
    else:
        return None
    if found.world_size() == 1:
        return None
    has_store = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    address = "127.0.0.1" if is_one_host and not has_store else found.main_address
    ranks = found.global_rank(), found.world_size(), found.local_rank()
    return Cluster(*ranks, address, found.main_port, is_one_host, has_store)
