"""Typed options and engine statistics on top of the keyword interface of `LLM`, until it has its own."""

from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from litgen import options as groups


@dataclass(frozen=True, kw_only=True)
class EngineOptions:
    __doc__ = groups.EngineOptions.__doc__
    prefix_cache: bool | None = None
    speculate: bool | None = None


@dataclass(frozen=True, kw_only=True)
class LLMOptions:
    load: groups.LoadOptions
    parallel: groups.ParallelOptions
    adapters: groups.AdapterOptions
    text: groups.TextOptions
    context: groups.ContextOptions
    engine: EngineOptions


def flat(options: LLMOptions) -> dict[str, Any]:
    return {name: value for group in vars(options).values() for name, value in vars(group).items() if value is not None}


def from_options(source: Any, options: LLMOptions, tokenizer: Any = None) -> Any:
    from litgen.generate.llm import LLM

    return LLM(source, **flat(options) | {"tokenizer": tokenizer, "chat_template": None})


def stats(llm: Any) -> Any:
    scheduler = llm.engine.scheduler
    pipeline = llm.engine.pipeline
    stages = zip(pipeline.stages, pipeline.busy_seconds, strict=False)
    return SimpleNamespace(
        num_running=len(scheduler.running),
        cache_usage=1 - scheduler.pages.available / scheduler.pages.count,
        stages=[SimpleNamespace(name=stage.name, busy_seconds=busy) for stage, busy in stages],
    )


def check_health(llm: Any) -> None:
    if llm.parallel is not None:
        llm.parallel.workers.check()


def run_until(llm: Any, is_ready: Any) -> None:
    llm.engine.run_until(is_ready)
    llm.engine.cancel([])


def peak_memory(llm: Any) -> Any:
    from litgen.ops import memory

    return memory.peak_memory([llm.plan.root, *llm.plan.block_devices])
