"""The samples behind an error of a loader's, which does not say for which sample it was raised."""

from __future__ import annotations

import contextlib
import math

from torch import Tensor
from torch.utils.data import default_collate

from stepwatch.probe.capture import datasets
from stepwatch.probe.capture.batches import Batch
from stepwatch.probe.diagnosis.blame.other_samples import Difference, Part, odd_forms
from stepwatch.probe.diagnosis.experiments import breaking_collation
from stepwatch.probe.diagnosis.explain.unloadable import advice_on
from stepwatch.probe.diagnosis.finding import Finding
from stepwatch.probe.diagnosis.samples import reload_samples
from stepwatch.probe.diagnosis.samples.ownership import Blame
from stepwatch.probe.runtime import trees

_LEAVE_ROOM = (
    "the dataset's last samples are too short: if it cuts windows from a series, let __len__ leave room for a whole "
    "window and its target\notherwise pad or drop them"
)


def blame_loading(finding: Finding, batch: Batch) -> None:
    loaded = reload_samples.load(batch)
    positions = reload_samples.failing_positions(loaded)
    if positions:
        finding.fix = advice_on(loaded[positions[0]]) or _advice_on_the_length(batch, loaded, positions)
    if not any(isinstance(item, Exception) for item in loaded.values()):
        odd = odd_forms(batch, loaded)
        if batch.custom_collate:
            positions = breaking_collation(batch, [*loaded.values()], odd)
        elif odd and _can_be_stacked(loaded, usual := loaded.keys() - odd):
            positions = [at for at in odd if not (usual and _can_be_stacked(loaded, usual | {at}))]
        if positions and positions[0] in odd:
            _compare(finding, odd[positions[0]], len(positions))
            if _are_cut_off_by_the_end(batch, positions, odd[positions[0]]):
                finding.fix = _LEAVE_ROOM
    finding.blame = Blame(positions, positions, is_proved=True)


def _advice_on_the_length(batch: Batch, loaded: dict[int, object], positions: list[int]) -> str | None:
    indices, label = batch.samples(positions), batch.origin.dataset.label
    is_the_last = bool(label and label.length and label.length - 1 in indices)
    if is_the_last and all(isinstance(loaded[at], IndexError) for at in positions):
        return "that is the dataset's last index: see whether __len__ returns more than there is"
    return None


def _are_cut_off_by_the_end(batch: Batch, positions: list[int], difference: Difference) -> bool:
    """They are too short, and so is the dataset's very last sample."""
    (own, usual), label = difference, batch.origin.dataset.label
    if isinstance(own, str) or isinstance(usual, str) or len(own) != len(usual) or not (label and label.length):
        return False
    is_early = min(batch.samples(positions), default=0) < label.length / 2
    if is_early or math.prod(own) >= math.prod(usual) or reload_samples.is_fixed(batch):
        return False
    ends = Batch(None, batch.origin, [0, label.length - 2, label.length - 1], dataset=datasets.beneath(batch.dataset))
    sizes = [sum(map(Tensor.numel, trees.split(item, arrays=True)[1])) for item in reload_samples.load(ends).values()]
    return len(sizes) == 3 and sizes[0] >= sizes[1] > sizes[2]


def _can_be_stacked(loaded: dict[int, object], positions: set[int]) -> bool:
    items = [loaded[at] for at in sorted(positions)]
    with contextlib.suppress(Exception):
        return not items or default_collate(items) is not None
    return False


def _described(part: Part) -> str:
    return part if isinstance(part, str) else f"shape {part}" if part else "a number"


def _compare(finding: Finding, difference: Difference, count: int) -> None:
    own, usual = difference
    subject = "it" if count == 1 else "the first"
    finding.evidence.append(f"{subject} has {_described(own)}, where the others have {_described(usual)}")
    if isinstance(own, str) or isinstance(usual, str) or len(usual) != 3:
        return
    for channels, rest in ((0, slice(1, None)), (2, slice(2))):
        is_same_size = [*own] == [*usual][rest] or (len(own) == 3 and own[rest] == usual[rest] and own[channels] <= 4)
        if usual[channels] in (1, 3) and is_same_size:
            mode = "RGB" if usual[channels] == 3 else "L"
            finding.fix = f'its channels differ, so load every picture in one mode: Image.open(path).convert("{mode}")'
