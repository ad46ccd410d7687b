"""The name of a class that the model has no output for, from the dataset's own list of classes."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from stepwatch.probe.capture import datasets, tables
from stepwatch.probe.capture.batches import Batch
from stepwatch.probe.diagnosis.experiments import defective
from stepwatch.probe.diagnosis.finding import Finding
from stepwatch.probe.stats.labels import LABEL_NAME
from stepwatch.probe.stats.transfers import readable

_CLASSES = re.compile(r"class|categor|label", re.I)
MOST_NAMED = 3
_FOLDERS_OF_TOOLS = (".ipynb_checkpoints", ".DS_Store", "__MACOSX", "__pycache__", ".cache", ".git")


def class_evidence(finding: Finding, batch: Batch) -> list[str]:
    defect = finding.defect
    field = batch.fields.get(defect.field) if defect and defect.whole_numbers else None
    if defect is None or field is None or readable(field) is None:
        return []
    if not (LABEL_NAME.search(defect.field) or finding.op in ("cross_entropy", "nll_loss", "one_hot")):
        return []
    names = _classes_of(datasets.beneath_subsets(batch.dataset, 0)[0])
    values = [int(value) for value in field.cpu()[defective(field, defect)].nan_to_num().unique().tolist()]
    return [
        f"label {value} is {names[value]!r}, one of the dataset's {len(names)} classes"
        for value in values[:MOST_NAMED]
        if value in names
    ]


def note_a_tools_folder(finding: Finding, batch: Batch) -> None:
    """A dataset that takes every folder for a class also takes those that tools leave behind."""
    names = _classes_of(datasets.beneath(batch.dataset)).values()
    if folder := next((name for name in names if name in _FOLDERS_OF_TOOLS), None):
        finding.evidence.append(f"the dataset counts {folder} as a class, which moves the labels after it up by one")
        finding.fix = f"remove {folder} from the dataset's folder"


def _classes_of(dataset: Any) -> dict[int, str]:
    """Nothing, where the dataset has several lists that disagree."""
    if tables.is_table(dataset):
        held = [getattr(feature, "names", None) for feature in dataset.features.values()]
    else:
        attributes = {**vars(type(dataset)), **getattr(dataset, "__dict__", {})}
        held = [value for name, value in attributes.items() if _CLASSES.search(name)]
    found = [names for value in held if (names := _numbered(value)) and len(names) != datasets.length(dataset)]
    return found[0] if found and all(names == found[0] for names in found) else {}


def _numbered(value: object) -> dict[int, str]:
    if not isinstance(value, list | tuple | Mapping):
        return {}
    pairs = [*(value.items() if isinstance(value, Mapping) else enumerate(value))]
    pairs = [(second, first) if isinstance(first, str) else (first, second) for first, second in pairs]
    is_named = all(isinstance(number, int) and isinstance(name, str) for number, name in pairs)
    return dict(pairs) if is_named and len({name for _, name in pairs}) == len(dict(pairs)) == len(pairs) else {}
