"""What a diagnosis starts from, and what it ends with."""

from __future__ import annotations

import time
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from stepwatch.probe.capture.batches import Batch
from stepwatch.probe.capture.models import Models
from stepwatch.probe.capture.tape import Tape
from stepwatch.probe.guards.kernels import Guards
from stepwatch.probe.output.step_buffer import Ledger
from stepwatch.probe.runtime.sites import Site
from stepwatch.probe.step.live_step import LiveStep
from stepwatch.probe.step.recorder import Recorder
from stepwatch.rules import Rule
from stepwatch.schema.records import Defect, Weights

if TYPE_CHECKING:
    from stepwatch.probe.diagnosis.rows import Trial


@dataclass
class Workshop:
    """The parts of the probe that a diagnosis works with."""

    models: Models
    recorder: Recorder
    guards: Guards
    ledger: Ledger
    seconds: float

    def scene(self, step: LiveStep, tape: Tape) -> Scene:
        return Scene(self, step, tape, time.monotonic() + self.seconds)


@dataclass
class Scene:
    workshop: Workshop
    step: LiveStep
    tape: Tape
    deadline: float


@dataclass
class Finding:
    rule: Rule
    summary: str
    fix: str | None = None
    op: str | None = None
    module: str | None = None
    site: Site | None = None
    batch: Batch | None = None
    rows: list[int] = field(default_factory=list)
    samples: list[int] | None = None
    """Set only where they cannot be looked up from the rows."""
    field_name: str | None = None
    evidence: list[str] = field(default_factory=list)
    defect: Defect | None = None
    weights: Weights = "before-update"
    trial: Trial | None = None
