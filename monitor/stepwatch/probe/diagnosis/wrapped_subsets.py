"""A sample's index in the original dataset, where the script wraps a Subset, as to give it a transform."""

from __future__ import annotations

from typing import Any

from torch.utils.data import Subset

from stepwatch.probe.capture import datasets
from stepwatch.probe.capture.batches import Batch
from stepwatch.probe.diagnosis.finding import Finding
from stepwatch.probe.diagnosis.isolation import ONE_AT_A_TIME
from stepwatch.probe.diagnosis.reload_samples import loading_alone
from stepwatch.probe.diagnosis.swapping import swapped_here
from stepwatch.probe.runtime.patches import Function

MOST_SAMPLES = 4


def note_original_indices(finding: Finding) -> None:
    batch, positions = finding.batch, finding.blame.positions
    if not (batch and finding.blame.is_proved and 0 < len(positions) <= MOST_SAMPLES):
        return
    wrapper = datasets.beneath(batch.dataset)
    if not any(issubclass(type(value), Subset) for value in getattr(wrapper, "__dict__", {}).values()):
        return
    keys = batch.loader_indices() or []
    for position, sample in zip(positions, batch.samples(positions), strict=False):
        if len(asked := _asked_of_subsets(batch, wrapper, keys[position])) == 1:
            ((original, index),) = asked
            finding.evidence.append(
                f"sample {sample} of {type(wrapper).__name__} is sample {index} of the {original} beneath its Subset"
            )


def _asked_of_subsets(batch: Batch, wrapper: object, key: int) -> set[tuple[str, int]]:
    """The wrapper may have an order of its own, so only loading the sample tells."""
    asked = set()

    def noting(real: Function, subset: Subset[Any], index: Any) -> Any:
        if isinstance(index, int) and datasets.beneath(subset) is not wrapper:
            original, beneath = datasets.beneath_subsets(subset, index)
            asked.add((type(original).__name__, beneath))
        return real(subset, index)

    with ONE_AT_A_TIME, swapped_here([(Subset, "__getitem__", noting)]), loading_alone(batch) as load:
        load(key)
    return asked
