"""A kill or a stall gets its count of updates from the stored steps, or none."""

from contextlib import closing

import pytest

from stepwatch.daemon.ingest.intake import Intake
from stepwatch.daemon.storage.store import Store
from stepwatch.probe.stats.accumulation import Accumulation
from stepwatch.schema.records import Envelope
from support.records import a_fault, a_run, a_step


@pytest.mark.parametrize(
    "updates", [[1, 2, 3, 4, 5, 6], [1, 1, 1, 2, 2, 2, 3, 4, 4, 4, 5]], ids=["plain", "accumulated"]
)
@pytest.mark.parametrize("missing", [0, 1, 2])
def test_the_update_is_known_unless_steps_are_missing(updates, missing):
    steps, accumulation = [], Accumulation()
    for number, (update, following) in enumerate(zip(updates, [*updates[1:], 0], strict=True), 1):
        steps.append(a_step(number, update=update, loss=1.0, gradient_norm=1.0))
        accumulation.add(steps[-1], updated=update != following)
    with closing(Store(None)) as store:
        intake = Intake(store, [])
        for step in steps[2:]:
            run = a_run()
            stall = a_fault(run, rule="stalled", step=step.step)
            intake.accept(Envelope(run=run, process=run.id, steps=steps[: step.step - missing]))
            intake.accept(Envelope(run=run, process=run.id, incidents=[stall]))
            assert store.incident(stall.id).update == (step.update if missing < 2 else None), step.step
