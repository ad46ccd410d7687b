"""Runs the trend rules over a stream of steps."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field

from stepwatch.rules import ENDED, Condition, Rule, Watcher, trends
from stepwatch.rules.registry import detectors
from stepwatch.schema.records import Step, Tuning

MOST_THREADS = 32
IDLE_STEPS = 1000
"""A thread that has sent none of the process's last so many steps gives its place to one that has none."""

log = logging.getLogger(__name__)


@dataclass
class _Job:
    """One thread's current job."""

    number: int
    watchers: dict[Rule, Watcher]
    last_sequence: int = 0
    open: set[Rule] = field(default_factory=set)


class Watchers:
    """The trend rules over one process's steps, apart for each thread. A new job, such as a fold, starts afresh."""

    def __init__(self, tuning: Mapping[str, Tuning]) -> None:
        self._tuning = tuning
        self._jobs: dict[int, _Job] = {}
        """By thread."""
        self._failed: set[Rule] = set()
        self._sequence = -1

    def observe(self, step: Step) -> list[tuple[Rule, Condition]]:
        """A step that comes late or again is passed over. A condition has ended once no thread has it."""
        if step.sequence <= self._sequence:
            return []
        self._sequence = step.sequence
        found = []
        job = self._jobs.get(step.thread)
        if job is None and len(self._jobs) >= MOST_THREADS:
            # Always dropping the least recent would, when too many take turns, follow none for long enough.
            idlest = min(self._jobs, key=lambda thread: self._jobs[thread].last_sequence)
            if step.sequence - self._jobs[idlest].last_sequence <= IDLE_STEPS:
                return []
            found = self._end_job(idlest)
        elif job and job.number != step.job:
            found, job = self._end_job(step.thread), None
        if job is None:
            job = self._jobs[step.thread] = _Job(step.job, self._new_watchers(step))
        job.last_sequence = step.sequence
        for rule, watcher in job.watchers.items():
            try:
                condition = watcher.observe(step)
            except Exception:
                self._log_failure(rule, step)
                continue
            if condition is not None:
                (job.open.discard if condition is ENDED else job.open.add)(rule)
                if condition is not ENDED or not self._is_open(rule):
                    found.append((rule, condition))
        return found

    def _is_open(self, rule: Rule) -> bool:
        return any(rule in job.open for job in self._jobs.values())

    def _end_job(self, thread: int) -> list[tuple[Rule, Condition]]:
        """Its conditions end with it, since the rules that could say so are gone."""
        job = self._jobs.pop(thread)
        return [(rule, ENDED) for rule in job.watchers if rule in job.open and not self._is_open(rule)]

    def _new_watchers(self, step: Step) -> dict[Rule, Watcher]:
        watchers = {}
        for rule, detector in detectors(trends).items():
            try:
                if (patience := self._tuning.get(rule.name, 1.0)) != "off":
                    watchers[rule] = detector(patience)
            except Exception:
                self._log_failure(rule, step)
        return watchers

    def _log_failure(self, rule: Rule, step: Step) -> None:
        if rule not in self._failed:
            self._failed.add(rule)
            log.exception("the rule %s failed at step %d; the other rules go on", rule.name, step.step)
