"""The label histogram: class ids, segmentation maps, token ids, soft labels and regression targets."""

from __future__ import annotations

import math
import re
from collections import Counter

import numpy as np
from msgspec import Struct
from torch import Tensor

from stepwatch.probe.stats.transfers import Reading, Readings, Values
from stepwatch.schema.records import Labels

LABEL_SAMPLE = 16384
MOST_EXACT_CLASSES = 1024
TOKEN_BINS = 256
REGRESSION_BINS = 16
_QUICKER_IN_PYTHON = 128
LABEL_NAME = re.compile(r"(^|[._])(labels?|targets?|y|gt|class(es)?|seg\w*)($|[._])", re.I)


class LabelSample(Struct, gc=False):
    """A step's targets. `classes` and `ignore` are the loss call's own, where one was seen."""

    reading: Reading | None
    classes: int | None
    ignore: int | None
    whole_numbers: bool
    columns: int
    """Of what may be soft labels."""

    @classmethod
    def of(
        cls, target: Tensor, readings: Readings, classes: int | None = None, ignore: int | None = None
    ) -> LabelSample:
        whole_numbers, columns = not target.is_floating_point(), 0
        if not whole_numbers and target.dim() == 2 and 1 < target.size(1) <= LABEL_SAMPLE:
            columns = target.size(1)
            target = target[: LABEL_SAMPLE // columns]
        return cls(readings.sample(target, LABEL_SAMPLE), classes, ignore, whole_numbers, columns)

    def histogram(self) -> Labels | None:
        if not (self.reading and self.reading.ready):
            return None
        values = self.reading.values
        if self.whole_numbers:
            return _of_classes(values, self.classes, self.ignore)
        known = values[np.abs(values) < 1e150]
        if self.columns and len(known) == len(values) and values.min() >= 0:
            rows = values.reshape(-1, self.columns)
            if np.abs(rows.sum(1) - 1).max() < 0.01:
                return _of_soft_labels(rows)
        if len(known) and ((known == 0) | (known == 1)).all():
            histogram = _of_classes(known, 2, None)
        else:
            histogram = _of_regression_targets(known)
        histogram.ignored = len(values) - len(known)
        return histogram


def _bin_width(classes: float) -> int:
    return 1 if classes <= MOST_EXACT_CLASSES else math.ceil(classes / TOKEN_BINS)


def _of_classes(values: Values, classes: int | None, ignore: int | None) -> Labels:
    if classes and classes <= MOST_EXACT_CLASSES and len(values) <= _QUICKER_IN_PYTHON:
        tally = Counter(values.tolist())
        ignored = tally.pop(-100 if ignore is None else ignore, 0)
        present = sorted(tally)
        if not present or (present[0] >= 0 and present[-1] < classes):
            return Labels("classes", present, [*map(tally.__getitem__, present)], 1, classes, ignored)
    counted = values[values != (-100 if ignore is None else ignore)]
    valid = counted[(counted >= 0) & (counted < (classes or 2**53))]
    # Without a known class count, a power of two keeps the bins steady from step to step.
    width = _bin_width(classes or 2 ** int(valid.max(initial=0)).bit_length())
    counts = np.bincount(valid.astype(np.int64) // width)
    (bins,) = counts.nonzero()
    ignored, out_of_range = len(values) - len(counted), len(counted) - len(valid)
    return Labels(
        "classes", (bins * float(width)).tolist(), counts[bins].tolist(), width, classes, ignored, out_of_range
    )


def _of_soft_labels(rows: Values) -> Labels:
    classes = rows.shape[1]
    width = _bin_width(classes)
    counts = np.bincount(np.arange(classes) // width, rows.sum(0))
    (bins,) = counts.nonzero()
    return Labels("soft", (bins * float(width)).tolist(), counts[bins].tolist(), width, classes)


def _of_regression_targets(values: Values) -> Labels:
    if not len(values):
        return Labels("regression", [], [])
    low = float(values.min())
    width = (float(values.max()) - low) / REGRESSION_BINS or 1.0
    counts = np.bincount(np.minimum((values - low) / width, REGRESSION_BINS - 1).astype(np.int64))
    (bins,) = counts.nonzero()
    return Labels("regression", (low + bins * width).tolist(), counts[bins].tolist(), width)
