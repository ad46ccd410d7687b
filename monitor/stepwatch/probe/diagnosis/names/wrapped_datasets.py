"""A sample's index in the original dataset, where the script wraps that in its own, as to take a part of it."""

from __future__ import annotations

import types
from typing import Any

from torch.utils.data import Dataset, Subset

from stepwatch.probe.capture import datasets
from stepwatch.probe.capture.batches import Batch
from stepwatch.probe.diagnosis.finding import Finding
from stepwatch.probe.diagnosis.samples.reload_samples import loading_alone
from stepwatch.probe.diagnosis.side_effects.swapping import swapped_here
from stepwatch.probe.diagnosis.tracing.isolation import ONE_AT_A_TIME
from stepwatch.probe.runtime.patches import Function

MOST_SAMPLES = 4


def note_original_indices(finding: Finding) -> None:
    batch, positions = finding.batch, finding.blame.positions
    if not (batch and finding.blame.is_proved and 0 < len(positions) <= MOST_SAMPLES):
        return
    wrapper = datasets.beneath(batch.dataset)
    inner = [each for each in getattr(wrapper, "__dict__", {}).values() if _can_be_followed(each)]
    keys = batch.loader_indices() or []
    for position, sample in zip(positions, batch.samples(positions), strict=False) if inner else ():
        if len(asked := _asked_of(inner, batch, keys[position])) == 1:
            ((original, index),) = asked
            if index != sample or issubclass(type(inner[0]), Subset):
                fact = f"sample {sample} of {type(wrapper).__name__} is sample {index} of the {original} beneath it"
                finding.evidence.append(fact)


def _can_be_followed(value: object) -> bool:
    kind: Any = type(value)
    return Dataset in kind.__mro__ and isinstance(kind.__getitem__, types.FunctionType)


def _asked_of(inner: list[Any], batch: Batch, key: int) -> set[tuple[str, int]]:
    """The wrapper may have an order of its own, so only loading the sample tells."""
    asked = set()

    def noting(real: Function, dataset: Any, index: Any, /) -> Any:
        if any(dataset is each for each in inner) and len(numbers := datasets.whole_numbers(index) or []) == 1:
            original, beneath = datasets.beneath_subsets(dataset, numbers[0])
            asked.add((type(original).__name__, beneath))
        return real(dataset, index)

    owners = {next(kind for kind in type(each).__mro__ if "__getitem__" in vars(kind)) for each in inner}
    with loading_alone(batch) as load, ONE_AT_A_TIME, swapped_here([(kind, "__getitem__", noting) for kind in owners]):
        load(key)
    return asked
