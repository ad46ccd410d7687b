"""Folds steps into summaries that can be merged again and again without losing a spike or a NaN."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence

import msgspec

from stepwatch.records import Stats, Step
from stepwatch.summaries import Histogram, Spread, Stretch, Topic

MOST_CLASS_BINS = 1024
MOST_REGRESSION_BINS = 64
_CURVES = ("loss", "learning_rate", "gradient_norm", "loss_scale", "seconds", "data_seconds")

Reading = float | Stats | None
TOPICS: dict[Topic, Callable[[Step], Iterable[tuple[str, Reading]]]] = {
    "curves": lambda step: [*((name, getattr(step, name)) for name in _CURVES), ("output", step.output)],
    "metrics": lambda step: step.metrics.items(),
    "inputs": lambda step: step.fields.items(),
    "memory": lambda step: msgspec.structs.asdict(step.memory).items() if step.memory else (),
    "activations": lambda step: ((name, layer.activation) for name, layer in step.layers.items()),
    "gradients": lambda step: ((name, layer.gradient_norm) for name, layer in step.layers.items()),
    "weights": lambda step: ((name, layer.weight_norm) for name, layer in step.layers.items()),
}


def stretches_of(steps: Iterable[Step], topic: Topic) -> Iterator[Stretch]:
    for step in steps:
        if values := {name: _spread(reading) for name, reading in TOPICS[topic](step) if reading is not None}:
            yield Stretch(step.step, step.step, values)


def merge_stretches(stretches: Sequence[Stretch]) -> Stretch:
    if len(stretches) == 1:
        return stretches[0]
    spreads: defaultdict[str, list[Spread]] = defaultdict(list)
    for stretch in stretches:
        for name, spread in stretch.values.items():
            spreads[name].append(spread)
    first, last = min(s.first for s in stretches), max(s.last for s in stretches)
    return Stretch(first, last, {name: _merge_spreads(some) for name, some in spreads.items()})


def histograms_of(steps: Iterable[Step]) -> Iterator[Histogram]:
    for step in steps:
        labels = step.labels
        if labels is None or not 1e-300 < labels.width < 1e300:
            continue
        # Each step bins its regression targets in its own way. On a grid of powers of two they can be added up.
        is_binned = labels.kind == "regression"
        width = 2.0 ** math.ceil(math.log2(labels.width)) if is_binned else labels.width
        middle = labels.width / 2 if is_binned else 0
        counts: defaultdict[int, float] = defaultdict(float)
        for value, count in zip(labels.values, labels.counts, strict=False):
            if abs(position := (value + middle) / width) < 2**62 and math.isfinite(count):
                counts[math.floor(position)] += count
        yield Histogram(
            first=step.step,
            last=step.step,
            kind=labels.kind,
            width=width,
            counts=dict(counts),
            classes=labels.classes,
            ignored=labels.ignored,
            out_of_range=labels.out_of_range,
        )


def merge_histograms(histograms: Sequence[Histogram]) -> Histogram:
    if len(histograms) == 1:
        return histograms[0]
    is_binned = any(histogram.kind == "regression" for histogram in histograms)
    width = max((histogram.width for histogram in histograms if histogram.counts), default=1)
    while len(counts := rebinned(histograms, width)) > (MOST_REGRESSION_BINS if is_binned else MOST_CLASS_BINS):
        width *= 2
    return Histogram(
        first=min(histogram.first for histogram in histograms),
        last=max(histogram.last for histogram in histograms),
        kind="regression" if is_binned else histograms[-1].kind,
        width=width,
        counts=counts,
        classes=max(histogram.classes or 0 for histogram in histograms) or None,
        ignored=sum(histogram.ignored for histogram in histograms),
        out_of_range=sum(histogram.out_of_range for histogram in histograms),
    )


def rebinned(histograms: Iterable[Histogram], width: float) -> dict[int, float]:
    counts: defaultdict[int, float] = defaultdict(float)
    for histogram in histograms:
        ratio = histogram.width / width
        for position, count in histogram.counts.items():
            counts[math.floor(position * ratio)] += count
    return dict(counts)


def _spread(reading: float | Stats) -> Spread:
    if isinstance(reading, Stats):
        if not (math.isfinite(reading.min) and math.isfinite(reading.max)):
            return Spread(0, 0, 0, 0, reading.nan, reading.inf, reading.dtype)
        mean = reading.mean if math.isfinite(reading.mean) else reading.min / 2 + reading.max / 2
        return Spread(reading.min, reading.max, mean, 1, reading.nan, reading.inf, reading.dtype)
    if math.isfinite(reading):
        return Spread(reading, reading, reading)
    return Spread(0, 0, 0, 0, int(math.isnan(reading)), int(math.isinf(reading)))


def _merge_spreads(spreads: list[Spread]) -> Spread:
    # A plain loop: this runs for every quantity of every step, and is twice as fast as a pass for each field.
    low, high, mean, count, nan, inf = math.inf, -math.inf, 0.0, 0, 0, 0
    for spread in spreads:
        nan += spread.nan
        inf += spread.inf
        if spread.count:
            if spread.min < low:
                low = spread.min
            if spread.max > high:
                high = spread.max
            count += spread.count
            share = spread.count / count
            mean = mean * (1 - share) + spread.mean * share
    if not count:
        low = high = 0
    # Rounding must not move the mean of a constant.
    return Spread(low, high, min(max(mean, low), high), count, nan, inf, spreads[-1].dtype)
