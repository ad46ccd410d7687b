"""What one training thread is in the middle of, and so whether torch's function mode is on for it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Final, Literal, Protocol

from torch import nn

from stepwatch.probe.runtime import torch_compat
from stepwatch.probe.runtime.torch_compat import count_function_modes, pop_function_mode, push_function_mode

# Plain strings, because looking up a member of an enum is a Python call.
FORWARD: Final = "forward"
"""A top-level call to a module or a custom function, which is recorded as a whole."""
COMPILED: Final = "compiled"
BACKWARD: Final = "backward"
UNRECORDED: Final = "unrecorded"
"""Our own work, a loose op, or code that is no part of a loss, such as a loader's."""
CLOSED: Final = "closed"
Activity = Literal["forward", "compiled", "backward", "unrecorded", "closed"]


class Observer(Protocol):
    def module_called(self, module: nn.Module) -> None: ...
    def module_returned(self, module: nn.Module, output: object) -> None: ...


class CallState(torch_compat.TorchFunctionMode):
    """It is that mode, and is on only between calls: inside one it would cost time, or change what torch runs."""

    def __init__(self) -> None:
        super().__init__()
        self.within: Activity | None = None
        """None in the script's own loose code."""
        self.records_loose_code = False
        self.in_update = False
        """Apart from `within`, because no hook runs if the optimizer raises. The next call of any kind ends it."""
        self.observer: Observer | None = None
        """Hears of the calls to inner modules, on the rare steps when someone wants to see them."""
        self.rerunning = False
        self.is_on = False

    def enter(self, activity: Activity) -> Activity | None:
        """Returns what to give to `leave`."""
        before = self.within
        if before is not CLOSED:
            self.within = activity
        if before is None:
            self.in_update = False
            if self.is_on:
                self.is_on = False
                if count_function_modes() != 1:
                    torch_compat.remove_function_mode(self)
                elif (other := pop_function_mode()) is not self:
                    push_function_mode(other)
        return before

    def leave(self, before: Activity | None, must_see_reads: object = False, records: bool | None = None) -> None:
        """With `must_see_reads`, a guard may have replaced a value, which the script must not take to the host.

        `records` says whether loose code is recorded from now on.
        """
        if records is not None:
            self.records_loose_code = records
        if self.within is not CLOSED:
            self.within = before
            if before is None:
                self.observer, self.in_update = None, False
                if (self.records_loose_code or must_see_reads) and not self.is_on:
                    self.is_on = True
                    (torch_compat.add_function_mode if count_function_modes() else push_function_mode)(self)

    def leave_for_update(self, before: Activity | None) -> None:
        """The mode stays off while the optimizer works."""
        if self.within is not CLOSED:
            self.within, self.in_update = before, before is None

    def record_loose_code(self, wanted: bool) -> None:
        self.records_loose_code = wanted

    def observe(self, observer: Observer | None) -> None:
        self.observer = observer

    @contextlib.contextmanager
    def rerun(self, observer: Observer) -> Iterator[None]:
        before = self.rerunning, self.observer, self.within
        self.rerunning, self.observer, self.within = True, observer, self.within or UNRECORDED
        try:
            yield
        finally:
            self.rerunning, self.observer = before[:2]
            self.within = CLOSED if self.within is CLOSED else before[2]

    def move_to_this_thread(self) -> None:
        """The mode was on the stack of a thread that has ended."""
        self.within, self.observer, self.is_on, self.in_update = None, None, False, False

    def close(self) -> None:
        """A wrapper that someone has kept, or wrapped again, passes calls straight on from now."""
        self.within, self.observer = CLOSED, None
        torch_compat.remove_function_mode(self)
