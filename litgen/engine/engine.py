"""The loop: schedule a step, run it on the executor, and hand out its tokens."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from litgen.engine.config import SchedulerConfig
from litgen.engine.lora_registry import LoRARegistry
from litgen.engine.proposer import NgramProposer
from litgen.engine.request import Request
from litgen.engine.scheduled import SchedulerOutput, build_model_input
from litgen.engine.scheduler import Scheduler
from litgen.engine.step_lock import StepLock
from litgen.errors import LitgenError, RequestError
from litgen.executor.base import Executor, StageStats, StaleCacheError
from litgen.fork import call_after_fork
from litgen.lora.reader import Adapter
from litgen.ops.memory import OOM_HINT, memory_errors, no_grad_no_autocast


@dataclass(frozen=True, kw_only=True)
class EngineStats:
    num_running: int
    cache_usage: float  # the fraction of the pages that requests hold
    num_draft_tokens: int  # so far
    num_accepted_tokens: int  # of those
    stages: list[StageStats]


class Engine:
    """Runs requests on an executor. Any thread may call it, and one of those that wait runs each step for all."""

    def __init__(self, executor: Executor, config: SchedulerConfig) -> None:
        self.executor = executor
        self.config = config
        self.scheduler = self._new_scheduler()
        self.loras = LoRARegistry(executor)
        self.closed = False
        self._arrivals: deque[Request] = deque()
        self._in_flight: deque[SchedulerOutput] = deque()
        self._lock = StepLock()
        self._is_changing_loras = False
        self._fork_refusal: str | None = None  # why this process, a forked child, cannot use the engine
        call_after_fork(self, type(self)._reset_after_fork)

    def submit(self, requests: Sequence[Request]) -> None:
        """Queue the requests of one call."""
        self._check_usable()
        is_bulk = len(requests) > max(1, self.config.max_batch_size // 4)
        for request in requests:
            request.is_bulk = is_bulk
        self._arrivals.extend(requests)

    def run_until(self, is_ready: Callable[[], bool]) -> None:
        self._lock.run_until(is_ready, self.step)

    def step(self) -> None:
        """Start as many steps as the executor can overlap, then finish the oldest. The caller holds the step lock."""
        with self._reset_on_error():
            self._take_arrivals()
            config = self.scheduler.config
            while len(self._in_flight) < config.num_micro_batches and (scheduled := self.scheduler.schedule()):
                self._start(scheduled)
            if self._in_flight:
                if config.async_scheduling and (scheduled := self.scheduler.schedule_overlapped(self._in_flight[0])):
                    self._start(scheduled)
                self._finish_oldest()
            self.scheduler.free_finished()
        if self.loras.removed:
            self._unload_unused_loras()

    def cancel(self, requests: Iterable[Request]) -> None:
        for request in requests:
            request.fail(LitgenError("The request was cancelled."))
        self._lock.try_run(self.scheduler.free_finished)  # or else the step that is running does it

    def add_loras(self, adapters: Mapping[str, Adapter]) -> None:
        def add() -> None:
            with self._changing_loras():
                self.loras.add(adapters)

        self._lock.run(add)

    def remove_lora(self, name: str) -> None:
        """Take an adapter away from new requests. Its weights go once no request has it."""
        self._lock.run(lambda: self.loras.remove(name))
        self._lock.run(self._unload_unused_loras)

    def stats(self) -> EngineStats:
        scheduler = self.scheduler
        return EngineStats(
            num_running=len(scheduler.running),
            cache_usage=scheduler.kv_cache.usage,
            num_draft_tokens=scheduler.num_draft_tokens,
            num_accepted_tokens=scheduler.num_accepted_tokens,
            stages=self.executor.stats(),
        )

    def close(self) -> None:
        def close() -> None:
            was_closed = self.closed
            self.closed = True
            if not was_closed and self._fork_refusal is None:  # else the devices and workers are the parent's
                self.executor.close()

        self._lock.run(close)

    def _start(self, scheduled: SchedulerOutput) -> None:
        self._in_flight.append(scheduled)
        self.executor.submit(build_model_input(scheduled))

    def _finish_oldest(self) -> None:
        output = self.executor.collect()
        self.scheduler.update(self._in_flight.popleft(), output)

    def _take_arrivals(self) -> None:
        num_arrivals = len(self._arrivals)
        self._rebuild_if_changed(thorough=num_arrivals > 0)
        for _ in range(num_arrivals):
            request = self._arrivals.popleft()
            if not self.loras.is_loaded(request.lora_id):
                request.fail(RequestError(f"The adapter {request.params.adapter!r} was removed."))
            self.scheduler.waiting.append(request)

    def _rebuild_if_changed(self, *, thorough: bool) -> None:
        if self.executor.rebuild_if_changed(thorough=thorough):
            self._reset()

    def _reset(self) -> None:
        self._in_flight.clear()
        self.scheduler.reset(self.config.within(self.executor.capabilities))

    @contextmanager
    def _changing_loras(self) -> Iterator[None]:
        """Finish the steps in flight, so that running requests can go on from where they are after a change."""
        with self._reset_on_error():
            self._rebuild_if_changed(thorough=True)
            while self._in_flight:
                self._finish_oldest()
        self._rebuild_if_changed(thorough=False)  # in case that was the step which could not be recorded
        self._is_changing_loras = True
        try:
            yield
        finally:
            self._is_changing_loras = False

    def _unload_unused_loras(self) -> None:
        requests = (*list(self._arrivals), *self.scheduler.waiting, *self.scheduler.running)
        if unused := self.loras.removed - {request.lora_id for request in requests if not request.done}:
            with self._changing_loras():
                self.loras.unload(unused)

    @contextmanager
    def _reset_on_error(self) -> Iterator[None]:
        """After a failure the cache may be half written. The caller cancels its own requests, and others start over."""
        self._check_usable()
        try:
            with no_grad_no_autocast(), memory_errors(OOM_HINT):
                yield
        except BaseException as error:
            self.executor.invalidate()
            self._reset()
            if not isinstance(error, StaleCacheError):
                raise

    def _new_scheduler(self) -> Scheduler:
        weights = (weight for weight in self.executor.model.module.parameters() if not weight.is_meta)
        dtypes = sorted({str(weight.dtype).removeprefix("torch.") for weight in weights})
        cure = "Use precision bf16-true or 32-true." if "float16" in dtypes else "Check the weights."
        nan_message = f"The model's logits are not finite numbers, with weights in {' and '.join(dtypes)}. {cure}"
        return Scheduler(self.config.within(self.executor.capabilities), NgramProposer(), nan_message)

    def _check_usable(self) -> None:
        if self.closed:
            raise LitgenError("This LLM is closed.")
        if self._fork_refusal is not None:
            raise LitgenError(
                f"This LLM cannot be used in a forked process: {self._fork_refusal}. "
                "Call it from the parent, or start the process with the 'spawn' method and open an LLM there."
            )

    def _reset_after_fork(self) -> None:
        """Drop all that depends on the parent's other threads. The next step starts from an empty cache."""
        if self._lock.is_held_by_this_thread:  # a hook forked, and its step goes on
            return
        was_mid_step = self._lock.is_held
        self._lock = StepLock()
        if self.closed:
            return
        self._fork_refusal = self._fork_refusal or self.executor.reset_after_fork()
        if self._is_changing_loras:
            self._fork_refusal = self._fork_refusal or "another thread was changing its adapters at the time"
        if was_mid_step and self._fork_refusal is None:  # its requests may be half updated
            for request in (*self._arrivals, *self.scheduler.waiting, *self.scheduler.running):
                request.fail(RequestError("The process forked in the middle of this request's step. Submit it again."))
            self._arrivals.clear()
            self.scheduler = self._new_scheduler()
