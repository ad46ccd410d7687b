"""A dataset may mix other samples into the one that it is asked for, as in a mosaic or a triplet.

A collate function may add padding. The row that holds a bad value is then not the sample that has to be repaired.
"""

from __future__ import annotations

import itertools
import time
from collections import Counter
from collections.abc import Callable, Collection

import torch
from torch import Tensor

from stepwatch.probe.capture import datasets, sample_names
from stepwatch.probe.capture.batches import Batch
from stepwatch.probe.capture.index_uses import index_uses
from stepwatch.probe.diagnosis.experiments import defective
from stepwatch.probe.diagnosis.finding import Finding
from stepwatch.probe.diagnosis.samples.ownership import Blame, ownership_of
from stepwatch.probe.diagnosis.samples.reload_samples import Fields, Path, is_fixed, loading_alone
from stepwatch.probe.runtime import randomness
from stepwatch.probe.stats.transfers import readable, same_values
from stepwatch.schema.records import Defect

MOST_SAMPLES = 4
CERTAIN_LOADS = 3
FEWEST_LOADS, MOST_LOADS = 8, 48
"""A random crop shows a sample's own bad value only now and then."""
MOST_LOADS_OF_OTHERS = 1000
CONFIRMATIONS_TO_TRUST = 8
SECONDS = 2
_MADE_BY_CHANCE = "look at what the dataset does at random: a crop, an augmentation or the choice of another sample"
Load = Callable[[int], Fields]


def clear_borrowers(finding: Finding) -> None:
    batch, blame, defect = finding.batch, finding.blame, finding.defect
    if batch and blame.is_proved and _has_meaningless_indices(batch):
        finding.blame, finding.samples = Blame((), blame.rows, True), []
        finding.evidence.append(
            "no index can be named: the dataset's __getitem__ does not use the one that it is given"
        )
        return
    if batch and blame.is_proved and _ignores_indices(batch):
        finding.evidence.append("the dataset's __getitem__ ignores its index, so that is only a place in this epoch")
    if batch and defect and _is_padding(batch, blame, defect):
        finding.blame = blame._replace(is_sound=True)
        finding.evidence.append("the sample itself is good: the collate function adds that value as padding")
        return
    if not (batch and defect and _may_be_borrowed(batch, blame, defect)):
        return
    keys, path = batch.loader_indices() or [], batch.paths[batch.names.index(defect.field)]
    with loading_alone(batch) as load:
        shares = {at: _share_of_bad_loads(load, keys[at], path, defect) for at in blame.positions}
        source = _only_source(load, batch, path, defect) if max(shares.values()) < 1 else None
        if source is None and 0 < max(shares.values()) < 1 and _others_get_it(load, batch, path, defect, shares):
            shares = dict.fromkeys(shares, 0)
    owners = [at for at, share in shares.items() if share == 1] or [at for at, share in shares.items() if share]
    if source is not None and source not in [keys[at] for at in shares]:
        finding.blame = Blame((), blame.rows, True, blame.packed_rows)
        finding.samples = [batch.origin.dataset.index_of(source)]
        finding.record = sample_names.name_of(batch.dataset, source, of_labels=batch.holds_labels(defect.field))
        finding.evidence.append("the dataset mixes samples at random, and this one alone has such a value every time")
    elif not owners:
        finding.record = next(iter(batch.files_of(defect.field, blame.rows)), None)
        finding.blame = Blame((), blame.rows, True) if finding.record else blame._replace(is_proved=False)
        finding.evidence.append(
            "loaded again, that value does not go with the row's sample: it was mixed in or made at random"
        )
        finding.fix = finding.fix if finding.record else _MADE_BY_CHANCE
    elif len(owners) < len(shares):
        finding.blame = ownership_of(batch).blame(owners, is_proved=True)


class Borrowers:
    """For a check, which may meet thousands of bad samples. It learns which fields are mixed, and then loads less."""

    def __init__(self) -> None:
        self._mixed: set[object] = set()
        self._confirmed: Counter[object] = Counter()

    def cleared(self, batch: Batch, blame: Blame, defect: Defect) -> Blame:
        """Without the samples that only got the bad value by chance."""
        field = batch.origin.dataset.label, defect.field
        if _is_padding(batch, blame, defect):
            return blame._replace(is_sound=True)
        is_trusted = field not in self._mixed and self._confirmed[field] >= CONFIRMATIONS_TO_TRUST
        if is_trusted or not _may_be_borrowed(batch, blame, defect):
            return blame
        keys, path = batch.loader_indices() or [], batch.paths[batch.names.index(defect.field)]
        with loading_alone(batch) as load:
            if field in self._mixed:
                owners = [at for at in blame.positions if _is_always_bad(load, keys[at], path, defect)]
            else:
                shares = {at: _share_of_bad_loads(load, keys[at], path, defect) for at in blame.positions}
                least = min(shares.values())
                if not least or (least < 1 and _others_get_it(load, batch, path, defect, shares)):
                    self._mixed.add(field)
                owners = [at for at, share in shares.items() if share == 1 or field not in self._mixed]
        self._confirmed[field] += 1
        return blame if len(owners) == len(blame.positions) else ownership_of(batch).blame(owners, is_proved=True)


def _has_meaningless_indices(batch: Batch) -> bool:
    """A dataset that reads on from where it was still agrees with indices that come in order."""
    keys = batch.loader_indices() or []
    return keys != sorted(keys) and _ignores_indices(batch)


def _ignores_indices(batch: Batch) -> bool:
    return bool(batch.loader_indices()) and index_uses(datasets.beneath(batch.dataset)).is_ignored


def _is_padding(batch: Batch, blame: Blame, defect: Defect) -> bool:
    """Whether each of these rows is its sample's good values, filled up with one bad value."""
    keys = batch.loader_indices() or []
    if not (batch.custom_collate and blame.is_bad and defect.field in batch.names and max(blame.positions) < len(keys)):
        return False
    path, field = batch.paths[batch.names.index(defect.field)], batch.fields[defect.field]
    if (values := readable(field)) is None or values.dim() < 2 or values.shape != field.shape:
        return False
    is_bad = defective(values, defect)
    # Padding reaches an end of the sequence, whichever way the batch is laid out.
    at_an_end = any(is_bad.select(axis, end).any() for axis in (0, 1) for end in (0, -1) if values.size(axis))
    if not at_an_end or len(values.cpu()[is_bad].double().nan_to_num().unique()) != 1:
        return False
    with loading_alone(batch) as load:
        alone = (load(keys[at]).get(path) for at in blame.positions)
        return all(own is not None and _is_shorter_and_good(own, values, defect) for own in alone)


def _is_shorter_and_good(own: Tensor, batched: Tensor, defect: Defect) -> bool:
    if own.dim() != batched.dim() or _is_bad(own, defect):
        return False
    axis = 0 if own.size(0) == 1 else 1
    rows = (row[~defective(row, defect)] for row in batched.cpu().unbind(axis))
    is_shorter = own.numel() < batched.numel() // batched.size(axis)
    return is_shorter and any(torch.equal(row, own.cpu().reshape(-1)) for row in rows)


def _may_be_borrowed(batch: Batch, blame: Blame, defect: Defect) -> bool:
    is_read_off = blame.is_proved and defect.field in batch.names and not defect.longest
    if not is_read_off or is_fixed(batch) or batch.is_ready_made:
        return False
    return 0 < len(blame.positions) <= MOST_SAMPLES and max(blame.positions) < len(batch.loader_indices() or ())


def _is_always_bad(load: Load, key: int, path: Path, defect: Defect) -> bool:
    fields = (load(key).get(path) for _ in range(CERTAIN_LOADS))
    return all(field is None or _is_bad(field, defect) for field in fields)


def _share_of_bad_loads(load: Load, key: int, path: Path, defect: Defect) -> float:
    """It is 1 also where nothing can be said: the sample is the same every time, or loads too slowly."""
    first, bad, varies, deadline = Fields(), list[bool](), False, time.monotonic() + SECONDS
    before = randomness.whole_state()
    while len(bad) < MOST_LOADS and time.monotonic() < deadline:
        fields = load(key)
        if (field := fields.get(path)) is None or readable(field) is None:
            return 1
        first = first or fields
        bad.append(_is_bad(field, defect))
        if bad == [True] * CERTAIN_LOADS:
            return 1
        varies = varies or any(t.numel() and not same_values(t, first.get(at, t)) for at, t in fields.items())
    # A rare augmentation may not have come again.
    varies = varies or not randomness.is_same(before, randomness.whole_state())
    return sum(bad) / len(bad) if varies and len(bad) >= FEWEST_LOADS else 1


def _others_get_it(load: Load, batch: Batch, path: Path, defect: Defect, blamed: Collection[int]) -> bool:
    """Whether the batch's other samples have such a value now and then too, as where each gets a random partner."""
    others = [key for at, key in enumerate(batch.loader_indices() or ()) if at not in blamed]
    deadline = time.monotonic() + SECONDS
    for key in itertools.islice(itertools.cycle(others), MOST_LOADS_OF_OTHERS):
        if time.monotonic() > deadline:
            break
        if (field := load(key).get(path)) is not None and _is_bad(field, defect):
            return True
    return False


def _only_source(load: Load, batch: Batch, path: Path, defect: Defect) -> int | None:
    """The one sample that has such a value at every load. None unless there is time to look at all."""
    found, deadline = [], time.monotonic() + SECONDS

    def holds(key: int) -> bool:
        fields = load(key)
        like = fields.get(path)
        # A triplet's negative is another sample's anchor.
        alike = [t for t in fields.values() if like is not None and (t.shape, t.dtype) == (like.shape, like.dtype)]
        return any(_is_bad(tensor, defect) for tensor in alike)

    for key in range(batch.origin.dataset.length or 0):
        if time.monotonic() > deadline:
            return None
        found += [key] if all(holds(key) for _ in range(FEWEST_LOADS)) else []
    return found[0] if len(found) == 1 else None


def _is_bad(tensor: Tensor, defect: Defect) -> bool:
    return (values := readable(tensor)) is not None and bool(defective(values, defect).any())
