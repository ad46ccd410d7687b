"""One pass over a dataset, listing every sample that has the incident's defect."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.utils.data import DataLoader

from stepwatch.probe.capture.batches import Batch, Origin
from stepwatch.probe.capture.datasets import Reference
from stepwatch.probe.diagnosis.bad_labels import overlong_rows
from stepwatch.probe.diagnosis.experiments import Trial, defective, guilty, holders_of, owners_of_rows
from stepwatch.probe.diagnosis.ownership import Blame
from stepwatch.probe.diagnosis.rerun import Field, Observed
from stepwatch.probe.runtime.torch_compat import Loading
from stepwatch.schema.records import Defect, Scan

SECONDS_PER_BATCH = 600
Inspect = Callable[[Batch], Blame | None]
"""The guilty samples of a batch; None where that cannot be told."""


def scan(iterator: Any, batch_size: int, inspect: Inspect) -> Scan:
    """Every sample is seen, whatever the loader's sampler would have drawn."""
    loading, result = Loading.of(iterator), Scan()
    dataset = loading.dataset
    count, origin = len(dataset), Origin(Reference(dataset), loading.custom_collate)
    if loading.is_batched:
        # The last batch is filled up from the start, because recorded loss code may have the batch size built in.
        keys: list[Any] = [
            [index % count for index in range(start, start + batch_size)] for start in range(0, count, batch_size)
        ]
        options: dict[str, Any] = {"batch_sampler": keys}
    else:
        keys, options = list(range(count)), {"batch_size": None}
    batches = iter(DataLoader(dataset, collate_fn=loading.collate, num_workers=loading.workers, **options))
    found: set[int] = set()
    unresolved: set[int] = set()
    for key in keys:
        batch = Batch(None, origin, key, dataset=dataset)
        try:
            batch = Batch(next(batches), origin, key, dataset=dataset)
            blame = inspect(batch)
        except Exception:
            blame = None
        if blame is None or (blame and (batch.is_ready_made or not blame.is_proved)):
            unresolved.update(batch.indices() or [])
        else:
            found.update(batch.samples(blame.positions))
    result.checked, result.samples, result.unresolved = count, sorted(found), sorted(unresolved - found)
    return result


def by_values(defect: Defect) -> Inspect:
    def inspect(batch: Batch) -> Blame | None:
        # The loader that is scanned is the guilty one, whichever place it had in the step.
        field = Field(batch, defect.field if defect.field in batch.names else defect.field.partition(".")[2])
        if defect.longest is not None:
            rows = overlong_rows(field.tensor, defect.longest)
            return (owners_of_rows(field, rows) or None) if rows else Blame()
        if not defective(field.tensor, defect).any():
            return Blame()
        return holders_of(field, lambda tensor: defective(tensor, defect)) or None

    return inspect


def by_running(trial: Trial, original: Batch) -> Inspect:
    def inspect(batch: Batch) -> Blame | None:
        def in_its_place(field: Field, tensor: Tensor) -> Tensor:
            if field.batch is not original:
                return tensor
            return batch.fields[field.name].to(tensor.device, tensor.dtype, copy=True)

        scene = trial.rerun.scene
        scene.allow(SECONDS_PER_BATCH)
        outcome = trial.rerun.run(Observed(scene), in_its_place)
        if not trial.fails(outcome):
            return None if outcome.error else Blame()
        return guilty(trial, batch, [], in_place_of=original) or None

    return inspect
