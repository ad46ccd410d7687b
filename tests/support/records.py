"""Made-up runs, steps and incidents, for the tests that need no training."""

import time

from stepwatch.schema.records import Envelope, Incident, Run, Step, new_id


def a_run(name="'); DROP TABLE runs; --", **fields):
    return Run(**{"id": new_id(), "name": name, "host": "here", "started": time.time()} | fields)


def a_step(number, **fields):
    return Step(
        **{"sequence": number, "step": number, "phase": "train", "time": float(number), "seconds": 1.0} | fields
    )


def a_fault(run, **fields):
    usual = {"id": new_id(), "rule": "crash", "severity": "fault", "time": 1.0, "step": 1, "summary": "x", "fix": ""}
    return Incident(run=run.id, run_name=run.name, **usual | fields)


def envelope(losses=(), faults=0, run=None):
    run = run or a_run()
    steps = [a_step(number, loss=loss) for number, loss in enumerate(losses, 1)]
    return Envelope(run=run, process=new_id(), steps=steps, incidents=[a_fault(run) for _ in range(faults)])


def stored_steps(reader, run):
    """Each one's rank and number, as often as it is stored."""
    return sorted((rank, step.step) for rank, steps in reader.all_steps(run.id) for step in steps)


def steps_of(reader, run, phase="train"):
    """Rank 0's, in order. Of the evaluation batches that share a number, the one with the highest loss."""
    found = [step for rank, steps in reader.all_steps(run) for step in steps if rank == 0 and step.phase == phase]
    found.sort(key=lambda step: (step.step, step.loss or 0, -step.sequence))
    return list({step.step: step for step in found}.values())
