"""One module for each rule. Its docstring explains the rule, and its `RULE` holds the name and the advice."""

from __future__ import annotations

from typing import Literal, NamedTuple, Protocol

from stepwatch.schema.records import Step


class Rule(NamedTuple):
    name: str
    severity: Literal["fault", "warning"]
    advice: str
    """What to try when the diagnosis has nothing more specific."""


class Condition(NamedTuple):
    summary: str
    module: str | None = None
    field: str | None = None
    steps_left: tuple[int, int] | None = None
    fix: str | None = None
    quantity: str | None = None
    """The series that it is about, where the rule follows several."""


ENDED = Condition("")


class Watcher(Protocol):
    """A trend rule: pure, and constant in memory. A `patience` of 2 asks for about twice the evidence."""

    def __init__(self, patience: float) -> None: ...

    def observe(self, step: Step) -> Condition | None:
        """The condition as it stands, ENDED once it is over, or None for no news."""
