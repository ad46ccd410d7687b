"""A check's progress bar, and its patience with a script that gives it nothing new."""

from __future__ import annotations

import sys
import time

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TaskID, TextColumn, TimeRemainingColumn

from stepwatch.text.explanation import say

_SECONDS_BETWEEN_DRAWINGS, _SECONDS_BETWEEN_LINES = 0.2, 30
_LONGEST_IDLE_SECONDS = 60


class Bar:
    """Where stderr is no terminal, it prints a line now and then."""

    def __init__(self) -> None:
        self._bar: Progress | None = None
        self._tasks: dict[object, TaskID] = {}
        self._is_drawn = bool(sys.stderr and sys.stderr.isatty())
        self._due_at = time.monotonic() + (0 if self._is_drawn else _SECONDS_BETWEEN_LINES)

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self._due_at

    def show(self, key: object, what: str, done: int, total: int | None) -> None:
        self._due_at = time.monotonic() + (_SECONDS_BETWEEN_DRAWINGS if self._is_drawn else _SECONDS_BETWEEN_LINES)
        if not self._is_drawn:
            say(f"stepwatch: checking {what}: {done:,}{f' of {total:,}' if total else ''} samples")
            return
        if self._bar is None:
            columns = TextColumn("checking {task.description}", markup=False), BarColumn(), MofNCompleteColumn()
            # With no thread of its own, since the loader's workers are forked.
            self._bar = Progress(
                *columns, TimeRemainingColumn(), console=Console(file=sys.stderr), auto_refresh=False, transient=True
            )
            self._bar.start()
        if key not in self._tasks:
            self._tasks[key] = self._bar.add_task(what, total=total)
        self._bar.update(self._tasks[key], completed=done, total=total, refresh=True)

    def close(self) -> None:
        if self._bar:
            self._bar.stop()


class Patience:
    """After its first epoch the script gets one batch an epoch, so that it soon comes to a final evaluation."""

    def __init__(self) -> None:
        self._idle_steps, self._since = 0, time.monotonic()

    def note_step(self, *, is_news: bool) -> None:
        if is_news or not self._idle_steps:
            self._since = time.monotonic()
        self._idle_steps = 0 if is_news else self._idle_steps + 1

    def has_run_out(self, *, has_evaluated: bool, has_unopened_loaders: bool) -> bool:
        steps, seconds = (300, 10) if has_unopened_loaders else (30, 1) if has_evaluated else (300, 1)
        waited = time.monotonic() - self._since if self._idle_steps else 0
        return waited > _LONGEST_IDLE_SECONDS or (self._idle_steps > steps and waited > seconds)
