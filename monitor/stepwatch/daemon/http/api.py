"""Version 1 of the HTTP API. docs/api.md describes the routes."""

from __future__ import annotations

import contextlib
import functools
import inspect
import logging
import os
import sqlite3
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from dataclasses import dataclass
from typing import TypeVar, get_args

import msgspec
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import FileResponse, PlainTextResponse, Response, StreamingResponse
from starlette.routing import Route

from stepwatch.client import NotFound
from stepwatch.daemon import comparison, queries
from stepwatch.daemon.alerts import Alerts
from stepwatch.daemon.alerts.memory_outbox import MemoryOutbox
from stepwatch.daemon.http import uploads
from stepwatch.daemon.http.auth import Authenticator
from stepwatch.daemon.http.ingest_queue import IngestQueue
from stepwatch.daemon.http.metrics import Metrics
from stepwatch.daemon.ingest.intake import Intake
from stepwatch.daemon.ingest.spool_reader import SpoolReader
from stepwatch.daemon.liveness import LivenessMonitor
from stepwatch.daemon.storage.store import Store
from stepwatch.daemon.upkeep import Upkeep
from stepwatch.errors import StepwatchError
from stepwatch.home import spool, stop_requests
from stepwatch.home.paths import Home
from stepwatch.schema import wire
from stepwatch.schema.records import WIRE_VERSION, Envelope, Receipt, to_json
from stepwatch.schema.summaries import StepsWanted, Topic, TrialsWanted, Window

CATCH_UP_SECONDS = 3
T = TypeVar("T")
Handler = Callable[[Request], Response | Awaitable[Response]]

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Parts:
    home: Home
    store: Store
    intake: Intake
    spool_reader: SpoolReader
    upkeep: Upkeep
    alerts: Alerts
    memory_outbox: MemoryOutbox
    liveness: LivenessMonitor
    metrics: Metrics

    def alerts_waiting(self) -> int:
        return self.alerts.waiting() + self.memory_outbox.waiting()


def create_app(
    parts: Parts, authenticator: Authenticator, on_request: Callable[[], None], stop: Callable[[], None]
) -> Starlette:
    home, store = parts.home, parts.store
    step_queue, incident_queue = IngestQueue("steps"), IngestQueue("incidents")

    async def on_store(work: Callable[[Request], T], request: Request) -> T:
        return await run_in_threadpool(store.repairing, lambda: work(request))

    async def health(request: Request) -> Response:
        return PlainTextResponse("ok")

    def status(request: Request) -> Response:
        counts = {"alerts_waiting": parts.alerts_waiting(), "dropped_deliveries": len(spool.dropped(home))}
        counts["damaged_databases"] = store.damaged_files()
        return _json({"pid": os.getpid(), "wire_version": WIRE_VERSION, **counts})

    async def envelopes(request: Request) -> Response:
        body = b"".join([chunk async for chunk in _body(request, wire.LARGEST_ENVELOPE)])
        is_msgpack = request.headers.get("content-type", "").startswith("application/msgpack")
        decode = wire.decode if is_msgpack else wire.decode_json
        # An incident does not queue behind other ranks' steps.
        queue = incident_queue if is_msgpack and wire.holds_incidents(body) else step_queue
        return _json(await queue.take(len(body), lambda: accept(decode(body))))

    def accept(envelope: Envelope) -> Receipt:
        return Receipt(parts.intake.accept(envelope).warnings, stop_requests.has_come(home, envelope.run))

    def catch_up() -> None:
        # What has been stored can be read even while the disk is full.
        with contextlib.suppress(sqlite3.OperationalError):
            parts.spool_reader.catch_up(CATCH_UP_SECONDS)

    def runs(request: Request) -> Response:
        catch_up()
        return _json(queries.runs(store))

    def verdicts(request: Request) -> Response:
        catch_up()
        found = queries.verdicts(store)
        return _msgpack(found) if _wants_msgpack(request) else _json(found)

    def known_run(request: Request) -> str:
        if not store.has_run(run := str(request.path_params["run"])):
            raise HTTPException(404, "no such run")
        return run

    def run(request: Request) -> Response:
        return _json(queries.run_detail(store, known_run(request)))

    def export(request: Request) -> Response:
        wanted = _parameters(request, StepsWanted) if request.query_params else None
        blocks = store.all_steps(known_run(request), wanted)
        lines = (to_json({"rank": rank, "steps": steps}) + b"\n" for rank, steps in blocks)
        return StreamingResponse(lines, media_type="application/x-ndjson")

    def trials(request: Request) -> Response:
        return _json(comparison.trials(store, known_run(request)))

    def diff(request: Request) -> Response:
        runs, wanted = (known_run(request), request.path_params["other"]), _parameters(request, TrialsWanted)
        return _json(comparison.difference(store, store.all_steps, *runs, wanted.first_trial, wanted.second_trial))

    def samples(request: Request) -> Response:
        blocks = queries.samples(store.all_steps(known_run(request), _parameters(request, StepsWanted)))
        lines = (b"".join(to_json(step) + b"\n" for step in block) for block in blocks)
        return StreamingResponse(lines, media_type="application/x-ndjson")

    def remove_run(request: Request) -> Response:
        parts.upkeep.remove_run(known_run(request))
        return _json({})

    def stop_run(request: Request) -> Response:
        run = store.run(known_run(request))
        if run is None or run.status != "running":
            raise HTTPException(409, "the run has ended already")
        stop_requests.put(home, run)
        return _json({})

    def tidy(request: Request) -> Response:
        return _json(parts.upkeep.tidy())

    def series(request: Request) -> Response:
        topic: Topic = request.path_params["topic"]
        if topic not in get_args(Topic):
            raise HTTPException(404, f"no such topic; there are {', '.join(get_args(Topic))}")
        found = store.table(known_run(request), topic, _parameters(request, Window))
        return _msgpack(found) if _wants_msgpack(request) else _finite_json(found)

    def labels(request: Request) -> Response:
        return _finite_json(store.labels(known_run(request), _parameters(request, Window)))

    def incidents(request: Request) -> Response:
        catch_up()
        return _json(store.incidents())

    def known_incident(request: Request) -> str:
        if not store.has_incident(incident := str(request.path_params["incident"])):
            raise HTTPException(404, "no such incident")
        return incident

    def incident(request: Request) -> Response:
        return _json(queries.incident_detail(home, store, known_incident(request)))

    def acknowledgement(request: Request) -> Response:
        store.acknowledge(known_incident(request), seen=request.method == "PUT")
        return _json({})

    def snapshot(request: Request) -> Response:
        name = request.path_params["name"]
        path = queries.snapshot_path(home, known_incident(request), name)
        if name not in queries.SNAPSHOT_FILES or not path.is_file():
            raise HTTPException(404, "no such snapshot file")
        return FileResponse(path)

    async def upload(request: Request) -> Response:
        name, incident = request.path_params["name"], await on_store(known_incident, request)
        await uploads.receive(home, incident, name, _body(request, uploads.largest(name)))
        return _json({})

    def exposition(request: Request) -> Response:
        body, content_type = parts.metrics.render(request.headers.get("accept", ""))
        return Response(body, headers={"Content-Type": content_type})

    def shut_down(request: Request) -> Response:
        stop()
        return _json({})

    def route(method: str, path: str, handler: Handler) -> Route:
        is_async = inspect.iscoroutinefunction(handler)

        async def endpoint(request: Request) -> Response:
            authenticator.check(request.headers)
            on_request()
            with _as_status():
                response = handler(request) if is_async else await on_store(handler, request)
                return await response if inspect.isawaitable(response) else response

        return Route(path if path == "/metrics" else f"/api/v1{path}", endpoint, methods=[method])

    app = Starlette(
        routes=[
            route("POST", "/envelopes", envelopes),
            route("GET", "/status", status),
            route("GET", "/runs", runs),
            route("GET", "/verdicts", verdicts),
            route("GET", "/runs/{run}", run),
            route("DELETE", "/runs/{run}", remove_run),
            route("POST", "/runs/{run}/stop", stop_run),
            route("GET", "/runs/{run}/export", export),
            route("GET", "/runs/{run}/series/{topic}", series),
            route("GET", "/runs/{run}/samples", samples),
            route("GET", "/runs/{run}/trials", trials),
            route("GET", "/runs/{run}/diff/{other}", diff),
            route("GET", "/runs/{run}/labels", labels),
            route("GET", "/incidents", incidents),
            route("GET", "/incidents/{incident}", incident),
            route("PUT", "/incidents/{incident}/acknowledgement", acknowledgement),
            route("DELETE", "/incidents/{incident}/acknowledgement", acknowledgement),
            route("GET", "/incidents/{incident}/snapshot/{name}", snapshot),
            route("PUT", "/incidents/{incident}/snapshot/{name}", upload),
            route("POST", "/tidy", tidy),
            route("POST", "/stop", shut_down),
            route("GET", "/metrics", exposition),
            Route("/healthz", health),
        ]
    )
    # Its redirects would repeat whatever Host a stranger sends.
    app.router.redirect_slashes = False
    return app


@contextlib.contextmanager
def _as_status() -> Iterator[None]:
    try:
        yield
    except wire.BadEnvelope as error:
        raise HTTPException(400, str(error)[:300]) from None
    except NotFound as error:
        raise HTTPException(404, str(error)[:300]) from None
    except ClientDisconnect:
        raise HTTPException(400, "the body was cut short") from None
    except wire.NewerEnvelope as error:
        raise HTTPException(409, str(error)) from None
    except (sqlite3.DatabaseError, OSError, StepwatchError) as error:
        _log_once_a_minute(cause := getattr(error, "strerror", None) or str(error), int(time.monotonic() / 60))
        raise HTTPException(503, cause) from None


@functools.lru_cache(maxsize=8)
def _log_once_a_minute(cause: str, minute: int) -> None:
    log.error("requests are being turned away (%s)", cause)


async def _body(request: Request, largest: int) -> AsyncIterator[bytes]:
    too_large = HTTPException(413, f"this body may hold at most {largest >> 20} MiB")
    if int(request.headers.get("content-length", 0)) > largest:
        raise too_large
    async for chunk in request.stream():
        if (largest := largest - len(chunk)) < 0:
            raise too_large
        yield chunk


def _parameters(request: Request, kind: type[T]) -> T:
    try:
        return msgspec.convert(dict(request.query_params), kind, strict=False)
    except msgspec.ValidationError as error:
        raise HTTPException(400, str(error)[:300]) from None


def _wants_msgpack(request: Request) -> bool:
    return request.headers.get("accept") == "application/msgpack"


def _msgpack(record: object) -> Response:
    return Response(msgspec.msgpack.encode(record), media_type="application/msgpack")


def _finite_json(record: object) -> Response:
    """For large records that hold no NaN or Inf to spell out."""
    return Response(msgspec.json.encode(record), media_type="application/json")


def _json(record: object) -> Response:
    return Response(to_json(record), media_type="application/json")
