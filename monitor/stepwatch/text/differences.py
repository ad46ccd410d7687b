"""What differs between runs' settings and source files, and the words for it."""

from __future__ import annotations

import difflib
import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from stepwatch.schema.records import Config, RunSummary, Setting, SourceFile
from stepwatch.schema.summaries import SettingChange, SourceChange

LONGEST_VALUE = 80
_ORDER = ("args", "hydra", "trial", "hparams", "datamodule", "script", "env", "trainer", "arguments")
"""What the user chose comes first, and what follows from it later."""


def is_environment(name: str) -> bool:
    return name.startswith(("version.", "git."))


def differing(configs: Sequence[Config]) -> list[str]:
    """The names of the settings on which the runs do not all agree, likeliest cause first."""
    configs = [config for config in configs if config]
    groups = [{*map(_group, config)} if "optimizer.class" not in config else None for config in configs]
    found = []
    for name in dict.fromkeys(name for config in configs for name in config):
        # Unknown is not different: a library may be imported late, and a run may end before it uses its optimizer.
        values = {
            config.get(name)
            for config, known in zip(configs, groups, strict=True)
            if name in config or not (is_environment(name) or (known is not None and _group(name) not in known))
        }
        found += [name] * (len(values) > 1)
    if "arguments" in found and any(name.startswith(("args.", "hydra.")) for name in found):
        found.remove("arguments")
    return sorted(found, key=rank)


def rank(name: str) -> int:
    return _ORDER.index(group) if (group := _group(name)) in _ORDER else len(_ORDER) + is_environment(name)


def distinguishing(configs: Sequence[Config]) -> list[str]:
    """Without those that only repeat an earlier one, as `optimizer.lr` repeats `args.lr`."""
    names, shown = [], set()
    for name in differing(configs):
        values = tuple(config.get(name) for config in configs)
        # Two switches that agree have nothing to do with each other.
        if values not in shown or rank(name) < _ORDER.index("trainer") or bool in map(type, values):
            names.append(name)
            shown.add(values)
    return names


def telling_apart(runs: Sequence[RunSummary]) -> dict[str, list[str]]:
    """For each run's id, the settings that vary among the runs of its script."""
    by_script: dict[str | None, list[RunSummary]] = {}
    for run in runs:
        by_script.setdefault(run.script, []).append(run)
    found = {}
    for own in by_script.values():
        names = distinguishing([run.config for run in own])
        counts = Counter((name, run.config.get(name)) for run in own for name in names)
        for run in own:
            # Only a few are shown. Of those that the user chose, the run's rarest values come first.
            order = {name: counts[name, run.config.get(name)] if _is_chosen(name) else math.inf for name in names}
            found[run.id] = sorted(names, key=order.__getitem__)
    return found


def pairs(config: Config, names: Iterable[str]) -> list[str]:
    return [f"{name}={value_text(config[name], name)}" for name in names if name in config]


def of_settings(first: Config, second: Config) -> list[SettingChange]:
    return [SettingChange(name, first.get(name), second.get(name)) for name in differing([first, second])]


def of_sources(
    first: Mapping[str, SourceFile], second: Mapping[str, SourceFile], scripts: tuple[str | None, str | None]
) -> list[SourceChange]:
    """Given the files that differ. The two scripts are compared with each other even if their names differ."""
    old_script, new_script = (re.split(r"[\\/]", script or "")[-1] for script in scripts)
    old_names = {path: path for path in first}
    if old_script in first.keys() - second.keys() and new_script in second.keys() - first.keys():
        old_names[new_script] = old_names.pop(old_script)
    changes = []
    for path in sorted({*old_names, *second}, key=lambda path: (path != new_script, path)):
        old, new = first.get(old_names.get(path, "")), second.get(path)
        if old is None or new is None:
            changes.append(SourceChange(path, "removed" if old else "added"))
        elif old.digest == new.digest:
            continue
        elif old.text is None or new.text is None:
            changes.append(SourceChange(path, "changed"))
        else:
            lines = difflib.unified_diff(old.text.split("\n"), new.text.split("\n"), n=2, lineterm="")
            changes.append(SourceChange(path, "changed", [*lines][2:]))
    return changes


def in_brief(first: Config, second: Config, sources: Sequence[SourceChange]) -> list[str]:
    """What the user has chosen or edited, and then what may follow from it."""
    names = [name for name in distinguishing([first, second]) if name != "git.dirty"]
    lines = [setting_text(SettingChange(name, first.get(name), second.get(name))) for name in names]
    chosen = sum(map(_is_chosen, names))
    return [*lines[:chosen], *map(source_text, sources), *lines[chosen:]]


def value_text(value: Setting, name: str = "") -> str:
    if value is None or value == "":
        return "not set" if value is None else '""'
    text = " ".join(str(value).split())
    if name == "git.commit":
        return text[:10]
    # Paths and commands tend to differ at their ends.
    return text if len(text) <= LONGEST_VALUE else f"{text[:20]}...{text[23 - LONGEST_VALUE :]}"


def setting_text(change: SettingChange) -> str:
    return f"{change.name} was {value_text(change.first, change.name)}, now {value_text(change.second, change.name)}"


def source_text(change: SourceChange) -> str:
    if change.kind != "changed":
        return f"{change.path} is {'new' if change.kind == 'added' else 'no longer used'}"
    if not change.lines or not (hunk := re.match(r"@@ \S+ \+(\d+)", change.lines[0])):
        return f"{change.path} has changed"
    line = int(hunk[1]) + next(at for at, text in enumerate(change.lines[1:]) if not text.startswith(" "))
    others = sum(text.startswith("@@") for text in change.lines) - 1
    return f"{change.path} has changed at line {line}" + (" and further down" if others else "")


def _is_chosen(name: str) -> bool:
    return _group(name) in _ORDER


def _group(name: str) -> str:
    return name.partition(".")[0]
