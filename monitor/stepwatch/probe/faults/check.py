"""What one backward pass or one evaluation gave, as the gate sees it."""

from __future__ import annotations

from collections.abc import Sequence

from msgspec import Struct
from torch import Tensor

from stepwatch.probe.capture.tape import Tape
from stepwatch.probe.diagnosis.tracing.rerun import Goal
from stepwatch.probe.runtime.sites import Site
from stepwatch.probe.stats.tensors import Measure
from stepwatch.probe.stats.transfers import Norms, Reading
from stepwatch.probe.step.live_step import LiveStep


class Check(Struct, frozen=True, eq=False):
    step: LiveStep
    tape: Tape
    goal: Goal
    site: Site | None
    loss: Reading | None
    is_scaled: bool
    output: Measure | None
    parameters: Sequence[Tensor]
    gradients: Norms | None
    buffer_norms: Norms | None
    """In the order of the step's models and their buffers."""
    pinned: Sequence[object]
    fetches: int
    clearings: int
    """The tracker's counts when it was made."""
    ticket: int
    is_of_a_late_loss: bool
    """An evaluation's, which is read after the step's output has had a check of its own."""
    gathered: tuple[Check, ...] = ()
    """Those of the training steps just before it that had no backward pass. Its loss may be a sum over them."""
