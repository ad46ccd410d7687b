"""What a diagnosis starts from."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import nn

from stepwatch.probe.capture.batches import Batch
from stepwatch.probe.capture.models import Models
from stepwatch.probe.capture.tape import Tape
from stepwatch.probe.diagnosis.side_effects.forward_hooks import own_code
from stepwatch.probe.runtime.call_state import CallState
from stepwatch.probe.runtime.torch_compat import forward_hooks_of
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
    usual_in_training: Callable[[], Usual]
    earlier_batches: Sequence[Batch]
    """Those of the last few steps."""
    passed_alone: Sequence[Batch]
    """The last few batches of one sample whose steps have passed."""
    deadline: float
    calls_own_hooks: bool = False
    """Whether a second run calls all forward hooks that the script has written, even those that return nothing."""

    def own_hooks(self) -> list[object]:
        return [hook for member in self.modules() for hook in forward_hooks_of(member) if own_code(hook)]

    def modules(self) -> list[nn.Module]:
        """Those of all models, with their inner ones."""
        return [each for model in self.models if (module := model.module()) is not None for each in module.modules()]
