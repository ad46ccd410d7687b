"""Where alerts go: alerts.toml, the daemon's own webhook, and each run's."""

from __future__ import annotations

import base64
import contextlib
import difflib
import hashlib
import os
import re
import secrets
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import urlsplit

from stepwatch.daemon.alerts.messages import Alert
from stepwatch.daemon.alerts.protocols import SERVICES, PostResult, Service, recognise, signing_key
from stepwatch.daemon.alerts.transport import host_of
from stepwatch.errors import StepwatchError
from stepwatch.home.paths import Home, write_private
from stepwatch.schema.records import Incident, Run
from stepwatch.settings import check_url, read_toml
from stepwatch.transport import services

FILE = "alerts.toml"
SECRET_FILE = "alerts.secret"
WEBHOOK_VARIABLE = "STEPWATCH_DAEMON_WEBHOOK"
PUBLIC_URL_VARIABLE = "STEPWATCH_PUBLIC_URL"
UNNAMED = "url:"
"""Begins the key of a destination that was given as a bare URL. No name can."""

_NAME = re.compile(r"\w[\w .-]{0,39}")
_FILTERS = ("owner", "project", "severity")
_making_secret = threading.Lock()


@dataclass(frozen=True)
class Destination:
    url: str = field(repr=False)
    service: Service
    name: str | None = None
    secret: str | None = field(default=None, repr=False)
    filters: Mapping[str, list[str]] = field(default_factory=dict)

    @property
    def key(self) -> str:
        """What waiting alerts are filed under. They follow a named destination when its URL is corrected."""
        return self.name or UNNAMED + hashlib.sha256(self.url.encode(errors="replace")).hexdigest()[:16]

    def __str__(self) -> str:
        return f"{self.name or 'webhook'} ({self.service.name} at {host_of(self.url)})"

    def wants(self, run: Run, incident: Incident) -> bool:
        values = {"owner": run.owner, "project": run.project, "severity": incident.severity}
        return all(
            (values[name] or "").casefold() in map(str.casefold, accepted) for name, accepted in self.filters.items()
        )

    def deliver(self, home: Home, alerts: Sequence[Alert]) -> PostResult:
        secret = self.secret or (home_secret(home) if self.service.name == "generic" else None)
        return self.service.deliver(self.url, secret, alerts)


@dataclass(frozen=True)
class Configuration:
    destinations: list[Destination] = field(default_factory=list)
    public_url: str | None = None
    problems: list[str] = field(default_factory=list)
    """What could not be used. The rest still is."""

    @property
    def named(self) -> dict[str, Destination]:
        """Those from the file."""
        return {destination.name: destination for destination in self.destinations if destination.name}

    def unnamed(self, url: str) -> Destination:
        """A bare URL. If it is also in the file, it takes its service and secret from there."""
        known = next((destination for destination in self.destinations if destination.url == url), None)
        return Destination(url, known.service, secret=known.secret) if known else Destination(url, recognise(url))

    def recipients(self, run: Run, incident: Incident, webhook: str | None) -> list[Destination]:
        """Those who want an incident, and the run's own `webhook`. No URL gets it twice."""
        chosen = [destination for destination in self.destinations if destination.wants(run, incident)]
        return _one_for_each_url([*chosen, self.unnamed(webhook)] if webhook else chosen)

    def link(self, home: Home, incident: str) -> str | None:
        if self.public_url:
            return f"{self.public_url}/incident?id={incident}"
        return services.incident_link(home, incident)


def load(home: Home, webhook: str | None = None, previous: Configuration | None = None) -> Configuration:
    """Read the file and the environment. While there is a problem, what `previous` held stays in use."""
    path, problems = home.root / FILE, list[str]()

    @contextlib.contextmanager
    def noted() -> Iterator[None]:
        try:
            yield
        except StepwatchError as error:
            problems.append(str(error))

    content: dict[str, object] = {}
    with noted():
        content = read_toml(path)
    with noted():
        _check_layout(content, path)
    tables = content.get("destinations")
    named = {}
    for name, table in tables.items() if isinstance(tables, dict) else ():
        with noted():
            named[name] = _destination(name, table, path)
    public_url = None
    with noted():
        if text := os.environ.get(PUBLIC_URL_VARIABLE):
            public_url = _public_url(text, PUBLIC_URL_VARIABLE)
        elif "public_url" in content:
            public_url = _public_url(content["public_url"], f"{path}: public_url")
    if problems and previous:
        named = previous.named | named
        public_url = public_url or previous.public_url
    destinations = list(named.values())
    with noted():
        if url := webhook or os.environ.get(WEBHOOK_VARIABLE, "").strip():
            destinations.append(Configuration(destinations).unnamed(check_url(url, WEBHOOK_VARIABLE)))
    return Configuration(destinations, public_url, problems)


def home_secret(home: Home) -> str | None:
    """Signs for the generic destinations that have no secret of their own. It is made at first use."""
    path = home.root / SECRET_FILE
    try:
        with _making_secret:
            if not path.exists():
                write_private(path, b"whsec_" + base64.b64encode(secrets.token_bytes(32)) + b"\n")
        secret = path.read_text(encoding="utf-8-sig").strip()
        return secret if signing_key(secret) else None
    except (OSError, ValueError):
        # An alert without a signature is better than none.
        return None


def is_exposed(home: Home) -> bool:
    """Whether other users of the machine can read alerts.toml."""
    try:
        folder, file = home.root.stat().st_mode, (home.root / FILE).stat().st_mode
    except OSError:
        return False
    return os.name == "posix" and bool((folder & 0o010 and file & 0o040) or (folder & 0o001 and file & 0o004))


def _one_for_each_url(destinations: Iterable[Destination]) -> list[Destination]:
    first: dict[str, Destination] = {}
    for destination in destinations:
        first.setdefault(destination.url, destination)
    return list(first.values())


# No message below repeats a value: a URL or a secret may have been pasted anywhere.
def _check_layout(content: Mapping[str, object], path: Path) -> None:
    for key, value in content.items():
        if key != "public_url" and not (key == "destinations" and isinstance(value, dict)):
            raise StepwatchError(
                f"{path}: {_shown(key)} is out of place; the file holds a public_url, and then destinations that each"
                " begin with a line such as [destinations.lab]"
            )


def _destination(name: str, table: object, path: Path) -> Destination:
    if not _NAME.fullmatch(name):
        raise StepwatchError(f"{path}: a destination's name may have up to 40 letters, digits, dots and dashes")
    if not isinstance(table, dict):
        raise StepwatchError(f'{path}: write [destinations.NAME] on one line, and url = "..." below it')
    where = f"{path}: destination {name}"
    if "public_url" in table:
        raise StepwatchError(f"{path}: public_url must stand above the first destination")
    _check_keys(table, ("url", "service", "secret", *_FILTERS), where)
    if "url" not in table:
        raise StepwatchError(f"{where} has no url")
    url = check_url(_text(table["url"], f"{where}: url"), f"{where}: url")
    service = recognise(url)
    if "service" in table:
        service = SERVICES[_choice(_text(table["service"], f"{where}: service"), list(SERVICES), f"{where}: service")]
    secret = _secret(table["secret"], service, f"{where}: secret") if "secret" in table else None
    filters = {key: _texts(table[key], f"{where}: {key}") for key in _FILTERS if key in table}
    for severity in filters.get("severity", []):
        _choice(severity, ["fault", "warning"], f"{where}: severity")
    return Destination(url, service, name, secret, filters)


def _secret(value: object, service: Service, where: str) -> str:
    secret = _text(value, where)
    if not service.signs:
        raise StepwatchError(f"{where} is of no use, since {service.name} does not check signatures")
    if service.name != "generic":
        return secret
    with contextlib.suppress(ValueError):
        if len(signing_key(secret)) >= 16:
            return secret
    raise StepwatchError(f"{where} must be whsec_ and 16 or more bytes in base64; leave it out to use {SECRET_FILE}")


def _public_url(value: object, where: str) -> str:
    url = check_url(_text(value, where), where).rstrip("/")
    is_webhook = recognise(url).name != "generic"
    if is_webhook or "@" in urlsplit(url).netloc or re.search(r"[?#<>|`]", url) or len(url.encode()) > 200:
        raise StepwatchError(f"{where} goes into every message: give the dashboard's address, with no token or query")
    return url


def _check_keys(table: Mapping[str, object], known: Sequence[str], where: str) -> None:
    for key in table:
        if key not in known:
            close = difflib.get_close_matches(key.lower(), known, n=1)
            advice = f"did you mean {close[0]}?" if close else f"choose from {', '.join(known)}"
            raise StepwatchError(f"{where}: {_shown(key)} is not a setting; {advice}")


def _shown(key: str) -> str:
    return key if re.fullmatch(r"[\w-]{1,16}", key) else "one of the keys"


def _text(value: object, where: str) -> str:
    if not isinstance(value, str) or not value.strip():
        raise StepwatchError(f"{where} must be some text in quotes")
    return value.strip()


def _texts(value: object, where: str) -> list[str]:
    if value == []:
        raise StepwatchError(f"{where} is empty, so nothing would match; leave it out to match everything")
    return [_text(item, where) for item in (value if isinstance(value, list) else [value])]


def _choice(text: str, choices: Sequence[str], where: str) -> str:
    if text.lower() not in choices:
        raise StepwatchError(f"{where} must be one of {', '.join(choices)}")
    return text.lower()
