"""Messages between the first rank and one other: JSON and tensors, never pickles."""

import json
import math
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from litgen.executor.distributed.rendezvous import heartbeat_timeout
from litgen.executor.distributed.watchdog import FOR_EVER, Watchdog

_DTYPES = {str(dtype): dtype for dtype in (torch.int32, torch.float32, torch.bfloat16, torch.float16)}
_FIRST_BYTES = 8192  # a decode step fits in one send
_ALIGNMENT = 16

Message = dict[str, Any]


class ChannelError(Exception):
    """The other end has gone, or is silent."""


def _padded(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


class RpcChannel:
    """The two ends take turns. The one that owes a message sends empty ones meanwhile, so silence means trouble."""

    def __init__(self, group: Any, *, patient: bool = False, owes: bool = False) -> None:
        """A `patient` end waits for ever."""
        self._group, self._peer = group, 1 - group.rank()
        self._limit = FOR_EVER if patient else heartbeat_timeout()
        self.watchdog = Watchdog(group, is_excused=lambda: patient)
        self.is_peer_stalled = False  # it has not taken the last heartbeat
        self.gpu_group: Any = None  # if set, it carries the tensors that are on GPUs
        self.gpu: torch.device | None = None
        self._lock, self._closed = threading.Lock(), threading.Event()
        self._owed_since = time.monotonic() if owes else math.inf
        self._keeper = threading.Thread(target=self._keep_alive, name="litgen-line", daemon=True)
        self._keeper.start()

    def close(self) -> None:
        self._closed.set()
        self._keeper.join(1)  # a daemon thread that frees a process group as Python exits aborts the process
        self.watchdog.close()

    def send(self, message: Message, tensors: Sequence[Tensor] = ()) -> None:
        direct = [self.gpu_group is not None and tensor.is_cuda for tensor in tensors]
        kinds = [(str(tensor.dtype), tensor.shape, flag) for tensor, flag in zip(tensors, direct, strict=True)]
        text = json.dumps([message, kinds]).encode()
        parts = [torch.frombuffer(bytearray(text), dtype=torch.uint8)]
        parts += [t.cpu().flatten().view(torch.uint8) for t, flag in zip(tensors, direct, strict=True) if not flag]
        start, size = _ALIGNMENT, _ALIGNMENT + sum(_padded(len(part)) for part in parts)
        packet = torch.zeros(max(size, _FIRST_BYTES), dtype=torch.uint8, device="cpu")
        packet[:_ALIGNMENT].view(torch.int64).numpy()[:] = size, len(text)
        for part in parts:
            packet[start : start + len(part)] = part
            start += _padded(len(part))
        with self._lock, self._errors():
            self._owed_since = math.inf
            for piece in filter(len, (packet[:_FIRST_BYTES], packet[_FIRST_BYTES:])):
                self.watchdog.wait(self._group.send([piece], self._peer, 0))
            for tensor in (tensor for tensor, flag in zip(tensors, direct, strict=True) if flag):
                self.gpu_group.send([tensor.contiguous()], self._peer, 0).wait(self._limit)

    def receive(self) -> tuple[Message, list[Tensor]]:
        with self._errors():
            size = 0
            while not size:
                packet = self._bytes(_FIRST_BYTES)
                size, length = packet[:_ALIGNMENT].view(torch.int64).tolist()
            packet = torch.cat([packet, self._bytes(size - _FIRST_BYTES)]) if size > _FIRST_BYTES else packet
            message, kinds = json.loads(packet[_ALIGNMENT : _ALIGNMENT + length].numpy().tobytes())
            start, tensors = _ALIGNMENT + _padded(length), []
            for name, shape, is_direct in kinds:
                if is_direct:
                    tensors.append(torch.empty(shape, dtype=_DTYPES[name], device=self.gpu))
                    self.gpu_group.recv(tensors[-1:], self._peer, 0).wait(self._limit)
                    continue
                count = math.prod(shape) * _DTYPES[name].itemsize
                tensors.append(packet[start : start + count].view(_DTYPES[name]).view(shape))
                start += _padded(count)
        self._owed_since = time.monotonic()
        return message, tensors

    def _bytes(self, count: int) -> Tensor:
        buffer = torch.empty(count, dtype=torch.uint8, device="cpu")
        self.watchdog.wait(self._group.recv([buffer], self._peer, 0))
        return buffer

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            is_silent = self.watchdog.has_expired or "timed out" in str(error).lower()
            raise ChannelError(
                f"said nothing for {self._limit.total_seconds():.0f} s" if is_silent else "has gone"
            ) from None

    def _keep_alive(self) -> None:
        interval = heartbeat_timeout().total_seconds() / 4
        while not self._closed.wait(interval):
            with self._lock:
                if time.monotonic() - self._owed_since >= interval:
                    try:
                        empty = torch.zeros(_FIRST_BYTES, dtype=torch.uint8, device="cpu")
                        self.is_peer_stalled = True
                        self.watchdog.wait(self._group.send([empty], self._peer, 0))
                    except RuntimeError:  # the next real message will find out
                        return
                    finally:
                        self.is_peer_stalled = False
