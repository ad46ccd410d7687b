"""The daemon's life: one to a home, from its lock to its exit."""

from __future__ import annotations

import functools
import logging
import os
import secrets
import signal
import socket
import sqlite3
import sys
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, closing

import uvicorn

from stepwatch.daemon import ownership
from stepwatch.daemon.alerts import Alerts
from stepwatch.daemon.alerts.memory_outbox import MemoryOutbox
from stepwatch.daemon.http.api import Parts, create_app
from stepwatch.daemon.http.auth import Authenticator
from stepwatch.daemon.http.metrics import Metrics
from stepwatch.daemon.ingest.intake import Intake, try_each
from stepwatch.daemon.ingest.spool_reader import SpoolReader
from stepwatch.daemon.liveness import LivenessMonitor
from stepwatch.daemon.storage.store import Store
from stepwatch.daemon.upkeep import Upkeep
from stepwatch.errors import StepwatchError
from stepwatch.home import lease
from stepwatch.home.lease import Lease, LeaseLost
from stepwatch.home.paths import Home, is_on_network
from stepwatch.settings import load_limits
from stepwatch.transport import services

IDLE_SECONDS = 600
ROUND_SECONDS = 0.25
TIDY_SECONDS = 60
CHECKPOINT_SECONDS = 5
RETRY_SECONDS = 2

log = logging.getLogger(__name__)


class Daemon:
    def __init__(self, home: Home, webhook: str | None = None, idle_seconds: float | None = None) -> None:
        """With `idle_seconds` it is a temporary daemon, as watching starts."""
        self._home, self._webhook, self._idle_seconds = home, webhook, idle_seconds
        self._last_request = time.monotonic()
        self._stopping = threading.Event()
        self._checked_at = 0.0
        self._failure: StepwatchError | None = None

    def serve(self, port: int = 0, host: str = services.LOOPBACK) -> None:
        token = _token_for(host)
        logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
        home = self._home.prepare()
        is_temporary = self._idle_seconds is not None
        if not is_temporary:
            load_limits(home)
        os.umask(0o077)
        # uvicorn raises the signal again once it has stopped, which would otherwise skip all that follows it.
        signal.signal(signal.SIGTERM, lambda number, frame: self._stopping.set())
        with ExitStack() as stack:
            stack.enter_context(ownership.locked(home, is_temporary))
            listener = stack.enter_context(services.listen(port, host))
            held = stack.enter_context(ownership.leased(home, is_temporary))
            self._repeat(stack, lease.RENEW_SECONDS, "keeping the lease", lambda: self._keep(held))
            store = stack.enter_context(closing(Store(home.database, held.confirm)))
            alerts = Alerts(home, store, self._webhook)
            alerts.start()
            stack.callback(alerts.finish)
            liveness = stack.enter_context(closing(LivenessMonitor(home, store)))
            metrics = Metrics(store, home, alerts, liveness)
            memory_outbox = stack.enter_context(closing(MemoryOutbox(home, self._webhook)))
            intake = Intake(store, [alerts, liveness, metrics], memory_outbox)
            spool_reader, upkeep = SpoolReader(home, intake, self._touch), Upkeep(home, store, intake)
            parts = Parts(home, store, intake, spool_reader, upkeep, alerts, memory_outbox, liveness, metrics)
            server = _server(create_app(parts, Authenticator(token, host), self._touch, self._stopping.set))
            chores: list[tuple[float, str, Callable[[], object]]] = [
                (ROUND_SECONDS, "reading the spool", lambda: self._look_round(parts)),
                (CHECKPOINT_SECONDS, "writing the database", store.checkpoint),
                (RETRY_SECONDS, "storing faults", lambda: try_each(intake.accept, memory_outbox.faults())),
                (TIDY_SECONDS, "applying the disk limits", upkeep.tidy),
            ]
            for seconds, activity, chore in chores:
                self._repeat(stack, seconds, activity, functools.partial(store.repairing, chore))
            threading.Thread(target=self._stop_in_time, args=(server,), daemon=True).start()
            stack.enter_context(services.announced(home, "daemon", _url(listener, to_connect=True), token))
            log.info("the daemon for %s listens on %s", home.root, _url(listener, to_connect=False))
            if is_on_network(home.root):
                log.info("the data directory is on a network file system, so the database keeps a rollback journal")
            server.run([listener])
        if self._failure:
            raise self._failure

    def _touch(self) -> None:
        self._last_request = time.monotonic()

    def _keep(self, held: Lease) -> None:
        held.renew()
        if held.is_asked_to_stop():
            self._stopping.set()

    def _look_round(self, parts: Parts) -> None:
        try:
            while not parts.spool_reader.catch_up(1):
                if self._stopping.is_set():
                    return
        except sqlite3.OperationalError:
            # The spool could not be stored, but the liveness monitor has heard it all.
            self._check_runs(parts)
            raise
        self._check_runs(parts)
        is_idle = self._idle_seconds is not None and time.monotonic() - self._last_request > self._idle_seconds
        if is_idle and not parts.alerts_waiting() and not parts.liveness.is_waiting():
            self._stopping.set()

    def _check_runs(self, parts: Parts) -> None:
        """Only after the spool has been read, where the end of a run that seems dead may have been waiting."""
        if time.monotonic() - self._checked_at >= 1.5 * ROUND_SECONDS:
            self._checked_at = time.monotonic()
            try_each(parts.intake.accept, parts.liveness.check())

    def _repeat(self, stack: ExitStack, seconds: float, activity: str, chore: Callable[[], object]) -> None:
        """On a thread of its own, until the stack unwinds."""
        is_over = threading.Event()

        def work() -> None:
            pause, said = min(seconds, CHECKPOINT_SECONDS), None
            while not is_over.wait(pause):
                pause = seconds
                try:
                    chore()
                    said = None
                except LeaseLost as error:
                    self._failure = error if self._home.lease.exists() else None
                    self._stopping.set()
                    return
                except (StepwatchError, sqlite3.Error, OSError) as error:
                    if said != (said := str(error)):
                        log.error("%s has failed, and will be tried again (%s)", activity, error)
                except Exception:
                    log.exception("%s has failed", activity)
                    pause = max(seconds, 30)

        thread = threading.Thread(target=work, name=activity, daemon=True)
        thread.start()
        stack.callback(thread.join)
        stack.callback(is_over.set)

    def _stop_in_time(self, server: uvicorn.Server) -> None:
        self._stopping.wait()
        server.should_exit = True


def _token_for(host: str) -> str:
    if token := services.chosen_token():
        return token
    if not services.is_loopback(host):
        raise StepwatchError(f"other machines can reach {host or 'every address'}, so set STEPWATCH_TOKEN to a secret")
    return secrets.token_urlsafe(24)


def _server(app: Callable[..., object]) -> uvicorn.Server:
    # A thread that comes back from SQLite waits this long for one that is drawing a chart, at every statement.
    sys.setswitchinterval(0.001)
    config = uvicorn.Config(
        app,
        log_level="error",
        access_log=False,
        lifespan="off",
        ws="none",
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=30,
        timeout_graceful_shutdown=3,
    )
    return uvicorn.Server(config)


def _url(listener: socket.socket, to_connect: bool) -> str:
    host, port = listener.getsockname()[:2]
    if to_connect:
        host = services.LOOPBACK_OF_WILDCARD.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
