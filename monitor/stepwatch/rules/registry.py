"""Every rule, and the manual's page about them, which is made from the rules' own text."""

from __future__ import annotations

import functools
import importlib
import pkgutil
import textwrap
from types import ModuleType

from stepwatch import rules
from stepwatch.rules import Rule
from stepwatch.text.explanation import in_one_line


def detectors(package: ModuleType) -> dict[Rule, type]:
    """Of the package's modules that define both `RULE` and `DETECTOR`, in the order of the modules' names."""
    return {module.RULE: module.DETECTOR for module in _rule_modules(package) if hasattr(module, "DETECTOR")}


def rule_named(name: str) -> Rule:
    """For its traits. One that this release does not know, as from a newer probe, has none."""
    return _by_name().get(name) or Rule(name, "warning", "")


def explanations() -> dict[Rule, str]:
    """Faults first."""
    found = {module.RULE: " ".join((module.__doc__ or "").split()) for module in _rule_modules(rules)}
    return dict(sorted(found.items(), key=lambda item: (item[0].severity, item[0].name)))


def reference() -> str:
    def paragraph(text: str) -> str:
        return textwrap.fill(text, 100, initial_indent="  ", subsequent_indent="  ", break_on_hyphens=False)

    entries = (
        f"{rule.name} ({rule.severity})\n{paragraph(text)}\n{paragraph('fix: ' + in_one_line(rule.advice))}"
        for rule, text in explanations().items()
    )
    return "\n\n".join(entries)


@functools.cache
def _by_name() -> dict[str, Rule]:
    return {rule.name: rule for rule in explanations()}


def _rule_modules(package: ModuleType) -> list[ModuleType]:
    found = []
    for module in _import_all(package.__name__, *package.__path__):
        if hasattr(module, "__path__"):
            found += _rule_modules(module)
        elif hasattr(module, "RULE"):
            found.append(module)
    return found


@functools.cache
def _import_all(package: str, *folders: str) -> list[ModuleType]:
    """Once, because an upgrade may replace the files under a process that is running."""
    return [importlib.import_module(module.name) for module in pkgutil.iter_modules(folders, f"{package}.")]
