"""Who may talk to the daemon: a program with the token, under one of the daemon's own names. Never a web page."""

from __future__ import annotations

import contextlib
import functools
import hmac
import ipaddress
import os
import socket
from collections.abc import Mapping
from urllib.parse import urlsplit

from starlette.exceptions import HTTPException

from stepwatch.transport import services


class Authenticator:
    def __init__(self, token: str, address: str) -> None:
        self._token, self._is_loopback = token.encode(), services.is_loopback(address)
        names = [address, "localhost", *os.environ.get("STEPWATCH_ALLOWED_HOSTS", "").split(",")]
        names += [os.environ.get(variable, "") for variable in ("STEPWATCH_PUBLIC_URL", "STEPWATCH_URL")]
        self._names = {name for name in map(_host_name, names) if name}

    def check(self, headers: Mapping[str, str]) -> None:
        # The daemon serves no page, so no origin is its own.
        if "origin" in headers:
            raise HTTPException(403, "a web page may not use this API")
        scheme, _, token = headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not hmac.compare_digest(token.strip().encode(), self._token):
            raise HTTPException(401, "the token is missing or wrong; set STEPWATCH_TOKEN")
        if not self._is_own(_host_name(headers.get("host", ""))):
            raise HTTPException(403, "the daemon is not known by that name; add it to STEPWATCH_ALLOWED_HOSTS there")

    def _is_own(self, name: str) -> bool:
        """A name that a stranger could register and point here is not."""
        if name in self._names or services.is_loopback(name):
            return True
        if self._is_loopback or not name:
            return False
        with contextlib.suppress(ValueError):
            return bool(ipaddress.ip_address(name))
        # A name without a dot is a neighbour's, as on a cluster or among containers.
        return "." not in name or name in _this_hosts_names()


def _host_name(text: str) -> str:
    try:
        return (urlsplit(text.strip() if "//" in text else f"//{text.strip()}").hostname or "").rstrip(".")
    except ValueError:
        return ""


@functools.cache
def _this_hosts_names() -> set[str]:
    name = socket.gethostname().lower()
    return {name, f"{name}.local", socket.getfqdn().lower()}
