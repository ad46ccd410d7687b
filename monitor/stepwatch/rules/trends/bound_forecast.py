"""The largest index into a table, or the length of the sequences, has long been rising toward the table's size. Using
the whole of a table is normal, and so is a first epoch of sorted data."""

from __future__ import annotations

from stepwatch.rules import ENDED, Condition, Rule
from stepwatch.rules.trends._series import Lapse, Trends
from stepwatch.schema.records import Step

RULE = Rule(
    "bound-forecast",
    "warning",
    "if nothing stops the rise in time, cap the length or enlarge the table",
    foretells=("index-out-of-range",),
)

LEAST_SHARE_USED = 0.6
LEAST_RISE = 0.08


class BoundForecast:
    def __init__(self, patience: float = 1) -> None:
        self._least_rise = LEAST_RISE * patience
        self._trends, self._lapse = Trends((6, 24, 96, 384), max), Lapse()
        self._records: dict[str, int] = {}
        self._first_epoch: int | None = None

    def observe(self, step: Step) -> Condition | None:
        if step.phase != "train":
            return None
        found = None
        self._first_epoch = step.epoch if self._first_epoch is None else self._first_epoch
        for table, (top, size) in step.tables.items():
            # The record so far: a series that starts over with each epoch then rises only once.
            self._records[table] = record = max(top, self._records.get(table, 0))
            for window in self._trends.add(table, step.step, record):
                is_close = LEAST_SHARE_USED * size <= record < size - 1 and window.rise >= self._least_rise * size
                if not is_close or not window.rises_steadily(slowest=0.4, latest=0.6):
                    continue
                left = window.steps_until(size)
                may_be_sorted = step.epoch == self._first_epoch and step.batches_left is not None
                if not may_be_sorted or left[1] < (step.batches_left or 0) / 2:
                    self._lapse.confirm(window)
                    course = f"rose from {window.levels[0]:.0f} to {record} in {window.span} steps"
                    outlook = f"if that goes on, it passes the table's {size} rows in {left[0]} to {left[1]} steps"
                    found = Condition(f"the largest index into {table} {course}; {outlook}", table, steps_left=left)
        return found or (ENDED if self._lapse.is_over(step.step) else None)


DETECTOR = BoundForecast
