"""Makes one incident, or one run, of the records that several ranks, or several deliveries, give under one id."""

from __future__ import annotations

import msgspec

from stepwatch.rules.registry import rule_named
from stepwatch.schema.records import Incident, Run, RunSummary, SavedWeights

_GRAVITY = ("running", "finished", "interrupted", "preempted", "failed", "killed")


def merged(known: Incident, told: Incident) -> Incident:
    if rule_named(told.rule).seen_from_outside:
        return told if told.revision >= known.revision else known
    if told.rank == known.rank:
        kept = told if told.revision >= known.revision else known
    else:
        kept = told if told.snapshot and not known.snapshot else known
    if rule_named(told.rule).gathers_samples:
        samples, names = [*known.samples, *told.samples], [*known.sample_names, *told.sample_names]
        kept = msgspec.structs.replace(kept, samples=[*dict.fromkeys(samples)], sample_names=[*dict.fromkeys(names)])
    return msgspec.structs.replace(
        kept,
        actions=sorted(dict.fromkeys([*known.actions, *told.actions]), key=lambda action: action.step),
        weights=_merged_weights(known.weights, told.weights),
        ranks=sorted({*known.ranks, *told.ranks}),
        skipped_samples=sorted({*known.skipped_samples, *told.skipped_samples}),
        occurrences=max(known.occurrences, told.occurrences),
        revision=max(known.revision, told.revision),
    )


def _merged_weights(known: SavedWeights | None, told: SavedWeights | None) -> SavedWeights | None:
    """One rank may hold the snapshot while another saves the checkpoints."""
    if not (known and told):
        return known or told
    latest = told if told.saves >= known.saves else known
    return msgspec.structs.replace(latest, in_snapshot=known.in_snapshot or told.in_snapshot)


def merge_run(stored: RunSummary, told: Run) -> None:
    """Deliveries come in any order, so only a later attempt starts an ended run again."""
    stored.merged_into = stored.merged_into or told.merged_into
    if told.attempt < stored.attempt:
        return
    if told.attempt > stored.attempt:
        stored.attempt, stored.status, stored.ended, stored.exit_code = told.attempt, "running", None, None
        stored.host = told.host
    stored.owner, stored.project = told.owner or stored.owner, told.project or stored.project
    if told.status == "running":
        stored.name = told.name
    elif _weight(told) > _weight(stored):
        stored.status, stored.ended, stored.exit_code = told.status, told.ended, told.exit_code


def labelled_as(stored: Run, told: Run) -> Run:
    return msgspec.structs.replace(told, name=stored.name, owner=stored.owner, project=stored.project)


def _weight(ending: Run) -> tuple[bool, int]:
    """Several ranks and supervisors tell one ending. An exit code outweighs a guess, and then the worst counts."""
    return ending.exit_code is not None, _GRAVITY.index(ending.status)
