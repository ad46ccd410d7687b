"""One module for each rule, which `registry` finds by itself.

Its docstring explains the rule, `RULE` holds the name, the advice and the traits, and `DETECTOR` is the class that
looks for it.
"""

from __future__ import annotations

from typing import Literal, NamedTuple, Protocol

from stepwatch.schema.records import Step


class Rule(NamedTuple):
    name: str
    severity: Literal["fault", "warning"]
    advice: str
    """What to try when the diagnosis has nothing more specific."""
    spreads: bool = False
    """Unless the batch is skipped it ruins the steps after it, so a trend that begins just then is no news."""
    about_memory: bool = False
    """Its report plots the memory that led up to it."""
    seen_from_outside: bool = False
    """It is concluded about the process, not reported by each rank, so a later record replaces an earlier one."""
    halts: Literal["killed", "stalled"] | None = None
    """The run's state while the incident is open. Whoever was alerted is told when the run goes on."""
    repeats_by_text: bool = False
    """Findings from one line are separate incidents where their words differ."""
    gathers_samples: bool = False
    """Each repeat adds its samples to the incident's."""
    recognised_by: Literal["op", "field", "line", "line-and-error"] = "op"
    """What a replay must find again, besides the rule, to have reproduced it."""
    harms_weights: bool = False
    """A replay needs the weights from before the update."""
    needs_declared_range: bool = False
    """A replay must declare the range that the snapshot records."""
    shows_in_a_check: Literal["always", "until-a-sample-repeats", "by-its-samples"] | None = None
    """A check makes no update and gives some samples twice, which would make most warnings false."""
    explained_by: tuple[str, ...] = ()
    """The warnings that tell of the same event, so that a trend which begins about then is no news."""
    foretells: tuple[str, ...] = ()
    """The faults in which a warning's condition can end."""


NONFINITE = ("nonfinite-forward", "nonfinite-gradient", "nonfinite-state")


class Condition(NamedTuple):
    summary: str
    module: str | None = None
    field: str | None = None
    steps_left: tuple[int, int] | None = None
    fix: str | None = None
    quantity: str | None = None
    """The series that it is about, where the rule follows several."""
    since: int | None = None
    """The step at which it was first found."""


ENDED = Condition("")


class Watcher(Protocol):
    """A trend rule: pure, and constant in memory. A `patience` of 2 asks for about twice the evidence."""

    def __init__(self, patience: float) -> None: ...

    def observe(self, step: Step) -> Condition | None:
        """The condition as it stands, ENDED once it is over, or None for no news."""
