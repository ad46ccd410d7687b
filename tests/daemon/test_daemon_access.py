"""What the daemon refuses, and what it never stores."""

import http.client
import json
import subprocess
from contextlib import closing
from urllib.parse import urlsplit

import msgspec
import pytest
from starlette.exceptions import HTTPException

from stepwatch import StepwatchError
from stepwatch.client import Client, NotFound, Refused
from stepwatch.daemon.http.auth import Authenticator
from stepwatch.home.snapshots import parse_manifest
from stepwatch.schema import wire
from stepwatch.schema.records import Manifest, SavedBatch, to_json
from support.records import envelope
from support.workspace import wait_for

RUN = {"id": "abcdef", "name": "", "host": "", "started": 1}
STEP = {"sequence": 1, "step": 1, "phase": "train", "time": 1, "seconds": 1}


def ask(client, method, path, body=None, **headers):
    headers = {"Authorization": f"Bearer {client.token}"} | {key.replace("_", "-"): v for key, v in headers.items()}
    with closing(http.client.HTTPConnection(urlsplit(client.url).netloc, timeout=60)) as connection:
        connection.request(method, path, body, headers)
        response = connection.getresponse()
        return response.status, response.read().decode()


@pytest.mark.parametrize(
    "route",
    [
        *("GET /metrics", "GET /api/v1/status", "GET /api/v1/runs", "GET /api/v1/incidents", "POST /api/v1/stop"),
        *(
            "POST /api/v1/envelopes",
            "POST /api/v1/tidy",
            "DELETE /api/v1/runs/abcdef",
            "GET /api/v1/runs/abcdef/export",
        ),
        *("GET /api/v1/incidents/abcdef/snapshot/snapshot.json", "PUT /api/v1/incidents/abcdef/snapshot/snapshot.json"),
    ],
)
def test_a_route_needs_the_token_the_right_name_and_no_origin(shared_daemon, route):
    for header, status in (({"Authorization": ""}, 401), ({"Authorization": "Bearer é"}, 401)):
        assert ask(shared_daemon, *route.split(), **header)[0] == status
    for header in ({"Origin": "https://page.example"}, {"Origin": "null"}, {"Host": "rebound.example"}):
        assert ask(shared_daemon, *route.split(), **header)[0] == 403


def test_the_health_check_needs_no_token_and_tells_nothing(shared_daemon):
    assert ask(shared_daemon, "GET", "/healthz", Authorization="") == (200, "ok")


@pytest.mark.parametrize(
    ("address", "host", "is_let_in"),
    [
        *[("127.0.0.1", host, True) for host in ("localhost:9", "[::1]:9", "LOCALHOST.", "alias.example:443")],
        *[("127.0.0.1", host, False) for host in ("daemon", "localhost.page.example", "", "[")],
        *[("0.0.0.0", host, True) for host in ("daemon:8470", "192.0.2.7:8470", "alias.example")],
        *[("0.0.0.0", host, False) for host in ("page.example", "127.0.0.1.page.example", "")],
    ],
)
def test_the_names_that_the_daemon_answers_to(monkeypatch, address, host, is_let_in):
    monkeypatch.setenv("STEPWATCH_ALLOWED_HOSTS", "other.example, alias.example")
    monkeypatch.setattr("socket.getfqdn", lambda: "here.example")
    try:
        Authenticator("t", address).check({"authorization": "Bearer t", "host": host})
    except HTTPException as refusal:
        assert (refusal.status_code, is_let_in) == (403, False)
    else:
        assert is_let_in


def test_any_address_but_loopback_needs_a_token(workspace):
    done = workspace.stepwatch("daemon", "--host", "0.0.0.0", env={"STEPWATCH_TOKEN": " "})
    assert (done.returncode, done.stderr.count("\n"), "set STEPWATCH_TOKEN" in done.stderr) == (1, 1, True)
    workspace.start("daemon", "--host", "0.0.0.0", env={"STEPWATCH_TOKEN": "chosen\n"}, stderr=subprocess.DEVNULL)
    url = Client.wait(workspace.home, 60).url
    assert Client(url, "chosen").runs() == []
    with pytest.raises(StepwatchError, match="401"):
        Client(url).runs()


@pytest.mark.parametrize(
    ("body", "status", "words"),
    [
        (b"{", 400, "truncated"),
        (b'{"x":' + b"[" * 1_000_000, 400, "nested too deeply"),
        ({"run": RUN | {"id": "../../x"}}, 400, "run.id"),
        ({"run": RUN | {"name": "n" * 5000}}, 400, "run.name"),
        ({"run": RUN | {"started": "nan"}}, 400, "run.started"),
        ({"run": RUN | {"exit_code": 10**30}}, 400, "range"),
        ({"steps": [STEP | {"metrics": {"m" * 5000: 1}}]}, 400, "metrics"),
        ({"snapshots": {"../x": "y"}}, 400, "snapshots"),
        ({"incidents": msgspec.to_builtins(envelope(faults=1).incidents)}, 400, "another run"),
        ({"version": 2, "run": "of another shape"}, 409, "format 2 is newer"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_envelope_is_refused_with_its_cause(shared_daemon, body, status, words):
    body = body if isinstance(body, bytes) else json.dumps({"run": RUN, "process": "abcdef"} | body)
    answer = ask(shared_daemon, "POST", "/api/v1/envelopes", body)
    assert (answer[0], words in answer[1]) == (status, True), answer


def test_a_body_that_is_too_large_is_refused_before_it_is_sent(shared_daemon):
    length = str(wire.LARGEST_ENVELOPE + 1)
    assert ask(shared_daemon, "POST", "/api/v1/envelopes", Content_Length=length)[0] == 413


def test_a_client_chooses_no_path_to_read_write_or_delete(workspace):
    client, sent, precious = workspace.client(), envelope(faults=1), workspace.write("kept/snapshot.json", "mine")
    (fault,) = sent.incidents
    fault.snapshot = str(precious.parent)
    client.deliver(sent)
    with pytest.raises(NotFound):
        client.snapshot_file(fault.id, "snapshot.json")
    for incident, name in ((fault.id, "..%2F..%2Fstepwatch.db"), (fault.id, "..%5Cx"), ("..", "snapshot.json")):
        for method in ("GET", "PUT"):
            assert ask(client, method, f"/api/v1/incidents/{incident}/snapshot/{name}")[0] == 404
    assert ask(client, "DELETE", "/api/v1/runs/..")[0] == 404
    client.remove_run(sent.run.id)
    assert (precious.read_text(), list(workspace.home.snapshots.iterdir())) == ("mine", [])


def test_an_upload_is_checked_and_replaces_nothing(shared_daemon, tmp_path):
    sent = envelope(faults=2)
    (fault, other), file = sent.incidents, tmp_path / "snapshot.json"
    shared_daemon.deliver(sent)

    def upload(incident, size):
        saved = SavedBatch(content=None, size=size)
        file.write_bytes(to_json(Manifest(incident=incident, from_loader=True, batch=saved, weights="before-update")))
        shared_daemon.upload(fault.id, file)

    with pytest.raises(Refused, match="another incident"):
        upload(other, 1)
    upload(fault, 2)
    upload(fault, 3)
    stored = parse_manifest(shared_daemon.snapshot_file(fault.id, file.name))
    assert (stored.batch.size, stored.weights) == (2, "left-out")


def test_a_real_runs_batch_reaches_a_daemon_with_another_home(watch, daemon, tmp_path):
    from support.watching import classification, fit, loader_of, network

    features, labels = classification()
    features[50] = float("nan")
    fault = watch(lambda: fit(network(), loader_of(features, labels))).fault
    wait_for(lambda: len(daemon.incident(fault.id).snapshot_files) == 3)
    own = tmp_path / "home" / "snapshots" / fault.id / "batch.safetensors"
    assert daemon.snapshot_file(fault.id, own.name) == own.read_bytes()


def test_a_secret_argument_reaches_the_script_and_no_file(workspace):
    script = workspace.write("train.py", "import sys; print(sys.argv[2])")
    done = workspace.stepwatch("run", script, "--hf-token", "hunter2hunter2", env={"COPY": "x hunter2hunter2"})
    assert (done.stdout, done.stderr) == ("hunter2hunter2\n", "")
    (run,) = workspace.client().runs()
    workspace.stop_daemon()
    assert not any(b"hunter2" in path.read_bytes() for path in workspace.home.root.rglob("*") if path.is_file())
    launch = workspace.home.launch(run.id)
    assert (launch.command[-2:], launch.redacted) == (["--hf-token", "REDACTED"], True)
