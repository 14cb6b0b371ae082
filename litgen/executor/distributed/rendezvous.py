"""Where ranks find each other, and the process groups that they form there. PyTorch's default group is left alone."""

import os
import socket
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from litgen.cluster import Cluster
from litgen.errors import LitgenError

JOIN_SECONDS = 300  # for every rank to start


def heartbeat_timeout() -> timedelta:
    """How long a rank that owes an answer may say nothing. One that is at work says so four times as often."""
    given = os.environ.get("LITGEN_RANK_TIMEOUT", "60")
    if not given.isdecimal() or not 1 <= int(given) <= 10**7:
        raise LitgenError(f"LITGEN_RANK_TIMEOUT must be a whole number of seconds, not {given!r}.")
    return timedelta(seconds=int(given))


class Rendezvous:
    def __init__(self, store: Any, address: str | None) -> None:
        """`address` is the one to listen on; `None` leaves it to GLOO_SOCKET_IFNAME."""
        self.store, self._address = store, address
        if address == "127.0.0.1":
            os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")

    @classmethod
    def on_this_host(cls, path: str) -> "Rendezvous":
        return cls(dist.FileStore(path), "127.0.0.1")  # a TCPStore would listen on every interface

    @classmethod
    def of_cluster(cls, cluster: Cluster) -> "Rendezvous":
        is_host = cluster.rank == 0 and not cluster.has_store
        options: dict[str, Any] = {}
        try:
            if is_host and cluster.is_one_host:
                options["master_listen_fd"] = socket.create_server(("127.0.0.1", cluster.port)).detach()
            limit = timedelta(seconds=JOIN_SECONDS)
            store = dist.TCPStore(cluster.address, cluster.port, None, is_host, limit, False, **options)
            address = "127.0.0.1" if cluster.is_one_host else _address_towards(cluster)
        except (RuntimeError, OSError) as error:
            reason = str(error).partition("\n")[0]
            raise LitgenError(
                f"Rank {cluster.rank} cannot meet at {cluster.address}:{cluster.port}: {reason}"
            ) from None
        return cls(dist.PrefixStore(f"litgen/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store), address)

    def group(self, name: str, members: Sequence[int], rank: int, *, on_gpus: bool = False) -> Any:
        """Every member must call this, and the ranks of a group in the same order."""
        place = dist.PrefixStore(f"{name}/{on_gpus}", self.store), members.index(rank), len(members)
        backend: Any = dist.ProcessGroupNCCL if on_gpus else dist.ProcessGroupGloo
        options = backend.Options() if on_gpus else backend._Options()
        options._timeout = heartbeat_timeout()
        if not on_gpus:
            interface = {"interface": os.environ.get("GLOO_SOCKET_IFNAME", "").partition(",")[0]}
            options._devices = [backend.create_device(**{"hostname": self._address} if self._address else interface)]
        return backend(*place, options)


def _address_towards(cluster: Cluster) -> str | None:
    """This host's address on the route to the first. Its own name often resolves to loopback."""
    if os.environ.get("GLOO_SOCKET_IFNAME"):
        return None
    family, *_, first = socket.getaddrinfo(cluster.address, cluster.port, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect(first)  # which sends nothing
        return probe.getsockname()[0]
