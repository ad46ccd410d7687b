"""Which of an evaluation's samples the model is trained on."""

from __future__ import annotations

import dataclasses

import numpy as np

from stepwatch.probe.pipeline.fingerprints import Hashes
from stepwatch.probe.pipeline.pass_log import PassLog
from stepwatch.probe.pipeline.sample_files import files_of
from stepwatch.probe.pipeline.setups import Setup
from stepwatch.probe.runtime.sites import Site
from stepwatch.rules.loop.pipeline_facts import Overlap


def overlap_of(training: PassLog, evaluation: PassLog, by_index: Overlap | None, most_pairs: int) -> Overlap | None:
    """`by_index` is the result of `overlap_of_indices` when the evaluation began."""
    if evaluation.setup.has_the_indices_of(training.setup):
        # One dataset may also hold a sample twice.
        is_settled = by_index is None or by_index.shared
        return by_index if is_settled else _by_content(training, evaluation, None, most_pairs, True)
    return _by_file(training, evaluation, most_pairs) or _by_content(training, evaluation, by_index, most_pairs, False)


def overlap_of_indices(training: Setup, evaluation: Setup, most_pairs: int) -> Overlap | None:
    """As they are now. Active learning goes on to train on samples that it has just evaluated."""
    if training.base.length != evaluation.base.length:
        return None
    trained, evaluated = training.indices(), evaluation.indices()
    if trained is None or evaluated is None:
        return None
    shared = np.intersect1d(trained, evaluated, assume_unique=True)
    pairs = [(index, index) for index in shared[:most_pairs].tolist()]
    return Overlap(evaluation.facts, "index", len(shared), len(evaluated), len(trained), pairs)


def overlap_of_inputs(training: PassLog, rows: Hashes, site: Site, most_pairs: int) -> Overlap | None:
    """For an evaluation that gives the model a tensor, with no loader."""
    setup, inputs = training.setup, training.inputs
    if inputs is None or not (training.is_continuous and setup.size and (training.is_whole or setup.facts.shuffles)):
        return None
    index_of = dict(zip(inputs.tolist(), training.indices, strict=True))
    pairs = [(row, index_of[content]) for row, content in enumerate(rows.tolist()) if content in index_of]
    if len({index for _, index in pairs}) < len(pairs) / 20:
        return None
    return Overlap(
        dataclasses.replace(setup.facts, site=site, source=site.text),
        "content",
        shared=len(pairs),
        evaluated=len(rows),
        trained=setup.size,
        pairs=pairs[:most_pairs],
        coverage=min(1, len({*training.indices}) / setup.size),
        is_continuous=True,
    )


def _by_file(training: PassLog, evaluation: PassLog, most_pairs: int) -> Overlap | None:
    """It finds copies that random augmentation hides."""
    evaluated = files_of(evaluation.setup)
    trained = files_of(training.setup) if evaluated else None
    if not (trained and evaluated):
        return None
    pairs = [(index, trained[file]) for file, index in evaluated.items() if file in trained]
    found = Overlap(evaluation.setup.facts, "file", len(pairs), len(evaluated), len(trained), pairs[:most_pairs])
    return found if pairs else None


def _by_content(
    training: PassLog, evaluation: PassLog, by_index: Overlap | None, most_pairs: int, are_disjoint: bool
) -> Overlap | None:
    ours, theirs, setup = training.samples, evaluation.samples, training.setup
    if ours is None or theirs is None:
        return None
    # A sampler may give one index many times.
    trained = dict(zip(training.indices, ours.tolist(), strict=True))
    evaluated = dict(zip(evaluation.indices, theirs.tolist(), strict=True))
    size = setup.size or setup.dataset.length or (len(trained) if training.is_whole else None)
    is_cut_short = not evaluation.is_whole and (evaluation.setup.size or np.inf) >= (size or 0)
    if size is None or (not are_disjoint and (is_cut_short or not (training.is_whole or setup.facts.shuffles))):
        # What was seen of the two is no fair sample, so the training set itself could look like a leak.
        return None
    index_of = {content: index for index, content in trained.items()}
    pairs = [(index, index_of[content]) for index, content in evaluated.items() if content in index_of]
    is_aligned = sum(trained.get(index) == evaluated[index] for index, _ in pairs) > 0.9 * len(pairs)
    if is_aligned and not (setup.is_fixed and evaluation.setup.is_fixed) and (by_index or not setup.facts.is_stream):
        # The same data under another transform, which leaves only some samples as they are.
        return by_index
    counts = np.unique(np.array([*trained.values()], np.uint64), return_counts=True)[1]
    # Many copies of one blank picture are no leak.
    if len({evaluated[index] for index, _ in pairs}) < len(pairs) / 20:
        return None
    return Overlap(
        evaluation.setup.facts,
        "content",
        shared=len(pairs),
        evaluated=len(evaluated),
        trained=size,
        pairs=pairs[:most_pairs],
        coverage=min(1, len(trained) / size),
        twins=int(counts[counts > 1].sum()) / len(trained),
        is_continuous=training.is_continuous and evaluation.is_continuous,
    )
