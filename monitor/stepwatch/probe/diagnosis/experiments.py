"""Proves which samples are guilty, by running the step again with the batch's samples replaced or moved.

A sample is guilty if the fault goes when it is replaced and stays when another is, or if the fault moves with it.
"""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from stepwatch.probe.capture.batches import Batch
from stepwatch.probe.diagnosis.samples.collation import NOBODY, axis_of, is_even, measure
from stepwatch.probe.diagnosis.samples.concatenated import owners_when_joined
from stepwatch.probe.diagnosis.samples.ownership import Blame, Ownership, can_collate_again, ownership_of
from stepwatch.probe.diagnosis.samples.reload_samples import (
    Collate,
    Collated,
    Path,
    collating,
    fields_of,
    lists_of,
    load_all,
)
from stepwatch.probe.diagnosis.side_effects.stand_ins import Abort
from stepwatch.probe.diagnosis.tracing.rerun import Field, Observed, Outcome, Rerun, Substitute, WithLists
from stepwatch.probe.runtime import trees
from stepwatch.probe.runtime.torch_compat import is_nested
from stepwatch.probe.stats.transfers import has_nonfinite
from stepwatch.schema.records import Defect

SEARCH_SECONDS = 2.5
LARGEST_MADE_DENSE = 2**24
_DONORS_TRIED = 4
Order = Sequence[int]
"""For each position of the batch, the position of the sample that takes it."""


class _Change(NamedTuple):
    tensor: Callable[[Path, Tensor], Tensor]
    lists: dict[Path, Sequence[Any]]


class Inconclusive(Exception):
    pass


class Trial(NamedTuple):
    """A way to ask whether the step fails with another batch in the place of its own."""

    rerun: Rerun
    fails: Callable[[Outcome], bool]
    locate: Callable[[Substitute], Sequence[Tensor]] | None = None
    """Runs the step, and gives the bad positions along each axis of the tensor that goes wrong."""


def defective(tensor: Tensor, defect: Defect) -> Tensor:
    """True at each value that is outside the defect's range, or is not finite."""
    values = tensor.cpu().double()
    # A float field that is used as an index is cut to whole numbers first.
    judged = values.trunc() if defect.whole_numbers else values
    bad = ~(values.isfinite() & (judged >= defect.low) & (judged <= defect.high))
    return bad if defect.ignore is None else bad & (values != defect.ignore)


def holders_of_nonfinite(field: Field) -> Blame:
    return holders_of(field, lambda tensor: ~tensor.isfinite())


def holders_of(field: Field, is_bad: Callable[[Tensor], Tensor]) -> Blame:
    """The samples that put bad values into a field."""
    batch, ownership = field.batch, ownership_of(field.batch)
    if is_nested(field.tensor):
        rows = [row for row, part in enumerate(field.tensor.unbind()) if is_bad(part).any()]
        if (owners := ownership.rows) is None or len(owners) != field.tensor.size(0):
            return Blame(rows, rows) if field.tensor.size(0) == ownership.count else Blame()
        return ownership.blame(sorted({*owners[rows].tolist()} - {NOBODY}), is_proved=ownership.is_certain)
    if field.tensor.layout is not torch.strided:
        if field.tensor.numel() > LARGEST_MADE_DENSE:
            return Blame()
        in_dense, is_bad = is_bad, lambda tensor: in_dense(tensor.to_dense())
    blame = ownership.holders(field.path, is_bad(field.tensor))
    is_read_off, may_have_spread = bool(blame) and blame.is_proved, 2 < len(blame.positions) == batch.size
    if (is_read_off and not may_have_spread) or not (can_collate_again(batch) and (items := load_all(batch))):
        return blame
    deadline = time.monotonic() + SEARCH_SECONDS

    def holds_with(order: Order) -> bool:
        fields = collate([items[at] for at in order])
        if field.path not in fields or time.monotonic() > deadline:
            raise Inconclusive
        return bool(is_bad(fields[field.path]).any())

    with collating(batch) as collate, contextlib.suppress(Inconclusive):
        if holds_with(range(len(items))):
            positions = _search(holds_with, len(items), blame.positions)
            if not positions and has_nonfinite(field.tensor):
                positions = _spreading(items, holds_with)
            if positions:
                return ownership.blame(positions, is_proved=True)
        if is_read_off:
            return blame
        # A random mask or crop may hide the value in one copy of its sample, but hardly in all.
        if blame and all(holds_with([at] * len(items)) for at in blame.positions):
            return blame._replace(is_proved=_goes_without(blame.positions, len(items), holds_with))
    return blame


def _spreading(items: list[Any], holds_with: Callable[[Order], bool]) -> list[int]:
    """A collate function that standardises spreads one sample's NaN, and makes its own of a batch of copies."""
    tensors = [trees.split(item, arrays=True)[1] for item in items]
    found = [at for at, own in enumerate(tensors) if any(map(has_nonfinite, own))]
    return found if found and _goes_without(found, len(items), holds_with) else []


def owners_of_rows(field: Field, rows: list[int]) -> Blame:
    """Nobody, unless the field has its samples along the first axis."""
    ownership = ownership_of(field.batch)
    owners = ownership.owners.get(field.path)
    if owners is None or (owners.dim() and axis_of(owners) != 0):
        return Blame()
    marked = torch.zeros(field.tensor.shape, dtype=torch.bool, device="cpu")
    marked[rows] = True
    return ownership.holders(field.path, marked)


def are_few(positions: Sequence[int], batch: Batch) -> bool:
    """What happens in most samples is no sample's fault."""
    size = batch.size or 0
    return len(positions) <= size / 2 or size <= 2


def guilty(trial: Trial, batch: Batch, suggestions: list[list[int]]) -> Blame:
    """Nobody, where no experiment settles it."""
    ownership = ownership_of(batch)
    if ownership.count == 1:
        return ownership.blame([0], is_proved=True)
    with _arrangements(batch) as arrangements:
        for arrangement in arrangements:
            experiment = _Experiment(trial, batch, arrangement)
            for method in (experiment.by_replacing, experiment.by_moving):
                with contextlib.suppress(Inconclusive):
                    if positions := method(suggestions):
                        return ownership.blame(positions, is_proved=arrangement.is_certain)
    return Blame()


def without(trial: Trial, batch: Batch, positions: Collection[int]) -> Outcome | None:
    """The step with other samples in the place of these. None where it cannot be run so."""
    with _arrangements(batch) as arrangements:
        for arrangement in arrangements:
            others = [at for at in range(arrangement.count) if at not in positions]
            experiment = _Experiment(trial, batch, arrangement)
            with contextlib.suppress(Inconclusive):
                if others and not (outcome := experiment._run(_keeping(others, others, arrangement.count))).error:
                    return outcome
    return None


def passes_in_pairs(trial: Trial, batch: Batch, positions: Sequence[int]) -> bool:
    """Whether the fault goes once the batch holds each of these samples twice, as for an anchor with no positive."""
    with _arrangements(batch) as arrangements:
        for arrangement in arrangements:
            experiment, count = _Experiment(trial, batch, arrangement), arrangement.count
            others = [at for at in range(count) if at not in positions]
            with contextlib.suppress(Inconclusive):
                # Among copies of itself, an outlier passes too wherever the step standardises.
                if not experiment.fails_with(range(count)) or experiment.fails_with([positions[0]] * count):
                    continue
                # The sample that makes room may itself be another's only company.
                for first in range(min(_DONORS_TRIED, len(others) - len(positions))):
                    twins = dict(zip(others[first:], positions, strict=False))
                    if not experiment.fails_with([twins.get(at, at) for at in range(count)]):
                        return True
    return False


def failing_alone(trial: Trial, batch: Batch) -> Blame:
    """For an error whose cause is unknown. It may lie in how samples stand to each other, as in an unsorted batch."""
    used = [field for field in trial.rerun.fields if field.batch is batch and field.tensor.dim()]
    with _arrangements(batch) as arrangements:
        for arrangement in arrangements:
            experiment = _Experiment(trial, batch, arrangement)
            with contextlib.suppress(Inconclusive):
                found = experiment.by_replacing([]) if all(map(arrangement.moves, used)) else []
                if found and are_few(found, batch) and all(experiment.fails_by_itself(at, found) for at in found):
                    return ownership_of(batch).blame(found, is_proved=arrangement.is_certain)
    return Blame()


def breaking_collation(batch: Batch, items: list[Any], suspects: Collection[int]) -> list[int]:
    """The few samples with which the script's collate function raises, and without which it does not."""
    count, deadline = len(items), time.monotonic() + SEARCH_SECONDS

    def fails_with(order: Order) -> bool:
        if time.monotonic() > deadline:
            raise Inconclusive
        return not collate([items[at] for at in order])

    with collating(batch) as collate, contextlib.suppress(Inconclusive):
        if count == len(batch.loader_indices() or ()) > 2 and fails_with(range(count)):
            found = _search(fails_with, count, suspects)
            if 0 < len(found) < count / 2 and _goes_without(found, count, fails_with):
                return found
    return []


class _Arrangement(Protocol):
    """A way to make the batch with its samples in another order, or with some standing in for others."""

    count: int
    is_certain: bool

    def change(self, order: Order) -> _Change: ...
    def ownership(self, order: Order) -> Ownership: ...
    def moves(self, field: Field) -> bool: ...


class _Collating:
    """Fits every layout, but misses a fault that came from a random augmentation."""

    is_certain = True

    def __init__(self, batch: Batch, collate: Collate, items: list[Any]) -> None:
        self._batch, self._collate, self._items, self.count = batch, collate, items, len(items)

    def change(self, order: Order) -> _Change:
        fields = self._collate([self._items[at] for at in order])
        if not fields.keys() >= {*self._batch.paths}:
            raise Inconclusive
        lists = fields.lists if isinstance(fields, Collated) else {}
        return _Change(lambda path, tensor: fields[path].to(tensor.device, tensor.dtype, copy=True), lists)

    def ownership(self, order: Order) -> Ownership:
        items = [self._items[at] for at in order]
        owners = measure(self._collate, items)
        return Ownership(self.count, owners, is_certain=True, joined=owners_when_joined(self._collate(items), owners))

    def moves(self, field: Field) -> bool:
        return True


class _SwappingRows:
    """Uses the batch's own values and keeps its shapes, but needs as many rows for each sample."""

    def __init__(self, batch: Batch, rows: Tensor) -> None:
        self._ownership, self._rows = ownership_of(batch), rows
        self._fields = fields_of(batch)
        self._lists: dict[Path, Any] = {path: each for path, each in lists_of(batch).items() if len(each) == len(rows)}
        self.count, self.is_certain = self._ownership.count, self._ownership.is_certain

    def change(self, order: Order) -> _Change:
        def swapped(path: Path, tensor: Tensor) -> Tensor:
            if (found := self._division(path)) is None:
                return tensor
            axis, owners = found
            return tensor.index_select(axis, _rearranged(owners, order).to(tensor.device))

        taken = _rearranged(self._rows, order).tolist()
        return _Change(swapped, {path: type(each)(each[row] for row in taken) for path, each in self._lists.items()})

    def ownership(self, order: Order) -> Ownership:
        return self._ownership

    def moves(self, field: Field) -> bool:
        return self._division(field.path) is not None

    def _division(self, path: Path) -> tuple[int, Tensor] | None:
        known, shape = self._ownership.owners, self._fields[path].shape
        # A mask or a vector of lengths holds no sample's values, and is laid out like the field that it describes.
        alike = (known[other] for other, t in self._fields.items() if other in known and t.shape[:2] == shape[:2])
        owners = known[path] if path in known else next(alike, None)
        if owners is None:
            return (shape.index(len(self._rows)), self._rows) if len(self._rows) in shape[:2] else None
        axis = axis_of(owners)
        is_divided = axis is not None and shape[axis : axis + 1] == (owners.numel(),) and is_even(owners, self.count)
        return (axis, owners.reshape(-1)) if axis is not None and is_divided else None


def _rearranged(owners: Tensor, order: Order) -> Tensor:
    """For each row, the row that takes its place."""
    slots = owners.sort(stable=True).indices.view(len(order), -1)
    taken = torch.empty_like(owners)
    taken[slots] = slots[[*order]]
    return taken


@contextlib.contextmanager
def _arrangements(batch: Batch) -> Iterator[list[_Arrangement]]:
    ownership, found = ownership_of(batch), list[_Arrangement]()
    with contextlib.ExitStack() as stack:
        if can_collate_again(batch) and (items := load_all(batch)):
            found.append(_Collating(batch, stack.enter_context(collating(batch)), items))
        if (rows := ownership.rows) is not None and is_even(rows, ownership.count):
            found.append(_SwappingRows(batch, rows))
        yield found


class _Experiment:
    def __init__(self, trial: Trial, batch: Batch, arrangement: _Arrangement) -> None:
        self._trial, self._batch, self._arrangement = trial, batch, arrangement
        self._count, self._deadline = arrangement.count, trial.rerun.scene.deadline
        self._errors: set[type] = {type(None)}

    def by_replacing(self, suggestions: list[list[int]]) -> list[int]:
        count = self._count
        # The control: unchanged, it has to fail.
        control = self._run(range(count))
        if not self._trial.fails(control):
            raise Inconclusive
        self._errors.add(type(control.error))
        for suspects in suggestions:
            if not _goes_without(suspects, count, self.fails_with):
                continue
            if len(suspects) > 1:
                # Some of them may be innocent.
                self._hurry()
                return _search(self.fails_with, count, suspects, among=suspects)
            others = [at for at in range(count) if at not in suspects]
            if self.fails_with([others[-1] if at == others[0] else at for at in range(count)]):
                return suspects
        self._hurry()
        return _search(self.fails_with, count, suggestions[0] if suggestions else [])

    def by_moving(self, suggestions: list[list[int]]) -> list[int]:
        """A rotation keeps the batch's total sizes, which recorded code may have built in, and makes no duplicates."""
        if (locate := self._trial.locate) is None or not suggestions:
            return []
        found, places = [], []
        for order in ([*range(self._count)], [*range(1, self._count), 0]):
            along_axes = locate(self._substitute(order))
            suggested = self._arrangement.ownership(order).suggested(along_axes)
            found.append([sorted(order[at] for at in positions) for positions in suggested])
            places.append([axis.tolist() for axis in along_axes])
        followed = (each for each in found[0] if each in found[1] and len(each) < self._count)
        return next(followed, []) if places[0] != places[1] else []

    def fails_with(self, order: Order) -> bool:
        outcome = self._run(order)
        if type(outcome.error) not in self._errors:
            # The change broke the step in another way, which says nothing about the fault.
            raise Inconclusive
        return self._trial.fails(outcome)

    def fails_by_itself(self, position: int, suspects: Collection[int]) -> bool:
        """Copies of an empty sample make a batch of length 0, which fails in another way than a padded one."""
        outcome = self._run([position] * self._count)
        if type(outcome.error) in self._errors:
            return self._trial.fails(outcome)
        other = next((at for at in range(self._count) if at not in suspects), None)
        return other is not None and not self.fails_with([other] * self._count)

    def _hurry(self) -> None:
        self._deadline = min(self._deadline, time.monotonic() + SEARCH_SECONDS)

    def _run(self, order: Order) -> Outcome:
        if time.monotonic() > self._deadline:
            raise Inconclusive
        rerun = self._trial.rerun
        outcome = rerun.run(Observed(rerun.scene), self._substitute(order))
        if isinstance(outcome.error, Abort):
            raise Inconclusive
        return outcome

    def _substitute(self, order: Order) -> Substitute:
        change = self._arrangement.change(order)
        return WithLists(
            lambda field, tensor: change.tensor(field.path, tensor) if field.batch is self._batch else tensor,
            {id(each): change.lists[path] for path, each in lists_of(self._batch).items() if path in change.lists},
        )


def _search(
    fails_with: Callable[[Order], bool], count: int, suspects: Collection[int], among: Sequence[int] = ()
) -> list[int]:
    """The samples that fail in a batch that is otherwise filled with one that passes."""
    donors = sorted(range(count), key=lambda at: at in suspects)[:_DONORS_TRIED]
    donor = next((at for at in donors if not fails_with([at] * count)), None)
    if donor is None:
        return []
    rest = [at for at in among or range(count) if at != donor]
    return _bisect(rest, lambda kept: fails_with(_keeping(kept, [donor], count)))


def _goes_without(positions: Collection[int], count: int, fails_with: Callable[[Order], bool]) -> bool:
    """Whether the fault goes when the batch's other samples take these places."""
    others = [at for at in range(count) if at not in positions]
    return bool(others) and not fails_with(_keeping(others, others, count))


def _keeping(kept: Collection[int], donors: Sequence[int], count: int) -> list[int]:
    return [at if at in kept else donors[at % len(donors)] for at in range(count)]


def _bisect(positions: list[int], fails_keeping: Callable[[list[int]], bool]) -> list[int]:
    if not fails_keeping(positions):
        return []
    if len(positions) == 1:
        return positions
    middle = len(positions) // 2
    return _bisect(positions[:middle], fails_keeping) + _bisect(positions[middle:], fails_keeping)
