"""One POST. Nothing here may repeat an error's or a reply's own words, since they can hold the URL."""

from __future__ import annotations

import base64
import email.utils
import functools
import http.client
import math
import os
import queue
import socket
import ssl
import string
import threading
import time
import urllib.error
import urllib.request
from collections.abc import Mapping
from datetime import timezone
from typing import Any, NamedTuple
from urllib.parse import quote, unquote, urlsplit

import certifi
import msgspec

from stepwatch.transport.services import is_loopback

TIMEOUT_SECONDS = 15
LARGEST_REPLY = 64 * 1024


class Post(NamedTuple):
    url: str
    body: bytes
    headers: Mapping[str, str] = {}


class Reply(NamedTuple):
    status: int
    headers: Mapping[str, str]
    """By their names in lower case."""
    body: bytes

    def fields(self) -> dict[str, Any]:
        try:
            return msgspec.json.decode(self.body, type=dict[str, Any])
        except (ValueError, msgspec.DecodeError, RecursionError):
            return {}

    def retry_after(self) -> float:
        """Seconds, or 0 if the reply does not say."""
        text = self.headers.get("retry-after", "")
        try:
            date = email.utils.parsedate_to_datetime(text)
        except (ValueError, OverflowError):
            return seconds(text)
        return seconds(date.replace(tzinfo=date.tzinfo or timezone.utc).timestamp() - time.time())


class NoReply(Exception):
    """The message gives the cause, and is safe to show."""


def seconds(value: Any) -> float:
    """A wait that a service asks for; 0 if it makes no sense."""
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        return 0
    return number if 0 < number < math.inf else 0


def host_of(url: str) -> str:
    """The part of a URL that may be shown."""
    return urlsplit(url).netloc.rpartition("@")[2]


def send(post: Post) -> Reply:
    # A socket's timeout covers neither the name lookup nor a reply that trickles.
    result: queue.SimpleQueue[Reply | Exception] = queue.SimpleQueue()

    def work() -> None:
        try:
            result.put(_exchange(post))
        except Exception as error:
            result.put(error)

    threading.Thread(target=work, name="alert-post", daemon=True).start()
    try:
        reply = result.get(timeout=TIMEOUT_SECONDS)
    except queue.Empty:
        reply = TimeoutError()
    if isinstance(reply, Exception):
        raise NoReply(_cause(reply))
    return reply


def _exchange(post: Post) -> Reply:
    parts = urlsplit(post.url)
    headers = {"Content-Type": "application/json; charset=utf-8", "User-Agent": "stepwatch", **post.headers}
    if parts.username:
        login = f"{unquote(parts.username)}:{unquote(parts.password or '')}"
        headers["Authorization"] = f"Basic {base64.b64encode(login.encode()).decode()}"
    url = quote(parts._replace(netloc=host_of(post.url), fragment="").geturl(), safe=string.punctuation)
    # With only these handlers, no redirect is followed and every status comes back as a reply.
    opener = urllib.request.OpenerDirector()
    opener.add_handler(urllib.request.HTTPHandler())
    if not is_loopback(parts.hostname or ""):
        # A proxy is often a cluster's only way out, but it cannot reach this machine's loopback.
        opener.add_handler(urllib.request.ProxyHandler())
    opener.add_handler(urllib.request.HTTPSHandler(context=_tls() if parts.scheme == "https" else None))
    opener.add_handler(urllib.request.UnknownHandler())
    with opener.open(urllib.request.Request(url, post.body, headers), timeout=TIMEOUT_SECONDS) as response:
        names = {name.lower(): value for name, value in response.headers.items()}
        return Reply(response.status, names, response.read(LARGEST_REPLY))


@functools.cache
def _tls() -> ssl.SSLContext:
    context = ssl.create_default_context()
    if not context.cert_store_stats()["x509_ca"]:
        # The python.org build for macOS comes without any authority.
        context.load_verify_locations(certifi.where())
    return context


def _cause(error: object) -> str:
    error = error.reason if isinstance(error, urllib.error.URLError) else error
    if isinstance(error, TimeoutError):
        return f"no answer within {TIMEOUT_SECONDS} s"
    if isinstance(error, socket.gaierror):
        return "the host's name could not be resolved; behind a proxy, set https_proxy"
    if isinstance(error, ssl.SSLCertVerificationError):
        return "its certificate is not trusted; for a private authority, set SSL_CERT_FILE"
    if isinstance(error, ssl.SSLError):
        return "TLS failed; the address may speak only http"
    if isinstance(error, ConnectionRefusedError):
        return "the connection was refused"
    if isinstance(error, ConnectionError | http.client.IncompleteRead):
        return "the connection was closed before the answer"
    if isinstance(error, OSError) and str(error).startswith("Tunnel connection failed"):
        return "the proxy refused the connection"
    if isinstance(error, OSError) and error.errno:
        return error.strerror or os.strerror(error.errno)
    return f"the request failed ({type(error).__name__})"
