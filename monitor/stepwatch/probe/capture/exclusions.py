"""The samples that a run leaves out: those of the setting `exclude`, and those that are added while it runs."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stepwatch.errors import StepwatchError
from stepwatch.home.paths import private
from stepwatch.probe.capture import datasets, sample_names
from stepwatch.probe.capture.batches import Batch
from stepwatch.probe.capture.listed_samples import Resolved, resolve
from stepwatch.probe.capture.loaders import Iteration
from stepwatch.probe.capture.moved_samples import MovedSamples
from stepwatch.probe.capture.stand_ins import CollateWithout, KeyStandIns, new_flags
from stepwatch.probe.loop.passes import Feed
from stepwatch.probe.runtime import torch_compat
from stepwatch.probe.runtime.containment import contained
from stepwatch.schema.records import Phase
from stepwatch.settings import Settings
from stepwatch.text import sample_list
from stepwatch.text.explanation import listed, printable, say
from stepwatch.text.sample_list import DatasetLabel, Section

_MOST_DATASETS = 64


@dataclass
class _Dataset:
    label: DatasetLabel
    resolved: list[Resolved]
    """One for each section of the list."""
    feeds: deque[Feed] = field(default_factory=lambda: deque(maxlen=8))
    has_trained: bool = False
    found: set[int] = field(default_factory=set)
    """The samples that were added because they failed in this very dataset."""
    get: Callable[[], object] = lambda: None
    moved: MovedSamples = field(default_factory=MovedSamples)
    completes_a_fold: bool = False
    is_shuffled: bool = False

    @property
    def trains(self) -> bool:
        self.has_trained = self.has_trained or any(feed.training_passes for feed in self.feeds)
        return self.has_trained


class _Pass(NamedTuple):
    dataset: _Dataset
    stand_ins: KeyStandIns


class Exclusions:
    """It outlasts the run's jobs. While `is_active` is false, no loader is touched."""

    def __init__(self, settings: Settings, list_file: Callable[[], Path] | None = None) -> None:
        """`list_file` gives the file for the samples that are added. The run's ranks share it."""
        self._list_file, self._sources = list_file, tuple[str, ...]()
        self._sections: list[Section] = []
        self._added: dict[tuple[Phase, DatasetLabel], set[int]] = {}
        self._datasets: dict[tuple[int, DatasetLabel], _Dataset] = {}
        self._met: deque[_Dataset] = deque(maxlen=_MOST_DATASETS)
        """In order, with those whose id another has taken."""
        self._passes: weakref.WeakKeyDictionary[Any, _Pass] = weakref.WeakKeyDictionary()
        self._left_out: set[tuple[DatasetLabel, int | None]] = set()
        self._met_in_streams: dict[tuple[str, ...], Tensor] = {}
        self._has_odd_keys = self._is_confirmed = False
        self.written_to: Path | None = None
        """The list for `--exclude`, once a sample has been written to it."""
        self.adjust(settings)

    def adjust(self, settings: Settings) -> None:
        self._capture, self._shares = settings.capture, settings.on_fault == "recover"
        if settings.exclude != self._sources:
            self._sources, self._sections = settings.exclude, sample_list.read(settings.exclude)
            self._datasets.clear()
            self._passes.clear()
        self.is_active = bool(self._added) or any(section.indices or section.names for section in self._sections)

    @property
    def added(self) -> int:
        """How many samples have been added, by all ranks as far as is known."""
        return sum(map(len, self._added.values()))

    def add(self, batch: Batch, samples: Iterable[int], reason: str, phase: Phase = "train") -> list[int]:
        """Keep samples of the batch's dataset out from now on, and list them. Returns those that are new.

        They are counted as in an incident. A batch that a loader has already asked for is not changed.
        """
        if (label := batch.origin.dataset.label) is None or label.length is None:
            return []
        known, base = self._added.get((phase, label), set()), datasets.beneath(batch.dataset)
        samples = [*samples]
        if base is not None and phase == "train":
            own = self._dataset(base, label)
            own.found.update(samples)
            own.has_trained = True
            own.moved.note(base, samples)
        if not (new := [sample for sample in dict.fromkeys(samples) if sample not in known]):
            return []
        self._added[phase, label], self.is_active = known | {*new}, True
        if self._list_file and self._capture != "none":
            is_named = self._capture == "full" and base is not None
            names = [sample_names.name_of(base, sample, of_labels=False) if is_named else None for sample in new]
            lines = map(functools.partial(sample_list.entry, reason=reason), new, names)
            self._write(self._list_file(), sample_list.heading(phase, label) + "".join(lines))
        return new

    def withdraw_list(self) -> None:
        """As when so many samples have failed that the cause is a bug, which leaving them out would hide."""
        self.written_to = self._list_file = None

    def begin_pass(self, iterator: Any) -> None:
        """It reads the other ranks' additions, since the next shuffle hands one rank's bad samples to another."""
        self._passes.pop(iterator, None)
        if self._shares and self._list_file and (path := self._list_file()).exists():
            with contextlib.suppress(StepwatchError):
                for section in sample_list.read([str(path)]):
                    if section.dataset and section.indices:
                        self._added.setdefault((section.phase, section.dataset), set()).update(section.indices)
                        self.is_active, self.written_to = True, path

    def filter_stream(self, iterator: Any, iteration: Iteration, seems_to_evaluate: bool) -> None:
        """Before the iterator has handed its collate function to its workers."""
        assert iteration.loading
        dataset = self._pass(iterator, iteration).dataset
        resolved = self._applicable(dataset, iteration, seems_to_evaluate)
        if keys := tuple(key for each in resolved for key in each.keys):
            if keys not in self._met_in_streams:
                self._met_in_streams[keys] = new_flags(len(keys))
            loading, met = iteration.loading, self._met_in_streams[keys]
            torch_compat.set_collate(
                iterator, CollateWithout(loading.collate, keys, met, is_batched=loading.is_batched)
            )

    def next_keys(self, iterator: Any, draw: Callable[[], object]) -> object:
        known = self._passes.get(iterator)
        return known.stand_ins.next_keys(draw) if known else draw()

    def without_excluded(
        self, iterator: Any, iteration: Iteration, keys: object, draw: Callable[[], object], seems_to_evaluate: bool
    ) -> object:
        """A sampler's keys for one batch, with others in the places of those that are left out."""
        dataset, stand_ins = self._pass(iterator, iteration)
        groups = [each.indices for each in self._applicable(dataset, iteration, seems_to_evaluate)]
        for (phase, label), added in [*self._added.items()]:
            if label == dataset.label and self._applies(phase, True, dataset, iteration, seems_to_evaluate):
                groups.append(added - self._found_in_twins(dataset))
        self._has_odd_keys |= any(groups) and datasets.whole_numbers(keys) is None

        def is_out(key: int) -> bool:
            assert iteration.dataset
            index = dataset.moved.first_index(iteration.dataset.index_of(key))
            if found := index is not None and any(index in group for group in groups):
                self._left_out.add((dataset.label, index))
            return found

        return stand_ins.replace(keys, is_out, draw)

    def refusal(self, all_datasets: Callable[[], list[Any]]) -> StepwatchError | None:
        """Before the first update, when the training's loaders are known: why the list does not fit them."""
        if self._is_confirmed or not self._sources:
            return None
        self._is_confirmed, met, others = True, [*self._datasets.values()], all_datasets()
        if not any(section.indices or section.names for section in self._sections):
            say("stepwatch: the list to exclude is empty, so no sample is left out")
            return None
        if not met:
            say("stepwatch: `exclude` works only on a DataLoader, and this training has not used one so far")
            return None
        if self._has_odd_keys:
            return StepwatchError("samples cannot be excluded here: the loader's sampler does not give plain indices")
        met = [dataset for dataset in met if dataset.trains] or met
        resolved = [[dataset.resolved[at] for dataset in met] for at in range(len(self._sections))]
        misfits = [[None if each.fits_with(others) else each.misfit for each in row] for row in resolved]
        of_training = [(s.dataset, why) for s, why in zip(self._sections, misfits, strict=True) if s.phase == "train"]
        # A list may cover several datasets, of which the training has come to only the first.
        labelled = [why for label, why in of_training if label]
        wrong = [why for label, why in of_training if all(why) and (not label or all(map(all, labelled)))]
        return StepwatchError(f"the list to exclude is for another dataset: {wrong[0][0]}") if wrong else None

    def say_what_was_left_out(self) -> None:
        if not self.is_active:
            return
        flags = [pair for keys, met in self._met_in_streams.items() for pair in zip(keys, met.tolist(), strict=True)]
        met = {key for key, was_met in flags if was_met}
        count = len(self._left_out) + len(met)
        text = f"stepwatch: {count:,} {'sample was' if count == 1 else 'samples were'} left out of this run"
        if unmet := [*dict.fromkeys(key for key, _ in flags if key not in met)]:
            text += f"; the stream never gave {listed('key', unmet)}"
        if self.written_to and not (count or unmet):
            text = f"stepwatch: to leave this run's bad samples out from the start, add: --exclude {self.written_to}"
        elif self.written_to:
            text += f"; to leave its bad samples out from the start, add: --exclude {self.written_to}"
        say(printable(text))

    def _pass(self, iterator: Any, iteration: Iteration) -> _Pass:
        if (known := self._passes.get(iterator)) is None:
            assert iteration.loading and iteration.dataset and iteration.dataset.label
            dataset = self._dataset(datasets.beneath(iteration.loading.dataset), iteration.dataset.label)
            dataset.has_trained = dataset.trains
            dataset.is_shuffled |= not torch_compat.goes_in_order(iterator)
            dataset.feeds.append(iteration.source.feed)
            # Workers that last keep the dataset as it was when they began.
            if iteration.loading.has_indices and not torch_compat.has_persistent_workers(iterator):
                self._follow_moves(dataset, datasets.beneath(iteration.loading.dataset))
            stand_ins = KeyStandIns(batches_mix=torch_compat.batches_plainly(iterator))
            known = self._passes[iterator] = _Pass(dataset, stand_ins)
        return known

    def _follow_moves(self, dataset: _Dataset, base: object) -> None:
        with contained("following the samples that are left out"):
            dataset.moved.note(base, (index for each in dataset.resolved for index in each.indices))
            if dataset.moved.look(base) and dataset.found:
                # The next run could not tell which samples its indices mean.
                self.withdraw_list()

    def _dataset(self, base: Any, label: DatasetLabel) -> _Dataset:
        key, reference = (id(base), label), datasets.Reference(base)
        # The next fold's dataset may have the id of one that has been freed.
        if key not in self._datasets or self._datasets[key].get() is not reference.get():
            if len(self._datasets) >= _MOST_DATASETS:
                del self._datasets[next(iter(self._datasets))]
            is_listed = any((each.phase, each.dataset) == ("train", label) for each in self._sections)
            resolved = [
                resolve(section, base, label, may_be_a_fold=section.phase == "train" and not is_listed)
                for section in self._sections
            ]
            self._datasets[key] = _Dataset(
                label, resolved, get=reference.get, completes_a_fold=self._completes_a_fold(label)
            )
            self._met.append(self._datasets[key])
        return self._datasets[key]

    def _completes_a_fold(self, label: DatasetLabel) -> bool:
        """Whether it and the latest training dataset are as long together as the first and its evaluation's were."""
        alike = [each for each in self._met if each.label.kind == label.kind and each.label.length]
        if len(alike) < 3 or [each.trains for each in (*alike[:2], alike[-1])] != [True, False, True]:
            return False
        first, held_out, latest = (each.label.length or 0 for each in (*alike[:2], alike[-1]))
        return first + held_out == latest + (label.length or 0)

    def _found_in_twins(self, dataset: _Dataset) -> set[int]:
        """Another dataset may have its class and length. One that the script has dropped may have been built anew."""
        if not dataset.trains:
            return set()
        alike = [each for each in [*self._datasets.values()] if each.label == dataset.label]
        return {sample for each in alike if each.get() is not None for sample in each.found} - dataset.found

    def _applicable(self, dataset: _Dataset, iteration: Iteration, seems_to_evaluate: bool) -> list[Resolved]:
        applicable = []
        for section, resolved in zip(self._sections, dataset.resolved, strict=True):
            # A separate validation set may use the same names for other files.
            is_identified = resolved.is_identified or (resolved.is_of_another_fold and dataset.completes_a_fold)
            is_plain = not (section.dataset or section.names)
            if self._applies(section.phase, is_identified, dataset, iteration, seems_to_evaluate, is_plain=is_plain):
                applicable.append(resolved)
        return applicable

    def _applies(
        self,
        phase: Phase,
        is_identified: bool,
        dataset: _Dataset,
        iteration: Iteration,
        seems_to_evaluate: bool,
        *,
        is_plain: bool = False,
    ) -> bool:
        """Whether a loader trains shows only after its first batch. In doubt, the sample stays out."""
        feed = iteration.source.feed
        if phase == "eval" or dataset.trains:
            return phase == "train" or not feed.training_passes
        trained = [other for other in [*self._datasets.values()] if other.trains]
        is_twin = any(other.label == dataset.label for other in trained)
        may_train = not (feed.evaluates or not torch.is_grad_enabled() or (seems_to_evaluate and not is_twin))
        # Plain indices say nothing of a test set, which is read in order where the training set was shuffled.
        is_held_out = not (is_twin or dataset.is_shuffled) and any(each.is_shuffled for each in trained)
        if may_train and not (is_plain and is_held_out):
            return True
        # The parts of a split count their samples alike, even where each has a copy of the dataset.
        is_part = bool(iteration.dataset and iteration.dataset.subsets) and (is_twin or not trained)
        return is_part or (is_identified and not is_twin)

    def _write(self, path: Path, text: str) -> None:
        try:
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            # In one write, so that the ranks' lines do not mix.
            with open(path, "ab", buffering=0, opener=private) as file:
                file.write((text if file.tell() else sample_list.TITLE + text).encode())
            self.written_to = path
        except OSError as error:
            say(f"stepwatch: cannot write the list of samples to {path} ({error.strerror})")
