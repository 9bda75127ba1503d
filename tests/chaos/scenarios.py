"""The scenarios of a run. Each is a job on a backend, with its timing, faults and checks."""

from dataclasses import dataclass

from tests.chaos.checks import agentic as agentic_checks
from tests.chaos.checks import pipeline as pipeline_checks
from tests.chaos.checks import steps as step_checks
from tests.chaos.checks.common import Checker
from tests.chaos.jobs import agentic, feeds, pipeline, replay, resuming
from tests.chaos.jobs.common import Job, Load

GRACE = 0.15


@dataclass(frozen=True)
class Scenario:
    job: Job
    checker: Checker
    share: int
    """Its part of a run's faults, in thousandths."""

    backend: str = "files"
    grace: float | None = GRACE
    """With None, all timeouts have their defaults, and most faults must cause no error."""

    faults: str = "quick"
    """Which faults it has: "quick", "pauses" or "silences". The last two mostly wait."""

    time_scale: float = 1.0
    """Shortens the long pauses and the brief silences, for a test."""

    load: Load = Load()  # noqa: RUF009 - it is frozen


# Puts are few, and some are too large for a socket's buffers.
_LIGHT = Load(large=6_000_000, large_share=0.05, interval=0.4)

SCENARIOS = {
    "files": Scenario(pipeline.PIPELINE, pipeline_checks.PIPELINE, 90),
    "redis": Scenario(pipeline.PIPELINE, pipeline_checks.PIPELINE, 90, "redis"),
    "units": Scenario(pipeline.PIPELINE, pipeline_checks.UNITS, 120, "memory"),
    "staleness": Scenario(pipeline.VERSIONED, pipeline_checks.VERSIONED, 100),
    "replay": Scenario(replay.REPLAY, step_checks.REPLAY, 100),
    "feeds": Scenario(feeds.FEED, step_checks.FEED, 100),
    "loads": Scenario(resuming.LOADS, step_checks.LOADS, 70, grace=None),
    "checkpoints": Scenario(resuming.CHECKPOINTS, step_checks.CHECKPOINTS, 70, grace=None),
    "retrying": Scenario(agentic.RETRYING, agentic_checks.AGENTIC, 100),
    "waiting": Scenario(agentic.WAITING, agentic_checks.AGENTIC, 100, "redis"),
    "pauses": Scenario(
        pipeline.PIPELINE, pipeline_checks.UNITS, 40, "memory", None, "pauses", load=_LIGHT
    ),
    "silence": Scenario(
        pipeline.PIPELINE, pipeline_checks.UNITS, 20, "memory", None, "silences", load=_LIGHT
    ),
}
