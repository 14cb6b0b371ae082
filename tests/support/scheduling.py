"""Make the engine schedule on the CPU as it would on other hardware."""

from dataclasses import replace

from litgen.engine.config import SchedulerConfig


def override_scheduler_config(monkeypatch, **changes):
    """Change the config of every scheduler, whatever the plan and the executor say."""
    within = SchedulerConfig.within
    monkeypatch.setattr(SchedulerConfig, "within", lambda *arguments: replace(within(*arguments), **changes))
