"""A batch field that holds a value far outside everything that the run has seen in it."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence

from torch import Tensor

from stepwatch.probe.capture.batches import Batch
from stepwatch.probe.diagnosis.experiments import holders_of
from stepwatch.probe.diagnosis.finding import Finding
from stepwatch.probe.diagnosis.samples.ownership import Blame
from stepwatch.probe.diagnosis.tracing.rerun import Field
from stepwatch.probe.stats.baseline import OUTLYING_WIDTHS, OrdinarySpan, Usual
from stepwatch.probe.step.live_step import LiveStep, prefix_at
from stepwatch.schema.records import Stats
from stepwatch.text.explanation import number, rounded

_CODES_FOR_MISSING = {sign * (10.0**digits - 1) for digits in range(3, 8) for sign in (1, -1)} | {-32768.0}
_FEWEST_OTHER_VALUES, _WIDTHS_OF_A_CODE = 4, 50
_TIMES_SMALLER = 100


@dataclasses.dataclass(frozen=True)
class Outlier:
    field: Field
    name: str
    """In the step's records."""
    value: float
    span: OrdinarySpan
    others: tuple[Outlier, ...] = ()
    """In the batch's other fields. A window over a series has one value among its inputs and among its targets."""

    @property
    def distance(self) -> float:
        return float(self.span.distance(self.value))

    @property
    def is_far(self) -> bool:
        """A few batches show little of a heavy tail."""
        return self.distance > OUTLYING_WIDTHS * max(1.0, 100 / self.span.count)

    def marks(self, tensor: Tensor, widths: float = OUTLYING_WIDTHS) -> Tensor:
        marked: Tensor = self.span.distance(tensor.cpu().double()) > widths
        return marked

    def holders(self, widths: float = OUTLYING_WIDTHS) -> Blame:
        """Those that lie so many widths outside the usual range. Nobody, where the field could not be kept."""
        field = self.field
        return Blame() if field.tensor.is_meta else holders_of(field, lambda tensor: self.marks(tensor, widths))

    def is_of_the_blamed(self, finding: Finding) -> bool:
        """Whether the samples that are proved to be the cause are the very ones that hold it."""
        is_comparable = self.field.batch is finding.batch and finding.blame.is_proved
        return is_comparable and {*self.holders().positions} == {*finding.blame.positions}

    def __str__(self) -> str:
        where = f"{self._ordinary_values()} in {rounded(self.span.low)}..{rounded(self.span.high)}"
        return f"batch field {self.field.name} holds {number(self.value)}, where {where}"

    def _ordinary_values(self) -> str:
        return f"{self.span.count:,} batches before it lay"


class CodeForMissing(Outlier):
    """Its `span` is that of the other values of one batch."""

    @property
    def is_far(self) -> bool:
        return self.distance > _WIDTHS_OF_A_CODE

    def marks(self, tensor: Tensor, widths: float = OUTLYING_WIDTHS) -> Tensor:
        return tensor.cpu() == self.value

    def _ordinary_values(self) -> str:
        return "its other values lie"


class Outliers:
    def __init__(self) -> None:
        self._spans: dict[str, OrdinarySpan] = {}
        """Of the fields whose outliers have caused a spike. However common those become, they are not ordinary."""
        self._codes: dict[str, tuple[float, OrdinarySpan]] = {}

    def in_step(self, step: LiveStep, usual: Usual) -> Outlier | None:
        """The farthest. It is read from the step's statistics, so no tensor is touched."""
        found: list[Outlier] = []
        for field, name, stats in _measured_fields(step, step.batches or step.all_batches()):
            span = self._spans.get(name) or usual.ordinary.get(name)
            if (code := self._codes.get(name)) and code[0] in (stats.min, stats.max):
                found.append(CodeForMissing(field, name, *code))
            elif span and span.count:
                found += [Outlier(field, name, value, span) for value in (stats.min, stats.max)]
        far = [each for each in found if each.is_far]
        if (farthest := max(far, key=lambda each: each.distance, default=None)) is None:
            return None
        others = {each.name: each for each in far if each.field.batch is farthest.field.batch}
        return dataclasses.replace(
            farthest, others=tuple(each for name, each in others.items() if name != farthest.name)
        )

    def remember(self, outlier: Outlier) -> None:
        for each in (outlier, *outlier.others):
            if isinstance(each, CodeForMissing):
                self._codes[each.name] = each.value, each.span
            else:
                self._spans.setdefault(each.name, dataclasses.replace(each.span))


class TinyValue(Outlier):
    """Of a positive field, such as a variance or a probability. It is near the others, but a loss may divide by it."""

    def marks(self, tensor: Tensor, widths: float = OUTLYING_WIDTHS) -> Tensor:
        return tensor.cpu().double() < self.span.low / _TIMES_SMALLER


def tiny_values(step: LiveStep, usual: Usual) -> Iterator[Outlier]:
    for field, name, stats in _measured_fields(step, step.batches):
        if (span := usual.ordinary.get(name)) and span.count and 0 < stats.min < span.low / _TIMES_SMALLER:
            yield TinyValue(field, name, stats.min, span)


def code_for_missing(step: LiveStep) -> Outlier | None:
    """A value such as -9999 needs no earlier batch to stand out."""
    for field, name, stats in _measured_fields(step, step.batches):
        for code in _CODES_FOR_MISSING & {stats.min, stats.max} if "float" in stats.dtype else ():
            if not field.tensor.is_meta and len(rest := field.tensor[field.tensor != code]) >= _FEWEST_OTHER_VALUES:
                span = OrdinarySpan(float(rest.min()), float(rest.max()))
                if (outlier := CodeForMissing(field, name, code, span)).is_far:
                    return outlier
    return None


def _measured_fields(step: LiveStep, batches: Sequence[Batch]) -> Iterator[tuple[Field, str, Stats]]:
    """Each with its name in the step's records."""
    for position, batch in enumerate(batches):
        for own in batch.names:
            if (name := prefix_at(position) + own) in step.fields and (stats := step.fields[name].stats()):
                yield Field(batch, own), name, stats
