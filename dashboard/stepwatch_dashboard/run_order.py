"""Searches, sorts and groups the list of runs, also by their settings."""

from __future__ import annotations

import math
from collections.abc import Sequence

from stepwatch.schema.records import Setting
from stepwatch.schema.summaries import Verdict
from stepwatch.text.differences import value_text

NEWEST, UNGROUPED = "newest", "nothing"
ORDERS = (NEWEST, "loss", "step", "name")
GROUPS = (UNGROUPED, "name", "project", "owner", "state")


def matches(verdict: Verdict, words: Sequence[str]) -> bool:
    """`words` are casefolded. One such as `lr=0.1` asks for a setting with exactly that value."""
    run, finding = verdict.run, verdict.finding
    texts = [run.name, run.id, run.host, run.project, run.owner, run.status, verdict.label]
    texts += [finding.rule, finding.summary] if finding else []
    text = " ".join(filter(None, texts)).casefold()
    return all(word in text or any(_is_setting(word, *each) for each in run.config.items()) for word in words)


def arranged(verdicts: Sequence[Verdict], order: str, descending: bool, group: str) -> list[tuple[str, Verdict]]:
    """Each with the heading of its group. `verdicts` are newest first. Runs without the value come last."""
    if order == NEWEST:
        found = [*reversed(verdicts)] if descending else [*verdicts]
    else:
        found = sorted(verdicts, key=lambda verdict: _place(_value(verdict, order)), reverse=descending)
        found.sort(key=lambda verdict: _place(_value(verdict, order))[0] == 2)
    if group == UNGROUPED:
        return [("", verdict) for verdict in found]
    found.sort(key=lambda verdict: _place(_value(verdict, group)))
    return [(f"{group}: {value_text(_value(verdict, group), group)}", verdict) for verdict in found]


def _is_setting(word: str, name: str, value: Setting) -> bool:
    wanted, is_pair, text = word.partition("=")
    if not is_pair:
        return isinstance(value, str) and word in value.casefold()
    if not f".{name.casefold()}".endswith(f".{wanted}"):
        return False
    try:
        return str(value).casefold() == text or (isinstance(value, int | float) and float(text) == value)
    except ValueError:
        return False


def _value(verdict: Verdict, name: str) -> Setting:
    if name == "state":
        return verdict.state
    return getattr(verdict.run, name) if name in (*ORDERS, *GROUPS) else verdict.run.config.get(name)


def _place(value: Setting) -> tuple[int, float, str]:
    if isinstance(value, str):
        return 1, 0, value.casefold()
    return (2, 0, "") if value is None or math.isnan(value) else (0, value, "")
