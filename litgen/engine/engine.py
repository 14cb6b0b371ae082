"""The loop: schedule a step, run it through the stages, hand out its tokens."""

import os
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Protocol

import torch

from litgen.engine.lora_registry import Adapters
from litgen.engine.request import Request
from litgen.engine.scheduled import Step
from litgen.engine.scheduler import Limits, Scheduler
from litgen.engine.step_lock import StepLock
from litgen.errors import LitgenError, RequestError
from litgen.executor.pipeline import Pipeline, micro_batches_for
from litgen.executor.sampler import Sampler
from litgen.executor.stages import GeneralStage, ModuleStage, Stage, build_stages
from litgen.loader.hooks import is_transfer_hook
from litgen.lora.apply import prepare
from litgen.lora.reader import Adapter
from litgen.model import Config
from litgen.model.change_tracking import Fingerprint, fingerprint, hooks_registered
from litgen.model.decoder import Decoder
from litgen.model.transformers_model import TransformersModel
from litgen.ops.memory import OOM_HINT, memory_errors, no_grad_no_autocast
from litgen.ops.streams import DEVICE_MODULES
from litgen.options import EngineOptions
from litgen.planner.memory_estimate import step_bounds
from litgen.planner.plan import Plan

# Below this many tokens a step waits on memory rather than arithmetic, so that drafts are cheap.
_CPU_DRAFTS, _GPU_DRAFTS = 12, 32


def limits_for(config: Config, plan: Plan, options: EngineOptions, sequences: int) -> Limits:
    devices = plan.block_devices
    on_cpu = any(device.type == "cpu" for device in devices)
    return Limits(
        pages=plan.pools["full"],
        sequences=sequences,
        step_tokens=step_bounds(config, plan, sequences).num_tokens,
        draft_tokens=(_CPU_DRAFTS if on_cpu else _GPU_DRAFTS) if options.speculate else 0,
        micro_batches=micro_batches_for(devices),
        prefix_cache=options.prefix_cache,
        run_ahead=all(device.type in DEVICE_MODULES for device in (plan.root, *devices)),
        preallocated=not on_cpu,
        window=(config.sliding_window_size or 0) * ("sliding" in config.block_kinds),
        window_pages=plan.pools["sliding"],
        states=plan.pools["recurrent"] * ("recurrent" in config.block_kinds),
        longrope_threshold=config.longrope_threshold,
    )


def run_step(scheduler: Scheduler, pipeline: Pipeline, sampler: Sampler) -> None:
    flights, limits = pipeline.in_flight, scheduler.limits
    while len(flights) < limits.micro_batches and (chunks := scheduler.schedule()):
        pipeline.submit(Step(chunks))
    if flights:
        if limits.run_ahead and (chunks := scheduler.schedule_after(flights[0].step.chunks)):
            pipeline.submit(Step(chunks), after=flights[0])
        sampler.apply(pipeline.collect())
    scheduler.retire()


class OtherProcesses(Protocol):
    """What stands for the part of a model that this process does not hold."""

    @property
    def micro_batches(self) -> int: ...

    def stages(self, model: Any, limits: Limits, sampler: Sampler) -> list[Stage]: ...

    def prepare(
        self, model: Any, slots: int, added: Mapping[int, Adapter], removed: set[int]
    ) -> Callable[[], None]: ...

    def close(self) -> None: ...


class Engine:
    """Runs requests on a placed model, whose cache it borrows until `close`. Any thread may call it."""

    def __init__(
        self,
        model: Decoder,
        plan: Plan,
        options: EngineOptions,
        sequences: int,
        vocabulary: int,
        others: OtherProcesses | None = None,
    ) -> None:
        model.check_cache_is_free()
        self._model, self._plan, self._own_length = model, plan, model.max_seq_length
        if plan.length > model.max_seq_length:
            model.max_seq_length = plan.length
        with memory_errors(OOM_HINT):
            model.acquire_kv_cache(self, plan.pools)
        self.limits = limits_for(model.config, plan, options, sequences)
        if others is not None:
            self.limits = replace(self.limits, micro_batches=others.micro_batches, run_ahead=False)
        self._others = others
        self.scheduler, self.pipeline = Scheduler(self.limits), Pipeline([])
        dtypes = sorted(
            {str(weight.dtype).removeprefix("torch.") for weight in model.module.parameters() if not weight.is_meta}
        )
        self._sampler = Sampler(vocabulary, " and ".join(dtypes))
        self._arrivals: deque[Request] = deque()
        self._turns, self.adapters = StepLock(), Adapters(prepare if others is None else others.prepare)
        self._state: Fingerprint | None = None
        self._hooks_seen = -1
        self.closed = False
        self._is_changing_model = False
        self._fork_refusal: str | None = None  # why this process, a forked child, cannot use the engine
        _engines.add(self)

    def submit(self, requests: list[Request]) -> None:
        self._check_usable_after_fork()
        for request in requests:
            request.is_bulk = len(requests) > max(1, self.limits.sequences // 4)
        self._arrivals.extend(requests)

    def run_until(self, ready: Callable[[], bool]) -> None:
        self._turns.take_until(ready, self._step)

    def cancel(self, requests: Iterable[Request]) -> None:
        for request in requests:
            request.fail(LitgenError("The request was cancelled."))
        self._turns.take(self.scheduler.retire)  # or else the step that is running does it

    def add_adapters(self, adapters: Mapping[str, Adapter]) -> None:
        self._turns.take(lambda: self._change_model(lambda: self.adapters.add(self._model, adapters)), wait=True)

    def remove_adapter(self, name: str) -> None:
        """Its weights go once no request has it."""
        self._turns.take(lambda: self.adapters.remove(name), wait=True)
        self._turns.take(self._unload_adapters, wait=True)

    def _unload_adapters(self) -> None:
        requests = (*list(self._arrivals), *self.scheduler.waiting, *self.scheduler.running)
        if unused := self.adapters.leaving - {request.adapter for request in requests if not request.done}:
            self._change_model(lambda: self.adapters.unload(self._model, unused))

    def _change_model(self, change: Callable[[], None]) -> None:
        """For a change that leaves the cache true, so that running requests go on from where they are."""
        with self._guarded():
            self._follow_model()
            while self.pipeline.in_flight:
                self._sampler.apply(self.pipeline.collect())
        self._is_changing_model = True
        try:
            change()
        finally:
            self._is_changing_model = False
        self._state = fingerprint(self._model.module, is_transfer_hook)
        self._build_pipeline(self._state.needs_eager)

    def close(self) -> None:
        self._turns.take(self._close, wait=True)

    def _close(self) -> None:
        if self._fork_refusal is not None:  # the devices and workers are the parent's to release
            self.closed = True
        if not self.closed:
            self.closed = True
            self.pipeline.close()
            self.pipeline = Pipeline([])
            if self._others is None:
                self.adapters.unload(self._model, {*self.adapters.leaving, *self.adapters.slots.values()})
            else:
                self._others.close()
            self._model.release_kv_cache()
            if self._model.max_seq_length != self._own_length:
                self._model.max_seq_length = self._own_length
            del self._model

    def reset_after_fork(self) -> None:
        """Drop, in a forked child, all that depends on the parent's other threads."""
        if self._turns.is_taken_by_this_thread:  # a hook forked, and its step goes on
            return
        was_mid_step = self._turns.is_taken
        self._turns = StepLock()
        self._fork_refusal = self._fork_refusal or self._why_fork_is_refused()
        if self._fork_refusal is not None:
            return
        if was_mid_step:  # its requests may be half updated
            for request in (*self._arrivals, *self.scheduler.waiting, *self.scheduler.running):
                request.fail(RequestError("The process forked in the middle of this request's step. Submit it again."))
            self._arrivals.clear()
            self.scheduler = Scheduler(self.limits)
        # The next step builds the stages again, and starts from an empty cache.
        self.pipeline = Pipeline([])
        self._state = None
        self._hooks_seen = -1

    def _why_fork_is_refused(self) -> str | None:
        if self._others is not None:
            return "its worker processes answer only to the parent"
        for device in (self._plan.root, *self._plan.block_devices):
            if device.type != "cpu":
                return f"{device} does not survive a fork"
        if self._is_changing_model:
            return "another thread was changing its adapters at the time"
        return None

    def _check_usable_after_fork(self) -> None:
        if self._fork_refusal is not None:
            raise LitgenError(
                f"This LLM cannot be used in a forked process: {self._fork_refusal}. "
                "Call it from the parent, or start the process with the 'spawn' method and open an LLM there."
            )

    def _step(self) -> None:
        with self._guarded():
            arrivals = len(self._arrivals)
            if arrivals or self._hooks_seen != hooks_registered():
                self._follow_model()
            for request in (self._arrivals.popleft() for _ in range(arrivals)):
                if request.adapter not in (0, *self.adapters.slots.values(), *self.adapters.leaving):
                    request.fail(RequestError(f"The adapter {request.params.adapter!r} was removed."))
                self.scheduler.waiting.append(request)
            run_step(self.scheduler, self.pipeline, self._sampler)
        if self.adapters.leaving:
            self._unload_adapters()

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        if self.closed:
            raise LitgenError("This LLM is closed.")
        self._check_usable_after_fork()
        try:
            with no_grad_no_autocast(), memory_errors(OOM_HINT):
                yield
        except BaseException:
            # The cache may be half written. The caller cancels its own requests; the others' start over.
            self._state, self._hooks_seen = None, -1
            self.scheduler.restart(self.scheduler.limits)
            raise

    def _follow_model(self) -> None:
        """Build the stages, and again whenever the model is no longer what they were built from."""
        if len(self._model.blocks) != len(self._plan.block_devices):
            raise LitgenError("Blocks were added or removed while this LLM was open. Close it and open another.")
        self._model.rebuild_kv_cache(self._plan.pools)
        self._hooks_seen, state = hooks_registered(), fingerprint(self._model.module, is_transfer_hook)
        if state != self._state:
            self.scheduler.restart(self._build_pipeline(state.needs_eager))
            self._state = state

    @torch.no_grad()
    def _build_pipeline(self, as_module: bool) -> Limits:
        self.pipeline.close()
        limits = self.limits
        model: Any = self._model
        if self._others is not None:
            if as_module:
                raise LitgenError("Hooks and modules of your own cannot run on a model that is split over processes.")
            self.pipeline = Pipeline(self._others.stages(model, limits, self._sampler), threads=True)
            return limits
        if not as_module:
            stages = build_stages(model, self._plan, limits, self._sampler)
            self.pipeline = Pipeline(stages, threads=limits.micro_batches > 1 and not limits.run_ahead)
            return limits
        is_transformers_model = isinstance(model, TransformersModel)
        self.pipeline = Pipeline(
            [(GeneralStage if is_transformers_model else ModuleStage)(model, self._sampler)], own_streams=False
        )
        limits = replace(limits, sequences=1, draft_tokens=0, micro_batches=1, prefix_cache=False, run_ahead=False)
        return replace(limits, step_tokens=self._plan.length) if is_transformers_model else limits


_engines: weakref.WeakSet[Engine] = weakref.WeakSet()


def _reset_engines_after_fork() -> None:
    for engine in _engines:
        engine.reset_after_fork()


os.register_at_fork(after_in_child=_reset_engines_after_fork)
