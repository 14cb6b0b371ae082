"""Where ranks find each other and form process groups. PyTorch's default group is left alone."""

import os
import socket
from collections.abc import Sequence
from datetime import timedelta

import torch.distributed as dist

from litgen.cluster import Cluster
from litgen.errors import LitgenError
from litgen.executor.distributed.groups import GlooGroup, Group, NcclGroup, gloo_backend, nccl_backend
from litgen.executor.distributed.watchdog import heartbeat_timeout

JOIN_SECONDS = 300  # for every rank to start
_LOOPBACK = "127.0.0.1"


def first_line(error: Exception) -> str:
    """Leave out the stack trace that PyTorch puts in a message."""
    return str(error).partition("\n")[0]


class Rendezvous:
    """A store that every rank can reach.

    Args:
        store: The ranks leave their addresses here.
        address: This rank's, to listen on. `None` leaves it to GLOO_SOCKET_IFNAME.
    """

    def __init__(self, store: dist.Store, address: str | None) -> None:
        self.store = store
        self._address = address
        if address == _LOOPBACK:
            os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")

    @classmethod
    def on_this_host(cls, path: str) -> "Rendezvous":
        """Meet in a file, since a `TCPStore` would listen on every interface."""
        return cls(dist.FileStore(path), _LOOPBACK)

    @classmethod
    def of_cluster(cls, cluster: Cluster) -> "Rendezvous":
        """Meet at the address that `torchrun` or SLURM gave."""
        try:
            store = _open_tcp_store(cluster)
            address = _own_address(cluster)
        except (RuntimeError, OSError) as error:
            raise LitgenError(
                f"Rank {cluster.rank} cannot meet at {cluster.address}:{cluster.port}: {first_line(error)}"
            ) from None
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")  # torchrun's store outlives a restart
        return cls(dist.PrefixStore(f"litgen/{attempt}", store), address)

    def channel_group(self, worker: int, rank: int) -> Group:
        """Join the gloo group of rank 0 and one worker, as either of them."""
        return self.group(f"channel {worker}", [0, worker], rank, join_seconds=heartbeat_timeout())

    def group(
        self, name: str, members: Sequence[int], rank: int, *, on_gpus: bool = False, join_seconds: int = JOIN_SECONDS
    ) -> Group:
        """Join a group, on NCCL if it is `on_gpus`. It waits for the other members, so all join in the same order."""
        store = dist.PrefixStore(name, self.store)
        index = members.index(rank)
        if on_gpus:
            return NcclGroup(nccl_backend(store, index, len(members)))
        return GlooGroup(gloo_backend(store, index, len(members), address=self._address, join_seconds=join_seconds))


def _open_tcp_store(cluster: Cluster) -> dist.TCPStore:
    """Connect to the launcher's store. If it has none, rank 0 serves one."""
    is_server = cluster.rank == 0 and not cluster.has_store
    listener = None
    if is_server and cluster.is_one_host:
        listener = socket.create_server((_LOOPBACK, cluster.port)).detach()
    return dist.TCPStore(
        cluster.address,
        cluster.port,
        is_master=is_server,
        timeout=timedelta(seconds=JOIN_SECONDS),
        wait_for_workers=False,
        master_listen_fd=listener,
    )


def _own_address(cluster: Cluster) -> str | None:
    """Find this host's address on the route to the first. Its own name often resolves to loopback."""
    if cluster.is_one_host:
        return _LOOPBACK
    if os.environ.get("GLOO_SOCKET_IFNAME"):
        return None
    family, *_, first_host = socket.getaddrinfo(cluster.address, cluster.port, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect(first_host)  # which sends nothing
        return probe.getsockname()[0]
