"""Follows the spool: what waited for this daemon, and what jobs on other hosts write instead of opening a port."""

from __future__ import annotations

import contextlib
import logging
import sqlite3
import threading
import time
from collections.abc import Callable
from pathlib import Path

import msgspec

from stepwatch.daemon.ingest.intake import Intake
from stepwatch.errors import StepwatchError
from stepwatch.home import spool
from stepwatch.home.lease import LeaseLost
from stepwatch.home.paths import Home
from stepwatch.schema.records import Envelope
from stepwatch.schema.wire import BadEnvelope, NewerEnvelope

log = logging.getLogger(__name__)


class SpoolReader:
    def __init__(self, home: Home, intake: Intake, on_delivery: Callable[[], None]) -> None:
        self._home, self._intake, self._on_delivery = home, intake, on_delivery
        self._lock = threading.Lock()
        self._passed_over: set[Path] = set()
        self._offered: set[Path] = set()
        self._has_started = False

    def catch_up(self, seconds: float) -> bool:
        """Take in what the spool holds now. False if the time ran out first."""
        deadline = time.monotonic() + seconds
        if not self._lock.acquire(timeout=seconds):
            return False
        try:
            if not self._has_started:
                self._has_started = True
                self._copy_stranded_runs()
            paths = spool.files(self._home.spool)
            self._passed_over.intersection_update(paths)
            waiting = [path for path in paths if path not in self._passed_over]
            for place, path in enumerate(waiting, 1):
                try:
                    self._take(path)
                except sqlite3.OperationalError:
                    self._offer(waiting[place:])
                    raise
                if time.monotonic() > deadline and place < len(waiting):
                    return False
            return True
        finally:
            self._lock.release()

    def _offer(self, paths: list[Path]) -> None:
        """While nothing can be stored, incidents must still be alerted and heartbeats heard. Once is enough."""
        self._offered.intersection_update(paths)
        for path in paths:
            if path not in self._offered:
                with contextlib.suppress(sqlite3.OperationalError):
                    self._take(path)
                self._offered.add(path)

    def _copy_stranded_runs(self) -> None:
        """Show here too the ended runs that have not reached the daemon they were meant for. Their files stay."""
        for folder in spool.folders_for_other_daemons(self._home):
            paths, ended = spool.files(folder), set()
            for path in paths:
                with contextlib.suppress(OSError, StepwatchError):
                    if (run := spool.read(path).run).status != "running":
                        ended.add(run.id)
            for path in paths if ended else ():
                with contextlib.suppress(OSError, BadEnvelope, NewerEnvelope):
                    if (envelope := spool.read(path)).run.id in ended:
                        self._intake.accept(msgspec.structs.replace(envelope, vitals=None))

    def _take(self, path: Path) -> None:
        try:
            envelope = spool.read(path)
        except FileNotFoundError:
            return
        except BadEnvelope as error:
            log.error("%s is damaged, and has been set aside (%s)", path, error)
            spool.set_aside(path)
        except (PermissionError, NewerEnvelope) as error:
            log.error("%s is left where it is (%s)", path, error)
        else:
            self._accept(path, envelope)
        self._passed_over.add(path)

    def _accept(self, path: Path, envelope: Envelope) -> None:
        try:
            receipt = self._intake.accept(envelope)
        except (sqlite3.OperationalError, OSError, LeaseLost):
            # Not this file's fault, so it is tried again.
            raise
        except Exception:
            log.exception("%s could not be taken in, and is left where it is", path)
            return
        spool.reply(self._home, envelope.process, receipt.warnings)
        spool.remove(path)
        self._on_delivery()
