"""The interface between the engine and whatever runs the model."""

from collections.abc import Mapping, Set
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from litgen.executor.io import ModelInput, ModelOutput
from litgen.lora.reader import Adapter
from litgen.model.decoder import Decoder
from litgen.planner.plan import Plan


@dataclass(frozen=True, kw_only=True)
class Capabilities:
    """What kinds of step an executor can take. The scheduler keeps within them."""

    max_batch_tokens: int
    num_micro_batches: int = 1  # steps that can usefully be in flight
    async_scheduling: bool = False  # a step may hold placeholders for tokens that are still on the device
    is_eager: bool = False  # it takes one sequence at a time, from its start, with no drafts


class StageStats(NamedTuple):
    name: str
    device: str
    busy_seconds: float


class StaleCacheError(Exception):
    """The steps in flight are lost and the cache is empty, but nothing is wrong: schedule all requests again."""


class Executor(Protocol):
    """Runs steps in the order in which they are submitted. It owns the model's cache until it is closed."""

    plan: Plan

    @property
    def model(self) -> Decoder:
        """The part of the model that this process holds."""

    @property
    def capabilities(self) -> Capabilities:
        """These hold until `rebuild_if_changed` returns true."""

    def submit(self, model_input: ModelInput) -> None:
        """Start a step, without waiting for it where the hardware allows."""

    def collect(self) -> ModelOutput:
        """Wait for the oldest step in flight, and return its results."""

    def rebuild_if_changed(self, *, thorough: bool) -> bool:
        """Follow what the user has done to the model, and say whether the cache and steps in flight were dropped.

        Without `thorough` it looks only for new hooks, which is cheap enough for every step.
        """

    def invalidate(self) -> None:
        """Note that a step failed, so that the next `rebuild_if_changed` starts afresh."""

    def update_lora(self, num_lora_ids: int, added: Mapping[int, Adapter], removed: Set[int]) -> None:
        """Load and unload adapters by id, with no step in flight. The cache is kept, and a failure changes nothing."""

    def check_health(self) -> None:
        """Raise a `LitgenError` if a worker has failed."""

    def reset_after_fork(self) -> str | None:
        """Drop, in a forked child, all that depends on the parent's threads; or say why the child cannot use this."""

    def stats(self) -> list[StageStats]:
        """Report how long each stage has worked."""

    def close(self) -> None:
        """Release the cache and any workers, and leave the model as it was found."""
