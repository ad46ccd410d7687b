"""/metrics of a real daemon, read by the client library's parser, by promtool and by a real Prometheus server."""

import json
import math
import re
import socket
import subprocess
import time
import urllib.request
from pathlib import Path
from urllib.parse import urlencode

import msgspec
import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from stepwatch.daemon.http import metrics
from stepwatch.home import spool
from stepwatch.schema.records import Memory, Step, new_id
from stepwatch.schema.vitals import Checkup, Gpu, Machine, Usage, Vitals
from support.alerting import a_run, an_envelope, an_incident, configure
from support.receiver import Reply
from support.workspace import wait_for

ROOT = Path(__file__).parents[2]
PROMETHEUS, GRAFANA = ROOT / "docker" / "prometheus", ROOT / "docker" / "grafana"
NAME = re.compile(r"\bstepwatch_[a-z_]+")
GPU = Gpu(
    uuid="GPU-1",
    index=0,
    name="H100",
    memory_used=6,
    memory_total=8,
    utilisation=0.9,
    celsius=70,
    watts=300,
    watts_limit=700,
    throttled=[],
    ecc_corrected=0,
    ecc_uncorrected=0,
)


def get(url, token=None):
    request = urllib.request.Request(url, headers={"Authorization": f"Bearer {token}"} if token else {})
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=30) as response:
        return response.read().decode()


class Scrape:
    def __init__(self, client):
        self.text = get(f"{client.url}/metrics", client.token)
        self.samples = [sample for family in text_string_to_metric_families(self.text) for sample in family.samples]

    def values(self, metric, **labels):
        return [s.value for s in self.samples if s.name == f"stepwatch_{metric}" and labels.items() <= s.labels.items()]


def a_step(number, **fields):
    usual = {"sequence": number, "step": number, "epoch": 1, "phase": "train", "time": time.time(), "seconds": 0.5}
    return Step(**usual | {"loss": 1 / number} | fields)


def vitals(*gpus):
    now = time.time()
    sizes = {"memory_used": 1, "memory_total": 4, "shared_memory_used": 1, "shared_memory_total": 2}
    machine = Machine(host="node7", time=now, cores=8, cpu=0.5, gpus=list(gpus), **sizes)
    usage = Usage(cores=1.5, memory=100, memory_limit=400, disk_free=10**12)
    checkup = Checkup(time=now, activity="training", usage=usage, machine=machine, gpus=[gpu.uuid for gpu in gpus])
    return Vitals(pid=1, time=now, checkup=checkup)


def test_a_run_is_shown_while_it_lasts_and_its_fault_a_while_longer(workspace):
    client, run = workspace.client(), a_run(name='a "b"\n\\ 汉' + "x" * 200, owner="ada")
    spool.expire(spool.put_snapshot(workspace.home, new_id()))
    scrape = Scrape(client)
    assert (scrape.values("incidents_total", rule="killed"), scrape.values("dropped_deliveries")) == ([0], [1])
    steps = [a_step(1), a_step(2, loss=math.nan), a_step(3, loss=0.25), a_step(4, step=3, phase="eval", loss=9)]
    fault, warning = an_incident(run, rule="crash"), an_incident(run, rule="divergence", severity="warning")
    sent = an_envelope(run, fault, warning, steps=steps)
    client.deliver(sent)
    client.deliver(sent)
    scrape = Scrape(client)
    assert scrape.values("run_loss", run=run.id, owner="ada", name=run.name[:64]) == [0.25]
    counts = ("run_step", "run_nonfinite_steps_total", "steps_received_total", "runs_active")
    assert [scrape.values(name) for name in counts] == [[3], [1], [4], [1]]
    assert scrape.values("incidents_total", rule="crash") == [1]
    assert scrape.values("run_incident_timestamp_seconds") == [warning.time, fault.time]
    assert scrape.values("run_gradient_norm") == scrape.values("run_memory_bytes") == []

    client.deliver(an_envelope(msgspec.structs.replace(run, status="failed", ended=time.time())))
    left = [(sample.name, sample.labels["rule"]) for sample in Scrape(client).samples if "run" in sample.labels]
    assert left == [("stepwatch_run_incident_timestamp_seconds", "crash")]
    client.acknowledge(fault.id)
    old = a_run(status="failed", ended=time.time() - 2 * metrics.LINGER_SECONDS)
    client.deliver(an_envelope(old, an_incident(old)))
    assert [sample for sample in Scrape(client).samples if "run" in sample.labels] == []


def test_users_cannot_make_series_without_end(workspace):
    client = workspace.client()
    logged = {f"{'x' * 70 * (n % 2)}metric {n}": n for n in range(100)}
    for _ in range(metrics.MOST_RUNS + 5):
        run = a_run()
        client.deliver(an_envelope(run, an_incident(run, rule=new_id()), steps=[a_step(1, metrics=logged)]))
    scrape = Scrape(client)
    assert (len(scrape.values("run_step")), scrape.values("runs_omitted")) == (metrics.MOST_RUNS, [5])
    assert 0 < len(scrape.values("run_logged")) <= metrics.MOST_RUNS * metrics.MOST_LOGGED_METRICS
    assert scrape.values("incidents_total", rule="other", severity="fault") == [metrics.MOST_RUNS + 5]
    assert len(scrape.values("run_incident_timestamp_seconds")) == metrics.MOST_RUNS + 5
    series = [(sample.name, *sample.labels.items()) for sample in scrape.samples]
    assert len(series) == len(set(series))


def test_a_reading_that_cannot_be_had_is_absent_and_ranks_add_up(workspace):
    client, run = workspace.client(), a_run()
    for rank in (1, 0, 2):
        mute = Gpu(uuid="GPU-2", index=1, lost=True)
        client.deliver(an_envelope(run, rank=rank, steps=[a_step(1, seconds=rank + 1)], vitals=vitals(GPU, mute)))
    scrape = Scrape(client)
    assert scrape.values("gpu_temperature_celsius", host="node7") == [70]
    assert (scrape.values("gpu_lost", host="node7"), scrape.values("gpu_throttled", host="node7")) == ([0, 1], [0])
    names = ("run_ranks", "run_memory_bytes", "run_memory_limit_ratio", "run_step_duration_seconds")
    assert [scrape.values(name) for name in names] == [[3], [300], [0.25], [1]]


def test_the_rules_pass_their_own_tests(program):
    done = subprocess.run([program("promtool"), "test", "rules", PROMETHEUS / "alerts.test.yml"], capture_output=True)
    assert done.returncode == 0, done.stdout + done.stderr
    rules, tests = ((PROMETHEUS / name).read_text() for name in ("alerts.yml", "alerts.test.yml"))
    assert set(re.findall(r"alert: (\w+)", rules)) == set(re.findall(r"alertname: (\w+)", tests))


@pytest.fixture
def prometheus(program, workspace):
    """A server with the shipped configuration, scraping the workspace's daemon. Gives a function that queries it."""
    client, configuration = workspace.client(), yaml.safe_load((PROMETHEUS / "prometheus.yml").read_text())
    configuration["global"] = {"scrape_interval": "1s", "evaluation_interval": "1s"}
    configuration["rule_files"] = [str(PROMETHEUS / name) for name in configuration["rule_files"]]
    (job,) = configuration["scrape_configs"]
    job["authorization"]["credentials_file"] = str(workspace.write("token", client.token))
    job["static_configs"][0]["targets"] = [client.url.removeprefix("http://")]
    path = workspace.write("prometheus.yml", yaml.safe_dump(configuration))
    subprocess.run([program("promtool"), "check", "config", path], check=True)
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    command = [program("prometheus"), f"--config.file={path}", f"--web.listen-address={address}", "--log.level=warn"]
    server = workspace.adopt(subprocess.Popen([*command, f"--storage.tsdb.path={workspace.folder / 'series'}"]))

    def is_ready():
        assert server.poll() is None
        try:
            return get(f"http://{address}/-/ready")
        except OSError:
            return False

    wait_for(is_ready)

    def ask(query):
        return json.loads(get(f"http://{address}/api/v1/query?{urlencode({'query': query})}"))["data"]["result"]

    return ask


def dashboard_queries():
    dashboard = json.loads((GRAFANA / "dashboards" / "stepwatch.json").read_text())
    queries = [target["expr"] for panel in dashboard["panels"] for target in panel.get("targets", [])]
    for variable in dashboard["templating"]["list"]:
        if found := re.fullmatch(r"label_values\((.+), (\w+)\)", variable["query"]):
            queries = [query.replace(f"${variable['name']}", variable["allValue"]) for query in queries]
            queries.append(f"count by ({found[2]}) ({found[1]}) unless count by ({found[2]}) (vector(0))")
    return [query.replace("$__rate_interval", "1m") for query in queries]


def test_prometheus_scrapes_the_daemon_and_every_shipped_query_finds_data(program, workspace, receiver, prometheus):
    client, run, process = workspace.client(), a_run(owner="ada", project="seg"), new_id()
    receiver.usual = Reply(503)
    configure(workspace.home, lab={"url": receiver.url})
    wait_for(lambda: prometheus('stepwatch_alert_posts_total{destination="lab"}'))
    readings = {"gradient_norm": 2, "learning_rate": 0.1, "data_seconds": 0.1, "memory": Memory(gpu_allocated=5)}
    step = a_step(1, metrics={"dice": 0.8}, **readings)
    incidents = an_incident(run), an_incident(run, rule="divergence", severity="warning")
    client.deliver(an_envelope(run, *incidents, process=process, steps=[step]))

    for query in [*dashboard_queries(), 'ALERTS{alertname="StepwatchRunFault", alertstate="firing", owner="ada"}']:
        # The heartbeat keeps the made-up run alive.
        heartbeat = an_envelope(run, process=process, vitals=vitals(GPU))
        wait_for(lambda query=query, heartbeat=heartbeat: client.deliver(heartbeat) and prometheus(query))

    scrape = Scrape(client)
    assert "s3cr3t" not in scrape.text
    lint = subprocess.run([program("promtool"), "check", "metrics"], input=scrape.text.encode(), capture_output=True)
    assert lint.returncode == 0, lint.stderr
    exported = {sample.name for sample in scrape.samples}
    assert set(NAME.findall(" ".join([*dashboard_queries(), (PROMETHEUS / "alerts.yml").read_text()]))) <= exported
    page = (ROOT / "docs" / "prometheus.md").read_text(encoding="utf-8")
    table = page.partition("## Metrics")[2].partition("\n## ")[0]
    first_cells = " ".join(re.findall(r"^\|(.*?)\|", table, re.M))
    assert {f"stepwatch_{name}" for name in re.findall(r"`(\w+)`", first_cells)} == exported
