"""A row of the table `processes`: what the daemon last heard of one process."""

from __future__ import annotations

from stepwatch.deaths.accounts import Account


class Entry(Account, kw_only=True):
    heard: float
    """By the daemon's clock."""

    @property
    def is_presumed_dead(self) -> bool:
        return bool(self.vitals.ending and self.vitals.ending.silent_seconds)
