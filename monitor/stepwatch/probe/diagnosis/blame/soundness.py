"""A sample can set off a fault and still be sound. Then the data is no better without it."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor
from torch.utils.data import default_collate

from stepwatch.probe.capture.batches import Batch
from stepwatch.probe.diagnosis.blame.only_sample import clear_the_only_sample
from stepwatch.probe.diagnosis.experiments import Trial, passes_in_pairs
from stepwatch.probe.diagnosis.finding import Finding
from stepwatch.probe.diagnosis.samples.ownership import Blame, ownership_of
from stepwatch.probe.diagnosis.samples.reload_samples import (
    Fields,
    comparable,
    copied,
    differing,
    fields_of,
    is_fixed,
    load_all,
    loading_with,
)
from stepwatch.probe.diagnosis.scene import Scene
from stepwatch.probe.diagnosis.tracing.isolation import key_of, written_arguments
from stepwatch.probe.diagnosis.tracing.rerun import Field, Observed, in_place_of
from stepwatch.probe.runtime import randomness, torch_compat
from stepwatch.probe.stats.transfers import readable

TIMES_THE_OTHERS = 3
LOADS, SECONDS = 16, 2


class _WithOtherWeights(Observed):
    """Each op is given a copy, so the weights stay as they are."""

    def __init__(self, scene: Scene, change: Callable[[Tensor], Tensor]) -> None:
        super().__init__(scene)
        self._change = change
        self._weights = {key_of(weight) for weight in scene.models.trainable([])} - {None}

    def run(self, op: torch_compat.Operator, args: list[Any], kwargs: dict[str, Any]) -> Any:
        is_reading = not (op.is_view or written_arguments(op))
        return super().run(op, self._shrunk(args) if is_reading else args, kwargs)

    def _shrunk(self, value: Any) -> Any:
        if isinstance(value, list):
            return [*map(self._shrunk, value)]
        if not (isinstance(value, Tensor) and value.is_floating_point() and key_of(value) in self._weights):
            return value
        return self._change(value)


def _unevenly_smaller(frequency: float, weight: Tensor) -> Tensor:
    """A normalisation would undo a common factor. It goes by value, so that all views of a weight agree."""
    return weight.clamp(-1, 1).mul_(frequency).sin_().div_(4).add_(0.5).mul_(weight)


def _for_a_positive_output(weight: Tensor) -> Tensor:
    """Each layer then gives about the size of its bias, which a `log` can take. A bias of 0 stays 0."""
    return weight.abs() if weight.dim() < 2 else weight / 1000


# Several, since other weights may take another sample over the same edge.
_CHANGES: tuple[Callable[[Tensor], Tensor], ...] = (
    functools.partial(_unevenly_smaller, 1000),
    functools.partial(_unevenly_smaller, 700),
    _for_a_positive_output,
)


def clear_sound_samples(finding: Finding, trial: Trial) -> None:
    clear_the_only_sample(finding, trial)
    batch, blame = finding.batch, finding.blame
    fields = [field for field in trial.rerun.fields if field.batch is batch]
    if not (batch and blame.is_bad and fields and all(_is_ordinary(field, blame) for field in fields)):
        return
    if _passes_when_loaded_again(trial, batch, blame):
        why = "loaded again, the sample nearly always passes: the dataset made this one at random, as with a crop"
    elif _passes_with_other_weights(trial):
        why = "it depends on the weights: with others the sample passes, and none of its values is unusually large"
    elif passes_in_pairs(trial, batch, blame.positions):
        why = "the step works if the batch holds such a sample twice: no other one here is like it"
    else:
        return
    finding.blame = blame._replace(is_sound=True)
    finding.evidence.append(why)


def _passes_when_loaded_again(trial: Trial, batch: Batch, blame: Blame) -> bool:
    """A sample that fails at one load in four or more often, such as a clip that is mostly silent, is still bad."""
    failures = passes = 0
    for fields in _with_new_draws(batch, blame):
        outcome = trial.rerun.run(Observed(trial.rerun.scene), in_place_of(batch, fields))
        is_passed = outcome.error is None and not trial.fails(outcome)
        passes, failures = passes + is_passed, failures + (not is_passed)
        if failures >= LOADS / 4 or time.monotonic() > trial.rerun.scene.deadline:
            return False
    return passes + failures == LOADS


def _with_new_draws(batch: Batch, blame: Blame) -> Iterator[Fields]:
    """The batch with these samples loaded anew. Nothing where loading leaves nothing to chance, or is slow."""
    keys, own, ownership = batch.loader_indices() or [], fields_of(batch), ownership_of(batch)
    if is_fixed(batch) or batch.is_ready_made or not isinstance(batch.keys, list) or max(blame.positions) >= len(keys):
        return
    if ownership.by_chance or len(comparable(own)) < len(own) or not (items := load_all(batch)):
        return
    found = ((path, ownership.elements_of(blame.positions, path, each.shape)) for path, each in own.items())
    places = {path: place for path, place in found if place is not None}
    collate, deadline, draws = batch.custom_collate or default_collate, time.monotonic() + SECONDS, list[Fields]()

    def load(_: object) -> object:
        anew = {at: batch.dataset[keys[at]] for at in blame.positions}
        return collate([anew[at] if at in anew else copied(item) for at, item in enumerate(items)])

    with loading_with([batch.dataset, batch.custom_collate], load) as make:
        before = randomness.whole_state()
        while len(draws) < LOADS and time.monotonic() < deadline:
            fields = make(None)
            if any(path not in fields or fields[path].shape != each.shape for path, each in own.items()):
                return
            draws.append({path: fields[path][place] for path, place in places.items()})
            is_same = len(draws) == 2 and not differing(*draws)
            if is_same and randomness.is_same(before, randomness.whole_state()):
                return
    for draw in draws:
        yield own | {path: own[path].cpu().masked_scatter(places[path], part.cpu()) for path, part in draw.items()}


def _passes_with_other_weights(trial: Trial) -> bool:
    outcomes = (trial.rerun.run(_WithOtherWeights(trial.rerun.scene, change)) for change in _CHANGES)
    return any(outcome.error is None and not trial.fails(outcome) for outcome in outcomes)


def _is_ordinary(field: Field, blame: Blame) -> bool:
    """Compared with the batch's other samples. Each column or channel of real numbers has its own scale."""
    values, ownership = readable(field.tensor), ownership_of(field.batch)
    if values is None or values.shape != field.tensor.shape:
        return False
    if (is_own := ownership.elements_of(blame.positions, field.path, values.shape)) is None:
        return False
    sizes = values.cpu().float().abs()
    own, others = sizes * is_own, sizes * ~is_own
    if not values.is_floating_point():
        return bool(own.max() <= TIMES_THE_OTHERS * others.max().clamp_min(1))
    owners = ownership.owners[field.path]
    axes = [axis for axis in range(sizes.dim()) if not owners.dim() or owners.size(axis) == 1]
    pairs = [[each.movedim(axis, 0).reshape(each.size(axis), -1).amax(1) for each in (own, others)] for axis in axes]
    return all(bool((mine <= TIMES_THE_OTHERS * theirs).all()) for mine, theirs in [*pairs, (own.max(), others.max())])
