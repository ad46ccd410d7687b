"""Posts queued incidents as JSON, and retries those that fail."""

from __future__ import annotations

import http.client
import logging
import threading
import time
import urllib.error
import urllib.request

import msgspec

from stepwatch import services
from stepwatch.daemon.alerts.outbox import Alert, Outbox
from stepwatch.home import Home
from stepwatch.records import to_json

MOST_ATTEMPTS = 12
LONGEST_PAUSE_SECONDS = 600
TIMEOUT_SECONDS = 10

log = logging.getLogger(__name__)


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    def redirect_request(self, *args: object, **kwargs: object) -> None:
        return None


class WebhookSender(threading.Thread):
    def __init__(self, home: Home, outbox: Outbox) -> None:
        super().__init__(name="webhooks", daemon=True)
        self._home, self._outbox = home, outbox
        self._wake = threading.Event()
        self._stopping = False

    def wake(self) -> None:
        self._wake.set()

    def finish(self) -> None:
        self._stopping = True
        self.wake()
        self.join(TIMEOUT_SECONDS)

    def run(self) -> None:
        while not self._stopping:
            self._wake.wait(1)
            self._wake.clear()
            try:
                for alert in self._outbox.alerts(due_by=time.time()):
                    self._attempt(alert)
            except Exception:
                log.exception("the outbox could not be worked through")

    def _attempt(self, alert: Alert) -> None:
        # Errors are logged by kind only: their text can hold the URL, which is a secret.
        try:
            self._post(alert)
        except urllib.error.HTTPError as error:
            self._failed(alert, f"HTTP {error.code}", retry=error.code in (408, 429) or error.code >= 500)
        except (OSError, ValueError, http.client.HTTPException) as error:
            self._failed(alert, type(getattr(error, "reason", error)).__name__, retry=True)
        else:
            self._outbox.remove_alert(alert)

    def _post(self, alert: Alert) -> None:
        link = services.incident_link(self._home, alert.incident.id)
        body = to_json(msgspec.structs.asdict(alert.incident) | {"link": link})
        request = urllib.request.Request(
            alert.url, body, {"Content-Type": "application/json", "User-Agent": "stepwatch"}
        )
        # A proxy is often a cluster's only way out, but it cannot reach this machine's loopback.
        local = request.host.rsplit(":", 1)[0] in ("127.0.0.1", "localhost", "[::1]")
        opener = urllib.request.build_opener(_NoRedirects, urllib.request.ProxyHandler({} if local else None))
        opener.open(request, timeout=TIMEOUT_SECONDS).close()

    def _failed(self, alert: Alert, cause: str, *, retry: bool) -> None:
        if retry and alert.attempts + 1 < MOST_ATTEMPTS:
            self._outbox.postpone_alert(alert, time.time() + min(2**alert.attempts, LONGEST_PAUSE_SECONDS), cause)
            log.warning("the webhook for incident %s failed (%s); it will be tried again", alert.incident.id, cause)
        else:
            self._outbox.remove_alert(alert, cause)
            log.error("the webhook for incident %s failed (%s); giving up", alert.incident.id, cause)
