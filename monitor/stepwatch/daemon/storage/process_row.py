"""A row of the table `processes`: what the daemon last heard of one process."""

from __future__ import annotations

from stepwatch.watchdog.process_report import ProcessReport


class ProcessRow(ProcessReport, kw_only=True):
    heard: float
    """By the daemon's clock."""
