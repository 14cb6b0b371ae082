"""What all executors share: they run steps on a pipeline, which they build again when the model changes."""

from litgen.executor.base import StageStats
from litgen.executor.io import ModelInput, ModelOutput
from litgen.executor.pipeline import Pipeline
from litgen.model.change_tracking import Fingerprint
from litgen.planner.plan import Plan


class PipelinedExecutor:
    """The part of `Executor` that is the same for any model. A subclass builds the pipeline in `rebuild_if_changed`."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self._pipeline = Pipeline([])
        self._built_from: Fingerprint | None = None  # the model as it was when the pipeline was built

    def submit(self, model_input: ModelInput) -> None:
        self._pipeline.submit(model_input)

    def collect(self) -> ModelOutput:
        return self._pipeline.collect()

    def invalidate(self) -> None:
        self._built_from = None

    def check_health(self) -> None:
        """Do nothing, since there are no workers."""

    def reset_after_fork(self) -> str | None:
        self._pipeline = Pipeline([])
        self.invalidate()
        for device in (self.plan.root, *self.plan.block_devices):
            if device.type != "cpu":
                return f"{device} does not survive a fork"
        return None

    def stats(self) -> list[StageStats]:
        return self._pipeline.stats()

    def close(self) -> None:
        self._pipeline.close()
        self._pipeline = Pipeline([])
