"""What a check has found, and how far it has come. It outlives the script, which an error may end."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from pathlib import Path

import msgspec
from msgspec import Struct

from stepwatch.rules import NONFINITE
from stepwatch.rules.faults import nonfinite_input
from stepwatch.schema.checks import LEDGER_FILE, RESULT_FILE, BadSample, CheckedDataset, CheckResult, Remark
from stepwatch.schema.records import Defect, Phase, to_json, to_msgpack

UNSEEN, LOADED, EVALUATED, TRAINED, UNRESOLVED, BAD = range(6)
"""A sample's state. It only rises, until another stage of the training begins."""
MOST_GROUPS = 64
FAILED_OUTSIDE_A_STEP = "the script failed outside a step, perhaps as its epochs were cut short or nothing was learnt"
_SIGHTINGS_OF_A_BOUND = 3
_BATCHES_OF_A_DRY_RUN = 2
_FAILURES_TO_CONVICT = 4
"""With fewer, a step that fails at random would now and then convict an innocent sample."""


class Group(Struct, eq=False):
    """Samples of a batch that failed for no known reason. They are tried again among samples that have passed."""

    samples: list[int]
    fault: Remark
    failures: int = 1
    failures_alone: int = 0


class Bound(Struct):
    """A limit on a batch field. It is the model's only if it never varies, as the count of a batch's nodes does."""

    defect: Defect
    fault: Remark
    sightings: int = 1
    varies: bool = False

    @property
    def is_certain(self) -> bool:
        return self.sightings >= _SIGHTINGS_OF_A_BOUND and not self.varies


class Coverage(Struct, eq=False):
    """One dataset, beneath any Subsets."""

    number: int
    kind: str
    length: int | None
    ordinal: int
    """Tells apart the datasets of one kind and length."""
    states: bytearray
    phases: list[Phase] = []
    groups: list[Group] = []
    bounds: dict[str, Bound] = {}
    """By field. Later batches are held against them before the script gets them."""
    batches: int = 0
    streamed: int = 0
    """Samples, where they have no indices."""
    is_exhausted: bool = False
    must_not_end: bool = False
    """An end that came sooner than its own sampler's has killed the script, or kept it from its evaluation."""
    calls: set[str] = set()
    """The modules and losses that its samples have trained."""
    stages: int = 1

    def note_calls(self, calls: set[str]) -> None:
        self.calls |= calls

    def begin_stage(self) -> None:
        self.states, self.stages = self.states.replace(bytes([TRAINED]), bytes([EVALUATED])), self.stages + 1

    def note_must_not_end(self) -> None:
        self.must_not_end = True

    def raise_to(self, state: int, samples: Iterable[int]) -> int:
        """Returns how many have risen."""
        risen = {sample for sample in samples if self.states[sample] < state}
        for sample in risen:
            self.states[sample] = state
        return len(risen)

    def note_batch(self, phase: Phase, streamed: int = 0) -> None:
        if phase == "train" and self.phases == ["eval"] and self.batches <= _BATCHES_OF_A_DRY_RUN:
            self.phases = []
        self.batches, self.streamed = self.batches + 1, self.streamed + streamed
        if phase not in self.phases:
            self.phases.append(phase)

    def note_end_of_stream(self) -> None:
        self.is_exhausted = self.batches > 0

    def add_bound(self, defect: Defect, fault: Remark) -> None:
        if known := self.bounds.get(defect.field):
            known.sightings, known.varies = known.sightings + 1, known.varies or known.defect != defect
        else:
            self.bounds[defect.field] = Bound(defect, fault)

    def refute_bound(self, field: str) -> None:
        self.bounds[field].varies = True

    def suspect(self, samples: list[int], fault: Remark, tried: Group | None) -> list[int]:
        """They failed together, as the test of the group `tried` or not. Returns those that this convicts."""
        self.drop(tried)
        failures = tried.failures + 1 if tried else 1
        alone = tried.failures_alone + 1 if tried and len(tried.samples) == 1 else 0
        if alone >= 2 and failures >= _FAILURES_TO_CONVICT:
            return samples
        if len(self.groups) >= MOST_GROUPS:
            self.raise_to(UNRESOLVED, samples)
        else:
            halves = (samples[: len(samples) // 2], samples[len(samples) // 2 :])
            self.groups += [Group(half, fault, failures, alone) for half in halves if half]
        return []

    def drop(self, group: Group | None) -> None:
        if group in self.groups:
            self.groups.remove(group)

    def summary(self) -> CheckedDataset:
        states, suspects = self.states, {sample for group in self.groups for sample in group.samples}
        if UNRESOLVED in states:
            suspects |= {sample for sample, state in enumerate(states) if state == UNRESOLVED}
        unresolved = sorted(sample for sample in suspects if states[sample] in (UNSEEN, LOADED, UNRESOLVED))
        return CheckedDataset(
            kind=self.kind,
            length=self.length,
            phases=self.phases,
            checked=self.streamed + sum(map(states.count, (EVALUATED, TRAINED, BAD))),
            only_loaded=states.count(LOADED) - sum(states[sample] == LOADED for sample in unresolved),
            unresolved=unresolved,
        )


class Ledger(Struct):
    result: CheckResult = msgspec.field(default_factory=CheckResult)
    datasets: list[Coverage] = []
    nonfinite: dict[str, BadSample] = {}
    """Samples that hold NaN or Inf, and have not been seen to do harm."""
    harmless_fields: list[str] = []
    """A training step has passed with NaN or Inf in them."""
    starts: int = 0
    has_passed: bool = False

    @classmethod
    def open(cls, folder: Path) -> Ledger:
        path = folder / LEDGER_FILE
        ledger = msgspec.msgpack.decode(path.read_bytes(), type=cls) if path.exists() else cls()
        ledger.starts += 1
        return ledger

    def save(self, folder: Path, *, goes_on: bool, complete: bool = False) -> None:
        """The ledger is left only for another start of the script."""
        result = msgspec.structs.replace(
            self.result, datasets=[each.summary() for each in self.datasets], complete=complete
        )
        (folder / RESULT_FILE).write_bytes(to_json(result))
        if goes_on:
            (folder / LEDGER_FILE).write_bytes(to_msgpack(self))
        else:
            (folder / LEDGER_FILE).unlink(missing_ok=True)

    def coverage(self, kind: str, length: int | None, ordinal: int) -> Coverage:
        same = (each for each in self.datasets if (each.kind, each.length, each.ordinal) == (kind, length, ordinal))
        if (found := next(same, None)) is None:
            self.datasets.append(found := Coverage(len(self.datasets), kind, length, ordinal, bytearray(length or 0)))
        return found

    def has_evaluated(self) -> bool:
        return any("eval" in each.phases for each in self.datasets)

    def has_only_loaded_some(self) -> bool:
        return any(LOADED in each.states for each in self.datasets)

    def add_defect(self, defect: BadSample) -> None:
        states = self.datasets[defect.dataset].states if defect.dataset is not None else None
        if states and defect.dataset is not None and defect.sample is not None:
            is_new = bool(self.datasets[defect.dataset].raise_to(BAD, [defect.sample]))
        else:
            is_new = all(key_of(known) != key_of(defect) for known in self.result.defects)
        if is_new:
            self.result.defects.append(defect)

    def add_fault(self, fault: Remark) -> None:
        _count(self.result.faults, fault)

    def explain_fault(self, fault: Remark) -> None:
        """A sample has turned out to be its cause."""
        self.result.notes = [note for note in self.result.notes if not note.endswith(f": {fault.summary}")]
        for known in [known for known in self.result.faults if is_same_cause(known, fault)]:
            known.count -= 1
            if not known.count:
                self.result.faults.remove(known)

    def add_warning(self, warning: Remark) -> None:
        if not any(is_same_cause(known, warning) for known in self.result.warnings):
            self.result.warnings.append(warning)

    def add_outlier(self, outlier: BadSample) -> None:
        if all(key_of(known) != key_of(outlier) for known in self.result.outliers):
            self.result.outliers.append(outlier)

    def note(self, text: str) -> None:
        if text not in self.result.notes:
            self.result.notes.append(text)

    def forget_failures_outside_steps(self) -> None:
        self.result.notes = [note for note in self.result.notes if not note.startswith(FAILED_OUTSIDE_A_STEP)]

    def note_batch(self) -> None:
        self.result.batches += 1
        self.has_passed = True

    def note_nonfinite(self, holder: BadSample) -> None:
        self.nonfinite.setdefault(key_of(holder), holder)

    def note_harmless(self, field: str) -> None:
        if field not in self.harmless_fields:
            self.harmless_fields.append(field)

    def settle(self) -> None:
        """At the very end, when all is known that will be."""
        holders = [each for each in self.nonfinite.values() if each.field not in self.harmless_fields]
        counts = Counter((each.dataset, each.field) for each in holders)
        # As where the targets of a prediction are not known.
        meant = [(at, field) for (at, field), count in counts.items() if at is not None and self._are_all(at, count)]
        for holder in holders:
            if (holder.dataset, holder.field) not in meant:
                self.add_defect(holder)
        for at, field in meant:
            which = f"all {counts[at, field]:,} evaluation samples of {self.datasets[at].kind}"
            self.note(f"batch field {field} holds NaN or Inf in {which}, and the model's output for them is finite")
        has_a_nan_fault = any(each.rule in (nonfinite_input.RULE.name, *NONFINITE) for each in self.result.faults)
        but = "; if the script stores them, they may cause the fault above" if has_a_nan_fault else ""
        for field in self.harmless_fields:
            self.note(f"batch field {field} holds NaN or Inf in some samples that the training step copes with{but}")
        self.result.defects.sort(key=lambda defect: (defect.dataset or 0, defect.sample or 0))
        bad = {*map(key_of, self.result.defects)}
        self.result.outliers = [outlier for outlier in self.result.outliers if key_of(outlier) not in bad]

    def _are_all(self, dataset: int, count: int) -> bool:
        """Of an evaluation's samples, all of which have passed."""
        coverage = self.datasets[dataset]
        return coverage.phases == ["eval"] and 1 < count == coverage.streamed + coverage.states.count(EVALUATED)


def key_of(found: BadSample) -> str:
    return f"{found.dataset} {found.name if found.sample is None else found.sample}"


def _count(remarks: list[Remark], new: Remark) -> None:
    if known := next((known for known in remarks if is_same_cause(known, new)), None):
        known.count += 1
    else:
        remarks.append(msgspec.structs.replace(new))


def is_same_cause(first: Remark, second: Remark) -> bool:
    return (first.rule, first.file, first.line) == (second.rule, second.file, second.line)
