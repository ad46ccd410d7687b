"""Sees the loose code between a script's modules, as a torch function mode."""

from __future__ import annotations

from typing import Any

from stepwatch.probe.capture.functions import nature_of
from stepwatch.probe.capture.host_reads import takes_to_the_host
from stepwatch.probe.core.probe import Probe
from stepwatch.probe.core.shared import Shared
from stepwatch.probe.runtime import sites
from stepwatch.probe.runtime.call_state import UNRECORDED, CallState
from stepwatch.probe.runtime.containment import contain, contained


class FunctionMode(CallState):
    """Torch takes it off the stack while its handler runs."""

    def __init__(self, shared: Shared, thread: int, job: int) -> None:
        super().__init__()
        self.probe = Probe(shared, self, thread, job)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None) -> Any:
        probe, kwargs = self.probe, kwargs or {}
        if self.within or not func.__hash__:
            return func(*args, **kwargs)
        nature = nature_of(func)
        if probe.bad_values.pending or probe.policy.interruption:
            self._before_a_read(func, args, kwargs)
        if not (nature.recorded or nature.may_warn):
            return func(*args, **kwargs)
        site = begun = is_a_join = None
        try:
            try:
                self.within = UNRECORDED
                site = sites.here(1)
                if not (is_a_join := nature.joins and probe.loose.joins_stored_data(args, kwargs)):
                    begun = probe.loose.begin(func, nature, args, kwargs, site)
            except Exception as error:
                contain(error, "recording the loss code")
            try:
                result = site.call(func, args, kwargs) if site else func(*args, **kwargs)
            except Exception as error:
                with contained("noting an error"):
                    if nature.recorded:
                        probe.loose.failed(error)
                raise
            try:
                if begun:
                    probe.loose.end(begun, nature, args, result)
                elif is_a_join:
                    probe.loose.joined(result, site)
            except Exception as error:
                contain(error, "recording the loss code")
            return result
        finally:
            self.within = None if self.within is UNRECORDED else self.within

    def _before_a_read(self, func: Any, args: Any, kwargs: dict[str, Any]) -> None:
        """A value that a guard has repaired must not reach the host."""
        probe, reads = self.probe, False
        with contained("checking the guards"):
            reads = takes_to_the_host(func, args, kwargs)
            if reads and probe.bad_values.pending:
                self.within = UNRECORDED
                try:
                    probe.gate.settle(wait=True)
                finally:
                    self.within = None if self.within is UNRECORDED else self.within
        if reads and probe.policy.interruption:
            raise probe.policy.take_interruption()
