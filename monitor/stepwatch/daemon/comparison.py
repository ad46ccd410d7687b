"""Compares two runs, or two trials: their settings, their source, and the first step at which they part."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator

from stepwatch.client import NotFound
from stepwatch.daemon.storage import setups
from stepwatch.daemon.storage.store import Store
from stepwatch.schema.records import Setup, Stats, Step
from stepwatch.schema.summaries import Difference, Parting, Side, StepsWanted, Trial
from stepwatch.text import differences
from stepwatch.text.explanation import listed

StepReader = Callable[[str, StepsWanted], Iterator[tuple[int, list[Step]]]]
MOST_STEPS = 100_000
TOLERANCE = 1e-6
"""Relative. Statistics are summed in blocks, so their last digits depend on how steps were grouped."""


def trials(store: Store, run: str) -> list[Trial]:
    with store.reading_tables() as db:
        found = setups.of_run(db, run)
    summary, listing, ends = store.run(run), [], dict[int, Setup]()
    for number, setup in reversed([*enumerate(found, 1)]):
        following = ends.get(setup.thread)
        is_followed = following and following.first_step > setup.first_step
        last = following.first_step - 1 if following and is_followed else summary.step if summary else 0
        trial = Trial(
            number=number, first_step=setup.first_step, last_step=last, thread=setup.thread, config=setup.config
        )
        if number > 1:
            trial.began = setup.began or setup.time
        trial.ended = following.began or None if following and is_followed else None
        listing.append(trial)
        ends[setup.thread] = setup
    return listing[::-1]


def difference(
    store: Store, read: StepReader, first: str, second: str, first_trial: int | None, second_trial: int | None
) -> Difference:
    old, new = _side(store, first, first_trial), _side(store, second, second_trial)
    shorter, longer = sorted((old.run, new.run), key=lambda run: run.trials)
    if not (old.trial or new.trial) and 0 < shorter.trials < longer.trials and shorter.status != "finished":
        # A sweep that has not come to its end is compared with the same trial of the other.
        old, new = _side(store, first, shorter.trials), _side(store, second, shorter.trials)
    with store.reading_tables() as db:
        sources = setups.source_changes(db, old.run, new.run)
    compared, parting = 0, None
    for ours, theirs in _pairs(read, old, new):
        compared += 1
        if (parting := _parting(ours, theirs)) or compared == MOST_STEPS:
            break
    settings = differences.of_settings(old.run.config, new.run.config)
    return Difference(
        first=old, second=new, settings=settings, sources=sources, parting=parting, steps_compared=compared
    )


def _side(store: Store, run_id: str, number: int | None) -> Side:
    run = next((run for run in store.runs() if run.id == run_id), None)
    if run is None:
        raise NotFound(f"there is no run {run_id!r}")
    found = trials(store, run_id)
    if number is not None and not 1 <= number <= len(found):
        raise NotFound(f"run {run_id[:8]} has no trial {number}; it has {len(found)}")
    trial = found[-1 if number is None else number - 1] if found else None
    run.config, run.trials = trial.config if trial else {}, len(found)
    return Side(run, None if number is None else trial)


def _pairs(read: StepReader, first: Side, second: Side) -> Iterator[tuple[Step, Step]]:
    """The steps that both have. A trial's are counted from its beginning."""
    theirs = _steps(read, second)
    other = next(theirs, None)
    for number, step in _steps(read, first):
        while other and other[0] < number:
            other = next(theirs, None)
        if other is None:
            return
        if other[0] == number:
            yield step, other[1]


def _steps(read: StepReader, side: Side) -> Iterator[tuple[int, Step]]:
    trial, reached = side.trial, -1
    wanted = StepsWanted(rank=0, first=trial.first_step, last=trial.last_step) if trial else StepsWanted(rank=0)
    for _, steps in read(side.run.id, wanted):
        for step in steps:
            # A resumed run has some steps twice.
            if step.step > reached and step.thread == (trial.thread if trial else 0):
                reached = step.step
                yield reached - (trial.first_step - 1 if trial else 0), step


def _parting(first: Step, second: Step) -> Parting | None:
    """In the order in which a step comes about, so that the earliest difference is named."""

    def parting(cause: str, summary: str) -> Parting:
        return Parting(step=first.step, second_step=second.step, cause=cause, summary=summary)

    has_samples = bool(first.samples and second.samples)
    if has_samples and first.samples != second.samples:
        sizes = len(first.samples), len(second.samples)
        if sizes[0] != sizes[1]:
            return parting("samples", "the batch had {:,} samples, now {:,}".format(*sizes))
        return parting(
            "samples", f"the batch had {listed('sample', first.samples)}, now {listed('sample', second.samples)}"
        )
    same = "with the same samples, " if has_samples else ""
    for name, stats in first.fields.items():
        if name in second.fields and (change := _change_of_values(stats, second.fields[name])):
            return parting("data", f"{same}the data differs: in field {name}, {change}")
    for name, checksum in first.checksums.items():
        if second.checksums.get(name, checksum) != checksum:
            change = "has the same statistics but not the same values, as when columns or channels are swapped"
            return parting("data", f"{same}the data differs: field {name} {change}")
    # In a loop with no loader, the labels are no field of the batch.
    old, new = first.labels, second.labels
    if old and new and old.kind == new.kind == "classes" and (old.values, old.counts) != (new.values, new.counts):
        return parting("data", f"{same}the data differs: the classes occur in other numbers among the labels")
    for name in ("loss", "gradient_norm", "learning_rate"):
        if change := _change(name.replace("_", " "), getattr(first, name), getattr(second, name)):
            return parting(name, change + ("; the batch's statistics are the same" if first.fields else ""))
    return None


def _change_of_values(first: Stats, second: Stats) -> str | None:
    if first.dtype != second.dtype:
        return f"the dtype was {first.dtype}, now {second.dtype}"
    names = {"nan": "number of NaNs", "inf": "number of Infs", "max": "maximum", "min": "minimum", "mean": "mean"}
    names["std"] = "standard deviation"
    # A mean may be near 0, so its rounding goes by the size of the values.
    floors = {"mean": TOLERANCE * first.magnitude, "std": TOLERANCE * first.magnitude}
    changes = (_change(n, getattr(first, key), getattr(second, key), floors.get(key, 0)) for key, n in names.items())
    return next(filter(None, changes), None)


def _change(name: str, first: float | None, second: float | None, floor: float = 0) -> str | None:
    if first is None or second is None or (math.isnan(first) and math.isnan(second)):
        return None
    if math.isclose(first, second, rel_tol=TOLERANCE, abs_tol=floor):
        return None
    digits = next((count for count in range(4, 9) if f"{first:.{count}g}" != f"{second:.{count}g}"), 9)
    return f"the {name} was {first:.{digits}g}, now {second:.{digits}g}"
