"""The sample behind an error that no rule explains, such as a failed assert or a sequence of length 0."""

from __future__ import annotations

from collections.abc import Callable

import torch

from stepwatch.probe.diagnosis.finding import Finding, Scene
from stepwatch.probe.diagnosis.picking import picked_samples
from stepwatch.probe.diagnosis.rerun import Goal, Observed, Outcome, Rerun
from stepwatch.probe.diagnosis.rows import Trial, rows_that_fail_alone
from stepwatch.probe.sites import Site

MOST_LINES_FROM_CHECK_TO_RAISE = 3


def blame_rows(finding: Finding, scene: Scene, goal: Goal, error_name: str) -> None:
    """The goal is the call that raised. With none, the last call may have been a check, whose answer led to it."""
    calls = goal.calls or scene.tape.calls[-1:]
    if not calls or not (goal.calls or _is_just_before(calls[-1].site, finding)):
        return
    rerun = Rerun(scene, Goal(calls=calls))
    batch = next((b for b in scene.step.batches if any(f.batch is b for f in rerun.fields)), scene.step.batch)
    if batch is None or not rerun.fields:
        return
    first = rerun.run(Observed(scene))
    fails = _raises(error_name) if goal.calls else _answers(_answer(first))
    if fails(first) and (rows := rows_that_fail_alone(trial := Trial(rerun, fails), batch)):
        finding.trial, finding.batch, finding.rows = trial, batch, rows
        if not scene.step.batches:
            finding.samples = picked_samples(scene, rows)


def _is_just_before(site: Site | None, finding: Finding) -> bool:
    if site is None or finding.site is None or site.filename != finding.site.filename:
        return False
    return 0 <= finding.site.line - site.line <= MOST_LINES_FROM_CHECK_TO_RAISE


def _raises(error_name: str) -> Callable[[Outcome], bool]:
    return lambda outcome: type(outcome.error).__name__ == error_name


def _answers(answer: bool | None) -> Callable[[Outcome], bool]:
    return lambda outcome: answer is not None and _answer(outcome) is answer


def _answer(outcome: Outcome) -> bool | None:
    is_one_truth = [(value.dtype, value.numel()) for value in outcome.values] == [(torch.bool, 1)]
    return bool(outcome.values[0]) if is_one_truth else None
