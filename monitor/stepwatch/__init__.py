"""A flight recorder for PyTorch training.

The names in `__all__`, and those in `stepwatch.integrations`, are the public Python interface. Importing this
package does not import torch.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable, Mapping
from types import TracebackType
from typing import TYPE_CHECKING, Literal, SupportsFloat

from stepwatch.errors import StepwatchError, TrainingStopped
from stepwatch.system import startup  # noqa: F401

if TYPE_CHECKING:
    from torch import nn

    from stepwatch.probe.lifecycle.session import Session
    from stepwatch.probe.snapshot.reading import Snapshot

__all__ = ["Run", "StepwatchError", "TrainingStopped", "load_snapshot", "watch"]


class Run:
    """What `watch` returns. As a context manager it ends the run at the end of the block."""

    def __init__(self, _is_open: bool, _owned: Session | None) -> None:
        self._is_open, self._owned = _is_open, _owned

    def log(self, **metrics: SupportsFloat) -> None:
        """Add numbers to the current step, as in `run.log(dice=0.8)`. A tensor on a GPU is read without a wait."""
        if watching := self._session():
            watching.run.log(metrics)

    def alert(self, text: str) -> None:
        """Raise a warning of your own, with the current batch. Text that differs only in numbers is a repeat."""
        if watching := self._session():
            watching.run.alert(str(text))

    def __enter__(self) -> Run:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        owned, self._is_open, self._owned = self._owned, False, None
        if owned:
            if error:
                owned.escaped(error)
            owned.close()
            if not error and (refusal := owned.unraised_error()):
                raise refusal

    def __reduce__(self) -> tuple[type[Run], tuple[bool, None]]:
        # It may be handed to `mp.spawn`, or kept in a module that is copied or saved.
        return Run, (self._is_open, None)

    def _session(self) -> Session | None:
        """Looked up each time, because a rank that was forked or spawned has a session of its own."""
        module = sys.modules.get("stepwatch.probe.lifecycle.session") if self._is_open else None
        return module.current if module else None


def watch(
    model: nn.Module | None = None,
    *,
    name: str | None = None,
    on_fault: Literal["report", "stop", "skip", "recover"] | None = None,
    capture: Literal["full", "indices", "none"] | None = None,
    webhook: str | None = None,
    valid: Mapping[str, tuple[float, float]] | None = None,
    exclude: Iterable[int] | str | os.PathLike[str] | None = None,
) -> Run:
    """Watch the training in this process, until the process or the `with` block ends.

    The model, optimizer, loader and loss are found by themselves. Pass `model` if you call its parts one by one and
    want them named as its parts. If the process is being watched already, the arguments apply to that run.
    """
    from stepwatch.settings import disabled

    if disabled():
        return Run(False, None)
    from torch import nn

    from stepwatch.probe.lifecycle import session

    if model is not None and not isinstance(model, nn.Module):
        raise StepwatchError(f"watch() takes a torch.nn.Module, not {type(model).__name__}; pass a name as name=...")
    watching, owned = session.begin(
        name=name, on_fault=on_fault, capture=capture, webhook=webhook, valid=valid and dict(valid), exclude=exclude
    )
    if watching and model is not None:
        watching.run.probe.register(model)
    return Run(True, watching if owned else None)


def load_snapshot(incident: str | os.PathLike[str] = "last") -> Snapshot:
    """Load a snapshot onto the CPU, by its incident's id, a unique prefix of one, "last", its folder or its zip."""
    from pathlib import Path

    from stepwatch.home.paths import Home
    from stepwatch.home.snapshots import find_snapshot
    from stepwatch.probe.snapshot.reading import Snapshot

    path = Path(incident).expanduser()
    is_zip = path.suffix.lower() == ".zip" and not path.is_dir()
    return Snapshot.from_zip(path) if is_zip else Snapshot(find_snapshot(Home.current(), incident))
