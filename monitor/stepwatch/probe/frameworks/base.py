"""What following any trainer takes."""

from __future__ import annotations

import textwrap
import weakref
from typing import TYPE_CHECKING, Any

from torch import nn

from stepwatch.home import identity
from stepwatch.probe.diagnosis.allocation import is_out_of_memory
from stepwatch.schema.records import Incident, Phase
from stepwatch.text.explanation import explain

if TYPE_CHECKING:
    from stepwatch.probe.lifecycle.session import Session

TAG = "stepwatch"


class Adapter:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._model: weakref.ref[nn.Module] | None = None

    def _at(self, phase: Phase | None, epoch: int | None) -> None:
        probe = self._session.probe
        step = probe.steps.current
        # A batch that the script passed over would wait for its backward pass into the next epoch.
        if step and step.called and not step.failed and epoch != probe.steps.boundaries.framework_epoch:
            probe.aside("following the trainer", probe.steps.close)
        probe.aside("following the trainer", probe.steps.told, phase, epoch)

    def _will_train(self, model: nn.Module) -> None:
        """Another model than the last is the next fold or trial, unless the script is trying again after an error."""
        if self._model and self._model() is not model and not self._session.probe.steps.errors.has_failure:
            self._session.next_job()
        self._model = weakref.ref(model)

    def _saved(self, path: object, position: int) -> None:
        identity.note_checkpoint(self._session.home, str(path), position, self._session.checkpoint())

    def _resumed(self, path: object, position: int, batches: int) -> None:
        """`batches` is the trainer's own count, for a checkpoint that was not seen being saved."""
        known = identity.checkpoint_at(self._session.home, str(path), position)
        self._session.resume(known, known.steps if known else batches)

    def _raised(self, trainer: object, error: BaseException, *, in_a_batch: bool) -> None:
        """Between batches, an exception is a usual way to stop early, as a pruned trial does."""
        session = self._session
        if isinstance(error, KeyboardInterrupt):
            session.escaped(error)
        elif in_a_batch and isinstance(error, Exception) and type(error).__name__ != "TrialPruned":
            session.probe.aside("noting an error", session.probe.failed, error)
        # The run stays open to see whether the error escapes, and for another try with smaller batches.
        session.is_spent |= session.belongs_to(trainer) and not is_out_of_memory(error)

    def _ended(self, trainer: object) -> None:
        self._at(None, None)
        if self._session.belongs_to(trainer):
            self._session.close()


def as_scalars(incident: Incident) -> dict[str, float]:
    return {f"{TAG}/{incident.rule}": 1.0}


def as_markdown(incident: Incident) -> str:
    """Indented as code, so that names and messages stay text."""
    return textwrap.indent(explain(incident), "    ")


def write_text(writer: Any, incident: Incident, step: int) -> None:
    """If `writer` is TensorBoard's."""
    if type(writer).__name__ == "SummaryWriter":
        writer.add_text(f"{TAG}/findings", as_markdown(incident), step)
        writer.flush()
