"""The daemon's life: one to a home, from its lock to its exit."""

from __future__ import annotations

import logging
import os
import secrets
import threading
import time
from contextlib import ExitStack, closing

import filelock
import uvicorn

from stepwatch import services
from stepwatch.daemon.alerts import Alerts
from stepwatch.daemon.api import create_app
from stepwatch.daemon.intake import Intake
from stepwatch.daemon.lookout import Lookout
from stepwatch.daemon.metrics import Metrics
from stepwatch.daemon.store import Store
from stepwatch.errors import StepwatchError
from stepwatch.home import Home

IDLE_SECONDS = 600
HANDOVER_SECONDS = 15

log = logging.getLogger(__name__)


class AlreadyRunning(StepwatchError):
    """This home has a daemon."""


class Daemon:
    def __init__(self, home: Home, webhook: str | None = None, idle_seconds: float | None = None) -> None:
        self._home, self._webhook, self._idle_seconds = home, webhook, idle_seconds
        self._last_request = time.monotonic()
        self._stopping = threading.Event()

    def serve(self, port: int = 0) -> None:
        logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
        home = self._home.prepare()
        os.umask(0o077)
        token = os.environ.get("STEPWATCH_TOKEN") or secrets.token_urlsafe(24)
        with ExitStack() as stack:
            stack.callback(self._lock().release)
            listener = stack.enter_context(services.listen(port))
            store = stack.enter_context(closing(Store(home.database)))
            alerts = Alerts(home, store, self._webhook)
            alerts.start()
            stack.callback(alerts.finish)
            lookout, metrics = Lookout(home, store), Metrics(store)
            intake = Intake(home, store, [alerts, lookout, metrics])
            app = create_app(home, store, intake, alerts, metrics, token, self._touch, self._stopping.set)
            config = uvicorn.Config(app, log_level="warning", lifespan="off", ws="none", timeout_graceful_shutdown=3)
            server = uvicorn.Server(config)
            keeper = threading.Thread(target=self._keep_house, args=(server, alerts, lookout, intake), daemon=True)
            keeper.start()
            stack.callback(keeper.join)
            stack.callback(self._stopping.set)
            url = f"http://{services.LOOPBACK}:{listener.getsockname()[1]}"
            stack.enter_context(services.announced(home, "daemon", url, token))
            log.info("the daemon for %s listens on %s", home.root, url)
            server.run([listener])

    def _lock(self) -> filelock.BaseFileLock:
        """Wait for a daemon that is on its way out, but not for one that is serving."""
        lock = filelock.FileLock(self._home.service_file("daemon", "lock"))
        deadline = time.monotonic() + HANDOVER_SECONDS
        while True:
            try:
                lock.acquire(timeout=0.2)
                return lock
            except filelock.Timeout:
                if services.find(self._home, "daemon") or time.monotonic() > deadline:
                    raise AlreadyRunning(
                        f"a daemon is already running for {self._home.root}; end it with `stepwatch daemon stop`"
                    ) from None

    def _touch(self) -> None:
        self._last_request = time.monotonic()

    def _keep_house(self, server: uvicorn.Server, alerts: Alerts, lookout: Lookout, intake: Intake) -> None:
        while not self._stopping.wait(0.5) and self._home.root.exists():
            try:
                intake.drain_spool()
                for envelope in lookout.check():
                    intake.accept(envelope)
                idle = self._idle_seconds is not None and time.monotonic() - self._last_request > self._idle_seconds
                if idle and not alerts.waiting() and not lookout.is_waiting():
                    break
            except Exception:
                log.exception("the spool could not be taken in")
                self._stopping.wait(30)
        server.should_exit = True
