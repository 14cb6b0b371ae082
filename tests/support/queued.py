"""A stand-in for CUDA on the simulated devices, as unhelpful as CUDA is allowed to be.

Work is queued on streams and runs only when the host waits, in a random order that respects nothing but streams and
events. Fresh memory holds rubbish until the work that fills it has run. Memory that the host drops is spoilt as soon as
the stream that allocated it gets there. Graphs replay the very work that was captured, on the very same memory.
"""

import contextlib
import random
import threading
import weakref
from collections import deque

import torch
from torch.utils import _pytree as pytree

from tests.support.simulated import Remote, Simulation, aten


def spoil(tensor):
    return tensor.fill_(torch.nan if tensor.is_floating_point() else 1)


class Stream:
    def __init__(self, runtime, device):
        self.runtime = runtime
        self.device = device
        self.queue = deque()
        self.capture = None
        runtime.streams.append(self)

    def put(self, work, ready=lambda: True):
        with self.runtime.lock:
            (self.queue if self.capture is None else self.capture).append((work, ready))

    def launch(self, work):
        if self.capture is None:
            self.runtime.launches += 1
        self.put(work)

    def wait_event(self, event):
        self.put(lambda: None, lambda: event.passed)

    def wait_stream(self, other):
        self.wait_event(Event(self.runtime).record(other))

    def synchronize(self):
        if self.capture is not None:
            raise RuntimeError("operation not permitted when stream is capturing")
        self.runtime.run_until(lambda: not self.queue)


class Event:
    def __init__(self, runtime):
        self.runtime = runtime
        self.passed = False

    def record(self, stream):
        stream.put(lambda: setattr(self, "passed", True))
        return self

    def synchronize(self):
        self.runtime.waits.append(sum(bool(stream.queue) for stream in self.runtime.streams))
        self.runtime.run_until(lambda: self.passed)

    def elapsed_time(self, later):
        assert self.passed and later.passed
        return 1.0


class Graph:
    def __init__(self, runtime):
        self.runtime = runtime
        self.work = []

    def capture_begin(self, pool, capture_error_mode):
        self.runtime.current_stream().capture = self.work

    def capture_end(self):
        self.runtime.current_stream().capture = None

    def replay(self):
        self.runtime.replays += 1
        for work in self.work:
            self.runtime.current_stream().put(*work)


class Runtime:
    """The part of `torch.cuda` that litgen uses."""

    def __init__(self, seed, broken=()):
        self.random = random.Random(seed)
        self.broken = broken
        self.lock = threading.RLock()
        self.streams = []
        self.defaults = {}
        self.local = threading.local()
        self.replays = 0
        self.launches = 0  # of kernels and copies, outside graphs
        self.cache_flushes = 0
        self.waits = []

    def Stream(self, device):
        return Stream(self, device)

    def Event(self, enable_timing):
        return Event(self)

    def CUDAGraph(self):
        return Graph(self)

    def device(self, device):
        return contextlib.nullcontext()

    def empty_cache(self):
        self.cache_flushes += 1

    def graph_pool_handle(self):
        return None

    def default_stream(self, device):
        if device not in self.defaults:
            self.defaults[device] = Stream(self, device)
        return self.defaults[device]

    def current_stream(self, device=None):
        entered = [stream for stream in getattr(self.local, "entered", ()) if device in (None, stream.device)]
        return entered[-1] if entered else self.default_stream(device)

    @contextlib.contextmanager
    def stream(self, stream):
        before = getattr(self.local, "entered", ())
        self.local.entered = (*before, stream)
        try:
            with Queued(self):  # a dispatch mode belongs to one thread
                yield
        finally:
            self.local.entered = before

    def synchronize(self, device):
        self.run_until(lambda: not any(stream.queue for stream in self.streams if stream.device == device))

    def run_until(self, done):
        with self.lock, torch.utils._python_dispatch._disable_current_modes():
            while not done():
                ready = [stream for stream in self.streams if stream.queue and stream.queue[0][1]()]
                assert ready, "deadlock"
                stream = self.random.choice(ready)
                for _ in range(self.random.choice([1, 10, 1000])):
                    if stream.queue and stream.queue[0][1]() and not done():
                        stream.queue.popleft()[0]()

    def allocate(self, like, device):
        """Rubbish, with a life that is tied to the current stream."""
        values = spoil(torch.empty_strided(like.shape, like.stride(), dtype=like.dtype))
        stream = self.current_stream(device)
        remote = Remote(values, device)
        if stream.capture is None:
            remote.block = Block()
            weakref.finalize(remote.block, lambda: stream.queue.append((lambda: spoil(values), lambda: True)))
        return remote

    def launch(self, kernel, grid, arguments, constants):
        values = pytree.tree_map_only(Remote, lambda tensor: tensor.values, arguments)
        assert len({a.device for a in arguments if isinstance(a, torch.Tensor)}) == 1
        self.current_stream(arguments[0].device).launch(lambda: kernel[grid](*values, **constants))


class Block:
    """Lives for as long as any view of an allocation does."""


class Queued(Simulation):
    def __init__(self, runtime):
        super().__init__()
        self.runtime = runtime

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        remotes = [leaf for leaf in pytree.tree_leaves((args, kwargs)) if isinstance(leaf, Remote)]
        home = kwargs.get("device") or (remotes[0].device if remotes else torch.device("cpu"))
        if (
            op.is_view
            or op.overloadpacket is aten._has_compatible_shallow_copy_type
            or not (remotes or home.type == "sim")
        ):
            result = super().__torch_dispatch__(op, types, args, kwargs)
            for view in pytree.tree_leaves(result) if remotes else ():
                if isinstance(view, Remote) and not hasattr(view, "block"):
                    view.block = getattr(remotes[0], "block", None)
            return result
        with torch.utils._python_dispatch._disable_current_modes():
            if op is aten.copy_.default:
                return self._copy(*args, **kwargs)
            if op is aten._to_copy.default and home != args[0].device:
                blank = torch.empty(args[0].shape, dtype=kwargs.get("dtype") or args[0].dtype)
                target = self.runtime.allocate(blank, home) if home.type == "sim" else spoil(blank)
                return self._copy(target, args[0], kwargs.get("non_blocking", False))
            return self._compute(op, args, kwargs, home, remotes)

    def _copy(self, target, source, non_blocking=False):
        devices = [tensor.device for tensor in (source, target) if isinstance(tensor, Remote)]
        first, last = (self.runtime.current_stream(device) for device in (devices[0], devices[-1]))
        to, values = (tensor.values if isinstance(tensor, Remote) else tensor for tensor in (target, source))
        if first is not last:  # PyTorch makes each end wait for the other
            first.wait_stream(last)
        first.launch(lambda: to.zero_() if tuple(map(str, devices)) in self.runtime.broken else to.copy_(values))
        if first is not last:
            last.wait_stream(first)
        if len(devices) == 1 and not non_blocking:
            first.synchronize()
        return target

    def _compute(self, op, args, kwargs, home, remotes):
        tensors = [leaf for leaf in pytree.tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        assert all(tensor.device == home for tensor in tensors if tensor.dim() or isinstance(tensor, Remote)), op
        stream = self.runtime.current_stream(home)
        args, kwargs = pytree.tree_map_only(Remote, lambda tensor: tensor.values, (args, kwargs))
        kwargs |= {"device": torch.device("cpu")} if "device" in kwargs else {}
        if op.overloadpacket in (aten._local_scalar_dense, aten.equal):
            stream.synchronize()
            return op(*args, **kwargs)
        if op._schema.is_mutable:
            stream.launch(lambda: op(*args, **kwargs))
            return next(remote for remote in remotes if remote.values is kwargs.get("out", args[0]))
        blanks = pytree.tree_map_only(torch.Tensor, torch.zeros_like, (args, kwargs))
        result = pytree.tree_map_only(
            torch.Tensor, lambda t: self.runtime.allocate(t, home), op(*blanks[0], **blanks[1])
        )
        if "empty" not in op.__name__:
            outputs = [remote.values for remote in pytree.tree_leaves(result)]
            stream.launch(
                lambda: [a.copy_(b) for a, b in zip(outputs, pytree.tree_leaves(op(*args, **kwargs)), strict=True)]
            )
        return result
