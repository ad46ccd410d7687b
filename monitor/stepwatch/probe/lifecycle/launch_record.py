"""How a run was started, which replay and the run's webhook look up by its id."""

from __future__ import annotations

import multiprocessing
import sys
from pathlib import Path

from msgspec.structs import replace

from stepwatch.home.paths import Home, Launch
from stepwatch.probe.runtime.containment import contained
from stepwatch.schema.records import Run
from stepwatch.text import redaction
from stepwatch.transport.services import unwatched_environment


def save(home: Home, run: Run, rank: int, webhook: str | None) -> None:
    # A spawned child was started by a command that only its parent could answer.
    arguments = sys.argv if multiprocessing.parent_process() else sys.orig_argv[1:]
    launch = Launch(
        command=[sys.executable, *arguments] if run.script else None,
        directory=_starting_folder(run.script),
        environment=unwatched_environment(),
        webhook=webhook,
    )
    _save(home, run, rank, launch)


def copy(home: Home, before: Run, run: Run, rank: int) -> None:
    if launch := home.launch(before.id):
        _save(home, run, rank, launch)


def save_webhook(home: Home, run: Run, webhook: str | None, *, is_explicit: bool) -> None:
    launch = home.launch(run.id) if webhook else None
    if launch and (is_explicit or not (launch.webhook_is_explicit or launch.webhook == webhook)):
        launch.webhook, launch.webhook_is_explicit = webhook, is_explicit
        with contained("saving the webhook"):
            home.save_launch(run.id, launch)


def hide_arguments(home: Home, run: Run, secrets: list[str]) -> None:
    if (launch := home.launch(run.id)) and launch.command:
        with contained("hiding a secret"):
            command = redaction.without_words(launch.command, secrets)
            home.save_launch(run.id, replace(launch, command=command, redacted=True))


def _save(home: Home, run: Run, rank: int, launch: Launch) -> None:
    if rank == 0 or home.launch(run.id) is None:
        home.save_launch(run.id, launch)


def _starting_folder(script: str | None) -> str:
    """The script may have changed folder by now, as Hydra does. Python made its path absolute before that."""
    given = Path(sys.argv[0] if sys.argv else "")
    if script and not given.is_absolute() and given.parts and Path(script).parts[-len(given.parts) :] == given.parts:
        return str(Path(*Path(script).parts[: -len(given.parts)]))
    return str(Path.cwd())
