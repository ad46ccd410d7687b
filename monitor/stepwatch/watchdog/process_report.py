"""What is known of one process of a run, and what the incidents about such processes have in common."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import PureWindowsPath

from msgspec import Struct

from stepwatch.rules import Rule
from stepwatch.rules.incidents import new_incident
from stepwatch.schema.records import Id, Incident, Run, Tuning
from stepwatch.schema.vitals import Outcome, Stack, Vitals
from stepwatch.watchdog.stacks import is_users

MOST_THREADS_IN_TEXT = 6
FRAMES_IN_TEXT = 5


class ProcessReport(Struct, kw_only=True):
    run: Run
    process: Id
    rank: int
    rules: dict[str, Tuning]
    vitals: Vitals

    @property
    def outcome(self) -> Outcome | None:
        return self.vitals.ending.outcome if self.vitals.ending else None

    @property
    def is_presumed_dead(self) -> bool:
        return bool(self.vitals.ending and self.vitals.ending.silent_seconds)

    @property
    def is_rank(self) -> bool:
        """One of several that can only go on together."""
        return self.vitals.world_size > 1

    def wants(self, rule: Rule) -> bool:
        return self.rules.get(rule.name) != "off"


def incident_about(report: ProcessReport, rule: Rule, identity: str, time: float, summary: str) -> Incident:
    incident = new_incident(rule, report.run, identity, summary, time=time, rank=report.rank)
    if position := report.vitals.position:
        incident.step, incident.update = position.step, position.update
        incident.epoch, incident.samples = position.epoch, position.samples
        incident.phase = "eval" if position.evaluating else "train"
    return incident


def add_scene(incident: Incident, report: ProcessReport) -> None:
    told = report.vitals.ending or report.vitals.checkup
    if not (told and (scene := told.scene)):
        return
    if site := scene.site:
        incident.file, incident.line = site.file, site.line
        incident.context, incident.context_start = scene.context, scene.context_start
        at = site.line - (scene.context_start or 0)
        incident.source = scene.context[at].strip() if 0 <= at < len(scene.context) else None
    incident.stacks = stacks_of(report)
    incident.evidence += [
        f"thread {stack.thread}: {stack_text(stack)}" for stack in scene.stacks[:MOST_THREADS_IN_TEXT] if stack.frames
    ]


def stacks_of(report: ProcessReport) -> list[Stack]:
    told = report.vitals.ending or report.vitals.checkup
    stacks = told.scene.stacks if told and told.scene else []
    return [Stack(thread=stack.thread, rank=report.rank, frames=stack.frames) for stack in stacks]


def stack_text(stack: Stack) -> str:
    """The innermost frame, and then the user's own."""
    frames = [*stack.frames[:1], *(frame for frame in stack.frames[1:] if is_users(frame.file))][:FRAMES_IN_TEXT]
    # A Windows path knows both kinds of slash.
    return " < ".join(f"{f.function} ({PureWindowsPath(f.file).name}:{f.line})" for f in frames)


def doing(report: ProcessReport) -> str:
    """A phrase to append, where the step's number does not say it all."""
    position = report.vitals.position
    if position is None or position.stage == "computing":
        return ""
    if position.stage == "between-passes":
        return " after a pass over its loader"
    if not (stacks := stacks_of(report)):
        return " while loading a batch or just after"
    return " while loading a batch" if any(f.file.endswith("dataloader.py") for f in stacks[0].frames) else ""


def ranks_of(reports: Sequence[ProcessReport]) -> list[int]:
    return sorted({report.rank for report in reports})
