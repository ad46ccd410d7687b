"""Every rule, and the manual's page about them, which is made from the rules' own text."""

from __future__ import annotations

import importlib
import pkgutil
from collections.abc import Mapping
from types import ModuleType

from stepwatch import rules
from stepwatch.records import Step, Tuning
from stepwatch.rules import (
    Condition,
    Rule,
    Watcher,
    bound_forecast,
    divergence,
    input_shift,
    label_shift,
    loss_scale_collapse,
    memory_forecast,
    overflow_forecast,
)

_WATCHERS: dict[Rule, type[Watcher]] = {
    overflow_forecast.RULE: overflow_forecast.OverflowForecast,
    divergence.RULE: divergence.Divergence,
    loss_scale_collapse.RULE: loss_scale_collapse.LossScaleCollapse,
    bound_forecast.RULE: bound_forecast.BoundForecast,
    memory_forecast.RULE: memory_forecast.MemoryForecast,
    input_shift.RULE: input_shift.InputShift,
    label_shift.RULE: label_shift.LabelShift,
}


def explanations() -> dict[Rule, str]:
    """Faults first."""
    modules: list[ModuleType] = [
        importlib.import_module(f"{rules.__name__}.{m.name}") for m in pkgutil.iter_modules(rules.__path__)
    ]
    found = {module.RULE: " ".join((module.__doc__ or "").split()) for module in modules if hasattr(module, "RULE")}
    return dict(sorted(found.items(), key=lambda item: (item[0].severity, item[0].name)))


def reference() -> str:
    entries = (
        f"{rule.name} ({rule.severity})\n  {text}\n  fix: {'; '.join(rule.advice.splitlines())}"
        for rule, text in explanations().items()
    )
    return "\n\n".join(entries)


class Watchers:
    """The trend rules over one process's steps. A new job, such as the next fold, starts them afresh."""

    def __init__(self, tuning: Mapping[str, Tuning]) -> None:
        self._tuning = tuning
        self._job: int | None = None
        self._watchers: dict[Rule, Watcher] = {}
        self.sequence = -1

    def observe(self, step: Step) -> list[tuple[Rule, Condition]]:
        if step.sequence <= self.sequence:
            return []
        self.sequence = step.sequence
        if step.job != self._job:
            patiences = {rule: self._tuning.get(rule.name, 1.0) for rule in _WATCHERS}
            self._job = step.job
            self._watchers = {
                rule: _WATCHERS[rule](patience) for rule, patience in patiences.items() if patience != "off"
            }
        return [(rule, news) for rule, watcher in self._watchers.items() if (news := watcher.observe(step)) is not None]
