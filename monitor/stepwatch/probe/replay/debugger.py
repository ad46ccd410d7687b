"""Opens pdb in the user's frame just before the guilty op runs."""

from __future__ import annotations

import pdb
import sys
from types import FrameType
from typing import Any

from stepwatch.probe.core.probe import Probe
from stepwatch.probe.diagnosis.tracing.tracer import op_name
from stepwatch.probe.output.incidents import stored_line
from stepwatch.probe.runtime import sites, torch_compat
from stepwatch.probe.runtime.sites import Site
from stepwatch.schema.records import Incident
from stepwatch.text.explanation import say


class Breakpoint(torch_compat.TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, incident: Incident, probe: Probe) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._incident, self._models, self._state = incident, probe.models, probe.state
        self.was_hit = False

    def set(self) -> None:
        """For the rest of the process, which ends with the replayed step."""
        self.__enter__()  # type: ignore[no-untyped-call]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None) -> Any:
        func = torch_compat.as_an_op(func)
        frame = None if self.was_hit or self._state.rerunning else sites.users_frame()
        if frame and self._is_guilty(func, frame):
            self.was_hit = True
            say(f"stepwatch: stopped just before {op_name(func)}; its arguments are in `operands`")
            frame.f_globals.setdefault("operands", args)
            interact(frame)
        return func(*args, **(kwargs or {}))

    def _is_guilty(self, op: torch_compat.Operator, frame: FrameType) -> bool:
        incident = self._incident
        if stored_line(Site.of(frame).text) != incident.source:
            return False
        wanted = (incident.op or "").strip("_").replace("nll_loss", "cross_entropy")
        same_op = not wanted or wanted == op_name(op) or wanted.endswith(".step")
        return same_op and incident.module in (None, self._running_module())

    def _running_module(self) -> str | None:
        frame: FrameType | None = sys._getframe()
        while frame and frame.f_code.co_name != torch_compat.CALL_IMPL:
            frame = frame.f_back
        return self._models.name_of(frame.f_locals["self"]) if frame else None


def interact(frame: FrameType) -> None:
    debugger = pdb.Pdb()
    debugger.reset()
    debugger.interaction(frame, None)
