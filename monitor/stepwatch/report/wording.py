"""States, speeds and spans of time, as the dashboard and `stepwatch status` word them."""

from __future__ import annotations

import time

from stepwatch.schema.records import RunSummary
from stepwatch.schema.summaries import Difference, Verdict
from stepwatch.text.explanation import duration, number

QUIET_SECONDS = 60
NO_SAMPLES = (
    'no samples are recorded for these steps. None are kept with capture = "none", without a DataLoader, '
    "for a stream whose batches hold no key, or for old steps that were downsampled to save disk space"
)


def latest_loss(run: RunSummary) -> str:
    """Under accumulation, a script logs that of the update."""
    loss = run.loss if run.update_loss is None else run.update_loss
    return "" if loss is None else number(loss)


def pace(steps_per_second: float | None) -> str:
    if not steps_per_second:
        return ""
    if steps_per_second < 1:
        return f"{1 / steps_per_second:,.1f} s/step"
    return f"{steps_per_second:,.{1 if steps_per_second < 10 else 0}f} steps/s"


def silence(verdict: Verdict) -> str:
    """A verdict is only as fresh as the last step, so say when that is old."""
    quiet = time.time() - (verdict.last_step_time or verdict.run.started)
    return f"no step for {duration(quiet)}" if verdict.run.status == "running" and quiet > QUIET_SECONDS else ""


def time_left(verdict: Verdict) -> str:
    return "" if verdict.seconds_left is None or silence(verdict) else f"about {duration(verdict.seconds_left)} left"


def parting(difference: Difference) -> str:
    if found := difference.parting:
        steps = f"step {found.step:,}" + (f" and step {found.second_step:,}" * (found.second_step != found.step))
        return f"the runs first differ at {steps}: {found.summary}"
    if not difference.steps_compared:
        return "the runs have no step in common to compare"
    return f"the runs agree in the {difference.steps_compared:,} steps that were compared"
