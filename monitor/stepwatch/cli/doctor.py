"""`stepwatch doctor`."""

from __future__ import annotations

import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from stepwatch.cli.shared import AsJson, print_json

if TYPE_CHECKING:
    from stepwatch.doctor.findings import Check


def doctor(
    as_json: AsJson = False,
    device: Annotated[
        str | None, typer.Option(metavar="KIND", help="Test only this kind of device, such as cpu, cuda or mps.")
    ] = None,
) -> None:
    """Test stepwatch on this machine and its devices. It takes about a minute."""
    from stepwatch.doctor import findings

    checks = []
    for check in _checks(device):
        checks.append(check)
        if not as_json:
            print(check, flush=True)
    is_ok = findings.is_ok(checks)
    print_json({"ok": is_ok, "checks": checks}) if as_json else print(findings.summary(checks))
    raise typer.Exit(0 if is_ok else 1)


def _checks(device: str | None) -> Iterator[Check]:
    from stepwatch.doctor import devices, machine

    yield machine.versions()
    yield machine.home_is_writable()
    yield machine.own_daemon_answers()
    folder = Path(tempfile.mkdtemp(prefix="stepwatch-doctor-"))
    try:
        yield machine.sandbox_of_replay(folder)
        yield from devices.examine(folder, device)
    finally:
        shutil.rmtree(folder, ignore_errors=True)
