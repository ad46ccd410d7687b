"""Lays a saved batch out for reading: the guilty samples first, beside a normal one."""

from __future__ import annotations

import functools
import math
from collections import defaultdict

import numpy as np

from stepwatch.report import fields, table
from stepwatch.report.cards import Cards, plain
from stepwatch.report.samples import Samples
from stepwatch.report.tensors import Tensor
from stepwatch.report.view import BatchView, Cell, Part, Sample, Standing
from stepwatch.schema.records import Manifest
from stepwatch.text.explanation import listed, number

ACCUSED_CARDS = 3
MOST_THUMBNAILS, MOST_COMPARED, MOST_INDICES, MOST_SHARED = 32, 128, 256, 12
LONGEST_TEXT = 300


def lay_out(manifest: Manifest, tensors: dict[str, Tensor]) -> BatchView:
    samples, incident, defect = Samples(manifest, tensors), manifest.incident, manifest.defect
    accused, indices = _accused_and_indices(manifest, samples)
    standing: Standing = "suspect" if incident.suspects else "guilty"
    pieces = functools.cache(samples.pieces)
    # One with marks in it is a poor example of a normal sample. Where none is accused, it is the one to look at.
    others = sorted({*range(samples.size)} - {*accused}, key=lambda at: ((at in samples.marked) == bool(accused), at))
    del others[MOST_COMPARED:]
    # A collate function may have dropped some.
    if any(map(pieces, others + accused)):
        accused, others = [*filter(pieces, accused)], [*filter(pieces, others)]
    some = [*map(pieces, accused[:MOST_COMPARED] + others)]
    cards = Cards(some, defect, samples.names.get(defect.field) if defect else None)
    is_marked = functools.cache(lambda at: at in samples.marked or cards.has_bad_shapes(pieces(at)))
    others.sort(key=is_marked, reverse=not accused)
    view = BatchView(samples.size or None, _verdict(manifest, accused), _bounds(manifest), has_blame=bool(accused))
    view.fields = _field_list(manifest, tensors, samples)
    view.fetched = [] if len(indices) == samples.size else (manifest.batch.indices or [])[:MOST_INDICES]
    view.shared = [*map(plain, sorted(samples.shared, key=lambda piece: not piece.bad.any())[:MOST_SHARED])]
    names = _names(manifest, accused, indices)

    def sample(at: int) -> Sample:
        place = listed("row", rows) if (rows := samples.rows(at)) else ""
        return Sample(at, indices.get(at), standing if at in accused else "normal", place, names.get(at, ""))

    def texts(at: int) -> dict[str, str]:
        return {name: text[:LONGEST_TEXT] for name, text in samples.texts(at).items() if text != names.get(at)}

    if some and cards.columns(some[0]):
        shown = (accused[: table.ROWS - bool(others)] + others)[: table.ROWS]
        view.table = [*map(sample, shown)]
        normal = [cards.columns(pieces(at)) for at in others]
        own_texts = [texts(at) if cards.is_table else {} for at in shown]
        table.fill(view, [cards.columns(pieces(at)) for at in shown], normal, own_texts)
    if some and not (view.table and cards.is_table):
        shown = accused[:ACCUSED_CARDS] + others[:1] if accused else others[: 4 if cards.thumbnail(some[0]) else 2]
        for at in shown:
            card = sample(at)
            card.parts = cards.parts(pieces(at)) + [Part(n, "scalar", cells=[Cell(t)]) for n, t in texts(at).items()]
            view.cards += [card] if card.parts else []
        for at in [at for at in accused + others if at not in shown][:MOST_THUMBNAILS]:
            thumbnail = sample(at)
            thumbnail.picture = cards.thumbnail(pieces(at))
            view.thumbnails += [thumbnail] if thumbnail.picture else []
    if accused and not (view.hint or any(map(is_marked, accused)) or any(part.problem for part in view.shared)):
        is_unusual = any(cell.unusual for row in view.table for cell in row.cells)
        advice = "an outlined one is unusual in this batch" if is_unusual else "compare it with the others"
        view.hint = f"no single value is invalid; {advice}"
    return view


def _accused_and_indices(manifest: Manifest, samples: Samples) -> tuple[list[int], dict[int, int]]:
    """The positions of the guilty samples or the likeliest suspects, and the dataset index at each position."""
    saved, incident = manifest.batch, manifest.incident
    rows = [row for row in incident.rows if 0 <= row < samples.size]
    if samples.is_measured and saved.members:
        indices = dict(enumerate(saved.members))
        # With no row to go by, the suspects are in no order.
        named = incident.suspects[: len(incident.rows)] if incident.suspects else incident.samples
        found = manifest.guilty or [at for index in dict.fromkeys(named) for at in indices if indices[at] == index]
        return [at for at in found if at in indices], indices
    fetched = saved.indices or []
    indices = dict(enumerate(fetched)) if len(fetched) == samples.size else {}
    if incident.suspects:
        return rows, {}
    if rows and {*incident.samples} == {indices.get(row) for row in rows}:
        return rows, indices
    # A collate function may reorder the rows, and only the guilty ones were traced back.
    return rows, {rows[0]: incident.samples[0]} if len(rows) == len(incident.samples) == 1 else {}


def _names(manifest: Manifest, guilty: list[int], indices: dict[int, int]) -> dict[int, str]:
    incident = manifest.incident
    if len(guilty) == 1 and len(incident.sample_names) == 1:
        return {guilty[0]: incident.sample_names[0]}
    if len(incident.sample_names) != len(incident.samples):
        return {}
    by_index = dict(zip(incident.samples, incident.sample_names, strict=True))
    return {at: by_index[indices[at]] for at in guilty if indices.get(at) in by_index}


def _verdict(manifest: Manifest, accused: list[int]) -> str:
    if manifest.incident.suspects:
        return "none is proved to be the cause" + (
            "; the suspect is a guess" if len(accused) == 1 else "; the suspects are a guess"
        ) * bool(accused)
    if accused:
        return f"{len(accused):,} to blame"
    return (
        "none of them is named as the cause"
        if manifest.incident.severity == "fault"
        else "shown as an example, not as the cause"
    )


def _bounds(manifest: Manifest) -> str:
    defect = manifest.defect
    if defect and defect.longest is not None:
        return f"field {defect.field} may be at most {defect.longest:,} long"
    if defect is None or not (math.isfinite(defect.low) or math.isfinite(defect.high)):
        return ""
    return f"field {defect.field} must lie in {number(defect.low)}..{number(defect.high)}"


def _field_list(manifest: Manifest, tensors: dict[str, Tensor], samples: Samples) -> list[tuple[str, str, str]]:
    """A list with a tensor for each sample is one field."""
    joined: defaultdict[str, list[Tensor]] = defaultdict(list)
    for key in fields.tensor_keys(manifest.batch.content) if manifest.batch.content else ():
        if key in tensors and key not in samples.notes:
            joined[samples.names.get(key, key)].append(tensors[key])
    found = []
    for name, own in joined.items():
        values = [tensor.values.ravel() for tensor in own if tensor.values is not None]
        whole = np.concatenate(values) if len(values) > 1 else next(iter(values), None)
        found.append((name, fields.describe(own), "not shown" if whole is None else fields.statistics(whole)))
    return found
