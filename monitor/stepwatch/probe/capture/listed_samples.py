"""Finds the samples of a list in a dataset, or the reason why the list cannot be meant for it."""

from __future__ import annotations

import posixpath
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from stepwatch.probe.capture import datasets, sample_names
from stepwatch.text.explanation import listed
from stepwatch.text.sample_list import DatasetLabel, Section

_NAMES_COMPARED = 3


class Resolved(NamedTuple):
    indices: set[int]
    keys: Sequence[str] = ()
    """A stream's samples can be known only as they come."""
    is_identified: bool = False
    """The list is known to be about this very dataset. Bare indices fit any that is long enough."""
    misfit: str | None = None
    missing: Sequence[str] = ()
    """The names that it lacks, if that is all that is wrong."""
    is_of_another_fold: bool = False
    """The list is for a dataset of this class and another length, and its names were looked up."""

    def fits_with(self, others: Sequence[Any]) -> bool:
        """In cross-validation, a sample of the list may be held out in this fold."""
        names = {*self.missing}
        for dataset in map(datasets.beneath, others if names else ()):
            names -= _find_either(dataset, datasets.length(dataset) or 0, [*names]).keys()
        return not self.misfit or bool(self.missing and not names)


def resolve(section: Section, dataset: Any, label: DatasetLabel, *, may_be_a_fold: bool = False) -> Resolved:
    if section.dataset and section.dataset != label:
        other = f"it was made for {section.dataset}, but the run trains on {label}"
        is_alike = may_be_a_fold and section.dataset.kind == label.kind and label.length
        named = _by_names(section, dataset, label, other).indices if is_alike else set()
        return Resolved(named, misfit=other, is_of_another_fold=bool(named))
    if label.length is None:
        keys = [*section.names, *map(str, section.indices)]
        return Resolved(set(), [*dict.fromkeys(keys)], is_identified=bool(section.dataset or section.names))
    if (largest := max(section.indices, default=0)) >= label.length:
        return Resolved(set(), misfit=f"it has sample {largest}, but the run trains on {label}, counted from 0")
    for index, then in [pair for pair in section.indices.items() if pair[1]][:_NAMES_COMPARED]:
        now = sample_names.name_of(dataset, index, of_labels=False)
        if now and then and _parts(now)[-1] != _parts(then)[-1]:
            return _by_names(section, dataset, label, misfit=f"sample {index} was {then}, and is now {now}")
    found, misfit = _find_either(dataset, label.length, section.names), None
    if vague := next((name for name, texts in found.items() if len(texts) > 1), None):
        return Resolved(set(), misfit=f"{vague} fits {listed('file', [*found[vague]])}; write more of its path")
    if missing := [name for name in section.names if name not in found]:
        misfit = f"{label.kind} has no sample with the {listed('name', missing)}; indices work with every dataset"
    # Names may be spread over the training's dataset and the evaluation's.
    indices = {index for texts in found.values() for each in texts.values() for index in each}
    is_identified = bool(section.dataset or (section.names and not section.indices))
    return Resolved(indices | {*section.indices}, is_identified=is_identified, misfit=misfit, missing=missing)


def _by_names(section: Section, dataset: Any, label: DatasetLabel, misfit: str) -> Resolved:
    """For a dataset in another order, or another fold."""
    if len(names := [*filter(None, section.indices.values())]) < len(section.indices):
        return Resolved(set(), misfit=misfit)
    resolved = resolve(Section(section.phase, label, names=[*section.names, *names]), dataset, label)
    if len(resolved.indices) > len({*section.names, *names} - {*resolved.missing}):
        # Several samples come from one file, and the name does not say which is meant.
        return Resolved(set(), misfit=misfit)
    return resolved._replace(misfit=resolved.misfit and misfit)


def _find_either(dataset: Any, length: int, names: list[str]) -> dict[str, dict[str, list[int]]]:
    """By the name of a sample's input, or else of its labels."""
    found = _find(dataset, length, names, of_labels=False)
    return found | _find(dataset, length, [name for name in names if name not in found], of_labels=True)


def _find(dataset: Any, length: int, names: list[str], *, of_labels: bool) -> dict[str, dict[str, list[int]]]:
    """For each name, the dataset's own texts that it fits, with their samples. Either may be the longer path."""
    by_last_part = defaultdict(list)
    for name in names:
        by_last_part[_parts(name)[-1]].append((name, _parts(name)))
    found: dict[str, dict[str, list[int]]] = {}
    for index in range(length if names else 0):
        if (text := sample_names.name_of(dataset, index, of_labels=of_labels)) is None:
            continue
        *folders, file = _parts(text)
        for last in {file, posixpath.splitext(file)[0]}:
            for name, parts in by_last_part.get(last, ()):
                if all(map(str.__eq__, reversed(folders), reversed(parts[:-1]))):
                    found.setdefault(name, {}).setdefault(text, []).append(index)
    return found


def _parts(name: str) -> list[str]:
    return posixpath.normpath(name.replace("\\", "/")).split("/")
