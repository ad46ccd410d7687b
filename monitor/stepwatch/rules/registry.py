"""Every rule, and the manual's page about them, which is made from the rules' own text."""

from __future__ import annotations

import importlib
import pkgutil
import textwrap
from types import ModuleType

from stepwatch import rules
from stepwatch.rules import Rule


def explanations() -> dict[Rule, str]:
    """Faults first."""
    modules: list[ModuleType] = [
        importlib.import_module(m.name) for m in pkgutil.walk_packages(rules.__path__, f"{rules.__name__}.")
    ]
    found = {module.RULE: " ".join((module.__doc__ or "").split()) for module in modules if hasattr(module, "RULE")}
    return dict(sorted(found.items(), key=lambda item: (item[0].severity, item[0].name)))


def reference() -> str:
    def paragraph(text: str) -> str:
        return textwrap.fill(text, 100, initial_indent="  ", subsequent_indent="  ", break_on_hyphens=False)

    entries = (
        f"{rule.name} ({rule.severity})\n{paragraph(text)}\n{paragraph('fix: ' + '; '.join(rule.advice.splitlines()))}"
        for rule, text in explanations().items()
    )
    return "\n\n".join(entries)
