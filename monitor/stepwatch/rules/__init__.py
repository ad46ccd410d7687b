"""One module for each rule. Its docstring explains the rule, and its `RULE` holds the name and the advice."""

from typing import Literal, NamedTuple


class Rule(NamedTuple):
    name: str
    severity: Literal["fault", "warning"]
    advice: str
    """What to try when the diagnosis has nothing more specific."""
