"""`stepwatch demo`: an ordinary `stepwatch run` of a bundled script, with the dashboard around it."""

from __future__ import annotations

import contextlib
import importlib.util
from pathlib import Path

from stepwatch.cli.dashboard import serving
from stepwatch.cli.supervise import launching, supervisor
from stepwatch.cli.tables import print_incidents
from stepwatch.client import Client
from stepwatch.errors import StepwatchError
from stepwatch.home.paths import Home
from stepwatch.schema.records import new_id
from stepwatch.settings import Choices

WITH_A_BUG = Path(__file__).parents[1] / "demo" / "train_digits.py"
WITH_CORRUPT_DATA = WITH_A_BUG.with_name("train_corrupt_digits.py")


def run_demo(script: Path, choices: Choices, with_dashboard: bool, port: int | None, in_browser: bool) -> None:
    if importlib.util.find_spec("torch") is None:
        raise StepwatchError("the demo trains a network, so it needs PyTorch: pip install torch")
    home, run = Home.current(), new_id()
    client = Client.start(home)
    with serving(home, port) if with_dashboard else contextlib.nullcontext() as dashboard:
        if status := supervisor.supervise(launching.parse_target([str(script)]), lambda: choices, run):
            launching.exit_like(status)
        found = [incident for incident in client.incidents() if incident.run == run]
        print("\nWhat stepwatch found:")
        print_incidents(found)
        if dashboard:
            finding = client.run(run).verdict.finding
            dashboard.show(f"/incident?id={finding.id}" if finding else "", in_browser)
