"""Under `recover`, a batch that a loader has failed to make is made again without the samples that raise."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import torch

from stepwatch.errors import TrainingStopped
from stepwatch.probe.capture import datasets
from stepwatch.probe.capture.batches import Batch, FetchPlace, Origin
from stepwatch.probe.capture.loaders import Iteration
from stepwatch.probe.capture.stand_ins import like
from stepwatch.probe.capture.tape import Tape
from stepwatch.probe.core.probe import Probe
from stepwatch.probe.core.shared import Shared
from stepwatch.probe.diagnosis.explain.unloadable import finding_of, load_despite_chance, unloadable
from stepwatch.probe.diagnosis.finding import Finding
from stepwatch.probe.diagnosis.samples.ownership import Blame
from stepwatch.probe.diagnosis.side_effects import reachable
from stepwatch.probe.diagnosis.side_effects.stand_ins import Abort
from stepwatch.probe.faults.recovery import LEAST_BAD_SAMPLES, MOST_BAD_SHARE
from stepwatch.probe.output.incidents import Report
from stepwatch.probe.runtime import randomness, sites, torch_compat
from stepwatch.probe.runtime.sites import Site
from stepwatch.probe.runtime.torch_compat import Loading
from stepwatch.probe.snapshot.writing import State
from stepwatch.probe.step.live_step import LiveStep
from stepwatch.schema.records import Action, Incident, Phase
from stepwatch.text.explanation import listed, percent

_CONTROLS = 8
Replace = Callable[[object], object]
"""Gives a batch's keys with others in the places of those that are excluded."""


class FailedFetches:
    def __init__(self, shared: Shared) -> None:
        self._shared, self._failures = shared, 0

    def made_again(
        self, error: Exception, iterator: Any, probe: Probe, site: Site | None, phase: Phase, replace: Replace
    ) -> tuple[Any] | TrainingStopped | None:
        """The batch, or the reason for giving up. None where the error is not about some of its samples."""
        loaders = self._shared.loaders
        iteration, keys = loaders.follow(iterator), loaders.failed_keys(iterator)
        loading, numbers = iteration.loading, None if keys is None else datasets.whole_numbers(keys)
        if not (loading and numbers) or sites.is_of_the_workers(error, loading.workers):
            return None
        count = datasets.length(loading.dataset) or 0
        controls = [*range(0, count, count // _CONTROLS + 1)]
        with _as_in_a_worker(loading), self._shared.reports.claims.board.busy():
            guilty = unloadable(loading, keys, numbers, controls)
            step = self._step(iteration, keys, probe, site, phase)
            incident = self._leave_out(guilty, numbers, step) if guilty else None
            try:
                keys = replace(keys)
            except StopIteration:
                # It was the pass's last batch, and every sample of it was bad.
                keys = like(keys, [next(key for key in controls if key not in numbers)] * len(numbers))
            made = load_despite_chance(loading.load, datasets.whole_numbers(keys) or [])
        if made is None:
            if incident:
                text = "gave up: the batch fails also without that sample"
                self._shared.reports.acted(incident, Action(step.number, "gave up", text))
            return None
        if incident is None:
            incident = self._report(finding_of(error), step)
            self._shared.reports.acted(
                incident, Action(step.number, "passed over", "loaded the batch again, and then it worked")
            )
        self._failures += len(guilty) or 1
        seen = max(probe.tracker.fetches * len(numbers), self._failures)
        if self._failures >= max(LEAST_BAD_SAMPLES, MOST_BAD_SHARE * seen):
            reason = f"{percent(self._failures / seen)} of the samples fail to load, which shows a bug and not strays"
            self._shared.reports.acted(incident, Action(step.number, "gave up", f"gave up: {reason}"))
            return TrainingStopped(f"stepwatch gave up, as {reason} (stepwatch show {incident.id[:8]})")
        loaders.answer_instead(iterator, keys)
        torch_compat.count_batch(iterator)
        return made

    @staticmethod
    def _step(iteration: Iteration, keys: object, probe: Probe, site: Site | None, phase: Phase) -> LiveStep:
        assert iteration.loading and iteration.dataset
        place, loading = FetchPlace(site, torch.is_grad_enabled()), iteration.loading
        origin = Origin(iteration.dataset, loading, iteration.source, place)
        step = LiveStep(tape=Tape(), thread=probe.thread, batches=[Batch(None, origin, keys, dataset=loading.dataset)])
        probe.tracker.place_next(step, phase)
        return step

    def _leave_out(self, guilty: dict[int, Finding], numbers: list[int], step: LiveStep) -> Incident:
        batch = step.batches[0]
        for key, finding in guilty.items():
            positions = [numbers.index(key)]
            blamed = dataclasses.replace(finding, batch=batch, blame=Blame(positions, positions, is_proved=True))
            incident, samples = self._report(blamed, step), [batch.origin.dataset.index_of(key)]
            self._shared.exclusions.add(batch, samples, finding.summary.partition(":")[0], step.phase or "train")
            which = "a sample" if self._shared.settings.capture == "none" else listed("sample", samples)
            self._shared.reports.acted(
                incident, Action(step.number, "passed over", f"passed over {which}, and leaves it out from now on")
            )
        return incident

    def _report(self, finding: Finding, step: LiveStep) -> Incident:
        # The alert goes out before any action has been noted.
        finding.evidence.append("recover makes the batch again, so that the run can go on")
        state = State(left_out="the training goes on with them")
        return self._shared.reports.fault(Report(finding, step, state, finding.summary))


@contextlib.contextmanager
def _as_in_a_worker(loading: Loading) -> Iterator[None]:
    """A file that the dataset opens here on first use must not be inherited by the next epoch's workers."""
    with contextlib.ExitStack() as stack:
        if loading.workers:
            stack.enter_context(randomness.preserved())
            with contextlib.suppress(Abort):
                stack.enter_context(reachable.preserved([loading.dataset], with_datasets=True))
        yield
