"""Version 1 of the HTTP API. docs/api.md describes the routes."""

from __future__ import annotations

import hmac
import inspect
import os
from collections.abc import Awaitable, Callable
from typing import Annotated, TypeVar, get_args

import msgspec
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import FileResponse, Response
from starlette.routing import Route

from stepwatch.daemon import queries
from stepwatch.daemon.alerts import Alerts
from stepwatch.daemon.intake import Intake
from stepwatch.daemon.metrics import Metrics
from stepwatch.daemon.store import Store
from stepwatch.home import Home
from stepwatch.records import WIRE_VERSION, Count, Envelope, Phase, from_json, to_json
from stepwatch.summaries import Topic, Window

LARGEST_BODY = 64 * 2**20
Query = TypeVar("Query")


class StepsQuery(msgspec.Struct, forbid_unknown_fields=True):
    rank: Count = 0
    phase: Phase = "train"
    most: Annotated[int, msgspec.Meta(ge=1, le=100_000)] = 500


def create_app(
    home: Home,
    store: Store,
    intake: Intake,
    alerts: Alerts,
    metrics: Metrics,
    token: str,
    on_request: Callable[[], None],
    stop: Callable[[], None],
) -> Starlette:
    def status(request: Request) -> Response:
        return _json({"pid": os.getpid(), "version": WIRE_VERSION, "alerts_waiting": alerts.waiting()})

    async def envelopes(request: Request) -> Response:
        envelope = await _read_envelope(request)
        # What a process spooled is older than what it sends now.
        await run_in_threadpool(intake.drain_spool)
        return _json(await run_in_threadpool(intake.accept, envelope))

    def runs(request: Request) -> Response:
        intake.drain_spool()
        return _json(store.runs())

    def verdicts(request: Request) -> Response:
        intake.drain_spool()
        return _json(queries.verdicts(store))

    def known_run(request: Request) -> str:
        if not store.has_run(run := str(request.path_params["run"])):
            raise HTTPException(404, "no such run")
        return run

    def run(request: Request) -> Response:
        return _json(queries.run_detail(store, known_run(request)))

    def steps(request: Request) -> Response:
        query = _query(request, StepsQuery)
        return _json(store.steps(known_run(request), query.rank, query.phase, query.most))

    def series(request: Request) -> Response:
        topic: Topic = request.path_params["topic"]
        if topic not in get_args(Topic):
            raise HTTPException(404, f"no such topic; there are {', '.join(get_args(Topic))}")
        return _finite_json(store.series(known_run(request), topic, _query(request, Window)))

    def labels(request: Request) -> Response:
        return _finite_json(store.labels(known_run(request), _query(request, Window)))

    def incidents(request: Request) -> Response:
        intake.drain_spool()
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

    def exposition(request: Request) -> Response:
        body, content_type = metrics.render(request.headers.get("accept", ""))
        return Response(body, headers={"Content-Type": content_type})

    def shut_down(request: Request) -> Response:
        stop()
        return _json({})

    def route(method: str, path: str, handler: Callable[[Request], Response | Awaitable[Response]]) -> Route:
        async def endpoint(request: Request) -> Response:
            if not hmac.compare_digest(request.headers.get("authorization", "").encode(), f"Bearer {token}".encode()):
                raise HTTPException(401, "the token is missing or wrong; set STEPWATCH_TOKEN")
            on_request()
            try:
                response = await run_in_threadpool(handler, request)
                return await response if inspect.isawaitable(response) else response
            except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
                raise HTTPException(400, str(error)) from None

        return Route(path if path == "/metrics" else f"/api/v1{path}", endpoint, methods=[method])

    return Starlette(
        routes=[
            route("GET", "/status", status),
            route("POST", "/envelopes", envelopes),
            route("GET", "/runs", runs),
            route("GET", "/verdicts", verdicts),
            route("GET", "/runs/{run}", run),
            route("GET", "/runs/{run}/steps", steps),
            route("GET", "/runs/{run}/series/{topic}", series),
            route("GET", "/runs/{run}/labels", labels),
            route("GET", "/incidents", incidents),
            route("GET", "/incidents/{incident}", incident),
            route("PUT", "/incidents/{incident}/acknowledgement", acknowledgement),
            route("DELETE", "/incidents/{incident}/acknowledgement", acknowledgement),
            route("GET", "/incidents/{incident}/snapshot/{name}", snapshot),
            route("GET", "/metrics", exposition),
            route("POST", "/stop", shut_down),
        ]
    )


async def _read_envelope(request: Request) -> Envelope:
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > LARGEST_BODY:
            raise HTTPException(413, f"an envelope may hold at most {LARGEST_BODY} bytes")
    if request.headers.get("content-type") == "application/msgpack":
        envelope = msgspec.msgpack.decode(body, type=Envelope)
    else:
        envelope = from_json(bytes(body), Envelope)
    if envelope.version > WIRE_VERSION:
        raise HTTPException(400, f"format {envelope.version} is newer than this daemon; upgrade stepwatch here")
    return envelope


def _query(request: Request, kind: type[Query]) -> Query:
    return msgspec.convert(dict(request.query_params), kind, strict=False)


def _finite_json(record: object) -> Response:
    """For large records that hold no NaN or Inf to spell out."""
    return Response(msgspec.json.encode(record), media_type="application/json")


def _json(record: object) -> Response:
    return Response(to_json(record), media_type="application/json")
