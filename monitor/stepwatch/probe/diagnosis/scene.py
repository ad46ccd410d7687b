"""What a diagnosis starts from."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from stepwatch.probe.capture.models import Models
from stepwatch.probe.capture.tape import Tape
from stepwatch.probe.runtime.call_state import CallState
from stepwatch.probe.stats.baseline import Usual
from stepwatch.probe.step.live_step import LiveStep


@dataclass
class Scene:
    step: LiveStep
    tape: Tape
    models: Models
    state: CallState
    usual: Callable[[], Usual]
    """What the earlier steps of its phase were like."""
    deadline: float
