"""fastai draws a pass's indices itself, and hands torch a stream of finished batches. They can be looked up later."""

from __future__ import annotations

import time
from typing import Any

from stepwatch.probe.capture import datasets
from stepwatch.probe.capture.batches import Batch
from stepwatch.probe.capture.sample_names import is_file
from stepwatch.probe.diagnosis.finding import Finding
from stepwatch.probe.diagnosis.samples.reload_samples import fields_of, loading_with
from stepwatch.probe.stats.transfers import same_values

MOST_SAMPLES = 16
SECONDS = 2


def look_up_samples(finding: Finding, step: int) -> None:
    batch, rows = finding.batch, finding.blame.rows
    if not (batch and batch.keys is None and finding.blame.is_proved and 0 < len(rows) <= MOST_SAMPLES):
        return
    loader: Any = getattr(batch.dataset, "__dict__", {}).get("d")
    order = getattr(loader, "__dict__", {}).get("_DataLoader__idxs")
    if type(order) is not list or not (drawn := _drawn_for(batch, loader, order, step)):
        return
    finding.samples, items = [drawn[row] for row in rows], getattr(loader.dataset, "items", ())
    if len(rows) == 1 and datasets.length(items) == len(order) and not hasattr(items, "iloc"):
        finding.record = str(item) if is_file(item := items[finding.samples[0]]) else None


def _drawn_for(batch: Batch, loader: Any, order: list[Any], step: int) -> list[int] | None:
    """The indices that load as this batch again. The count of steps says where to begin."""
    count, fields, deadline = datasets.length(loader) or 0, fields_of(batch), time.monotonic() + SECONDS
    with loading_with(loader, lambda keys: loader.do_batch([*map(loader.do_item, keys)])) as load:
        for offset in range(count if loader.bs else 0):
            start = (step - 1 + offset) % count * loader.bs
            drawn = datasets.whole_numbers(order[start : start + loader.bs]) or []
            again = load(drawn) if len(drawn) == batch.size else {}
            alike = [path in again and same_values(again[path], field) for path, field in fields.items()]
            # Random augmentation leaves only the labels equal, and those of another batch may be so by chance.
            if any(alike) and (all(alike) or not offset):
                return drawn
            if time.monotonic() > deadline:
                break
    return None
