"""Gathers what there is to tell about one incident: its lead-up and its batch."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Protocol

from stepwatch.client import DaemonUnavailable
from stepwatch.errors import StepwatchError
from stepwatch.home.paths import BATCH_FILE, MANIFEST_FILE
from stepwatch.home.snapshots import parse_manifest
from stepwatch.report.batch import lay_out
from stepwatch.report.plots import Plot, plot
from stepwatch.report.tensors import load_tensors
from stepwatch.report.view import BatchView
from stepwatch.rules.foretold import was_about
from stepwatch.rules.registry import rule_named
from stepwatch.schema.records import OPTIMIZERS_LOSS, Incident
from stepwatch.schema.summaries import IncidentDetail, Series, Topic, Window
from stepwatch.text.explanation import size_text

STEPS_BEFORE, STEPS_AFTER = 150, 5
MOST_OPTIMIZERS = 4


class Reader(Protocol):
    def series(self, run: str, topic: Topic, window: Window) -> Series: ...
    def snapshot_file(self, incident: str, name: str) -> bytes: ...


@dataclass(frozen=True)
class LeadUp:
    first: int
    last: int
    plots: dict[str, Plot]
    curves: Series
    marks: list[Incident]

    def percent(self, step: int) -> float:
        return round(100 * (step - self.first) / max(self.last - self.first, 1), 2)


def warnings_of(detail: IncidentDetail) -> list[Incident]:
    """Of the warnings before a fault, those that were about it."""
    return [e for e in detail.earlier if e.id in detail.incident.warned_by and was_about(e, detail.incident)]


def lead_up(reader: Reader, detail: IncidentDetail) -> LeadUp:
    incident = detail.incident
    warned_at = [earlier.step - STEPS_BEFORE // 3 for earlier in warnings_of(detail)]
    first, last = max(0, min([incident.step - STEPS_BEFORE, *warned_at])), min(incident.step + STEPS_AFTER, 2**62)
    window = Window(rank=incident.rank, first=first, last=last, most=200)
    curves = reader.series(incident.run, "curves", window)
    last = max([incident.step + 1, *(stretch.last for stretch in curves.stretches)])
    plots = _losses(reader, incident, curves, window, last)
    # Within an update the norm rises with each batch, and shows little else.
    norm = plot(curves, "update_gradient_norm", first, last)
    plots["Gradient norm" + " of each update" * bool(norm)] = norm or plot(curves, "gradient_norm", first, last)
    plots["Largest output"] = plot(curves, "output", first, last, magnitude=True)
    if rule_named(incident.rule).about_memory:
        memory = reader.series(incident.run, "memory", window)
        plots["GPU memory"] = plot(memory, "gpu_allocated", first, last, text=size_text)
        plots["Host memory"] = plot(memory, "host", first, last, text=size_text)
    marks = [marked for marked in (*detail.earlier, incident) if marked.step >= first]
    return LeadUp(first, last, {title: drawn for title, drawn in plots.items() if drawn}, curves, marks)


def _losses(reader: Reader, incident: Incident, curves: Series, window: Window, last: int) -> dict[str, Plot | None]:
    """As the script would log them: each optimizer's apart, and under accumulation each update's too."""
    metrics, first = reader.series(incident.run, "metrics", window), window.first
    own = [name for name in metrics.names if name.startswith(OPTIMIZERS_LOSS)][:MOST_OPTIMIZERS]
    if own:
        return {"L" + name[1:]: plot(metrics, name, first, last) for name in own}
    of_updates = plot(curves, "update_loss", first, last)
    return {
        "Loss of each update": of_updates,
        "Loss" + " of each batch" * bool(of_updates): plot(curves, "loss", first, last),
    }


def saved_batch(reader: Reader, detail: IncidentDetail) -> BatchView | str:
    """The batch, or a sentence on why there is none to show."""
    incident = detail.incident
    if not {MANIFEST_FILE, BATCH_FILE} <= detail.snapshot_files.keys():
        if incident.snapshot:
            return f"The snapshot has been deleted, or is on another machine. It was saved in {incident.snapshot}."
        in_flight = f" The one in flight held samples {_indices(incident.samples)}." if not incident.rows else ""
        return f"No batch was saved with this incident.{in_flight if incident.samples else ''}"
    try:
        manifest = parse_manifest(reader.snapshot_file(incident.id, MANIFEST_FILE))
        if manifest.batch.content is None:
            indices = _indices(manifest.batch.indices or [])
            return "The batch's content was not saved, as under capture=indices." + (
                f" It held samples {indices}." if indices else ""
            )
        return lay_out(manifest, load_tensors(reader.snapshot_file(incident.id, BATCH_FILE)))
    except DaemonUnavailable:
        raise
    except StepwatchError as error:
        return f"The snapshot cannot be read: {error}."


def _indices(samples: list[int]) -> str:
    return ", ".join(map(str, samples))
