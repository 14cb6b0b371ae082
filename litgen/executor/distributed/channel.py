"""Carry calls and replies between rank 0 and one worker, as JSON and raw bytes, never pickles."""

import json
import math
import struct
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from litgen.executor.distributed.groups import Group, GroupError
from litgen.executor.distributed.watchdog import Watchdog

# A receiver must know each transfer's size. So a message opens with a packet of a fixed size, which holds a header and
# usually all the rest. A heartbeat is a packet with no JSON.
_PACKET_BYTES = 8192
_HEADER = struct.Struct("<QQ?")  # bytes of JSON, bytes of payload, and whether the sender is blocked

Json = dict[str, Any]


class ChannelError(Exception):
    """The other end has gone, or is silent."""


class RpcChannel:
    """One end of a channel. The ends take turns, and the one whose turn it is sends heartbeats until it speaks.

    Args:
        group: The two ranks. The channel aborts it on closing.
        speaks_first: It is this end's turn.
        times_out: If not, this end waits for ever for a silent peer.
        is_blocked: Tells each heartbeat whether this rank is waiting to pass activations.
        on_lost: Called from another thread if a heartbeat cannot be delivered.
    """

    def __init__(
        self,
        group: Group,
        *,
        speaks_first: bool = False,
        times_out: bool = True,
        is_blocked: Callable[[], bool] = lambda: False,
        on_lost: Callable[[], None] = lambda: None,
    ) -> None:
        self.watchdog = Watchdog(group.abort, is_excused=lambda: not times_out)
        self.is_peer_stalled = False  # it has not taken our last heartbeat
        self.is_peer_blocked = False  # as its last heartbeat said
        self._group = group
        self._is_blocked = is_blocked
        self._on_lost = on_lost
        self._send_lock = threading.Lock()
        self._turn_began = math.inf  # while it is the peer's
        if speaks_first:
            self._turn_began = time.monotonic()
        self._closed = threading.Event()
        self._heartbeats = threading.Thread(target=self._send_heartbeats, name="litgen-heartbeat", daemon=True)
        self._heartbeats.start()

    def send(self, message: Json, payload: bytes = b"") -> None:
        """Send a message, which ends this end's turn."""
        text = json.dumps(message).encode()
        data = _HEADER.pack(len(text), len(payload), False) + text + payload
        with self._send_lock, self._errors():
            self._turn_began = math.inf
            self._send_bytes(data[:_PACKET_BYTES].ljust(_PACKET_BYTES))
            if len(data) > _PACKET_BYTES:
                self._send_bytes(data[_PACKET_BYTES:])

    def receive(self) -> tuple[Json, bytearray]:
        """Wait for the peer's next message, and return it with its payload."""
        with self._errors():
            text_size = 0
            while not text_size:
                data = self._receive_bytes(_PACKET_BYTES)
                text_size, payload_size, self.is_peer_blocked = _HEADER.unpack_from(data)
            text_end = _HEADER.size + text_size
            end = text_end + payload_size
            if end > _PACKET_BYTES:
                data = data + self._receive_bytes(end - _PACKET_BYTES)
        self._turn_began = time.monotonic()
        return json.loads(data[_HEADER.size : text_end]), data[text_end:end]

    def close(self) -> None:
        """End any wait, and stop the heartbeats."""
        self._closed.set()
        self._group.abort()
        self._heartbeats.join(1)  # a daemon thread that frees a process group as Python exits aborts the process
        self.watchdog.close()

    def _send_bytes(self, data: bytes) -> None:
        tensor = torch.frombuffer(bytearray(data), dtype=torch.uint8)
        with self.watchdog.timed():
            self._group.wait(self._group.isend(tensor))

    def _receive_bytes(self, size: int) -> bytearray:
        data = bytearray(size)
        with self.watchdog.timed():
            self._group.wait(self._group.irecv(torch.frombuffer(data, dtype=torch.uint8)))
        return data

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except GroupError as error:
            if self.watchdog.has_expired or "timed out" in str(error).lower():
                raise ChannelError(f"said nothing for {self.watchdog.limit_seconds} s") from None
            raise ChannelError("has gone") from None

    def _send_heartbeats(self) -> None:
        interval = self.watchdog.limit_seconds / 4
        while not self._closed.wait(interval):
            with self._send_lock:
                if time.monotonic() - self._turn_began < interval:
                    continue
                self.is_peer_stalled = True
                try:
                    self._send_bytes(_HEADER.pack(0, 0, self._is_blocked()).ljust(_PACKET_BYTES))
                except GroupError:  # the next message will report it
                    self._on_lost()
                    return
                finally:
                    self.is_peer_stalled = False
