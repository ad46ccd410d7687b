"""Thinning, the quotas, `stepwatch prune` and `stepwatch export`."""

import csv
import json
import math
import os
import random
import sqlite3
import time
from contextlib import closing

import pytest

from stepwatch import StepwatchError
from stepwatch.cleanup import tidying
from stepwatch.daemon.storage import retention
from stepwatch.daemon.storage.store import Store
from stepwatch.home import identity, spool
from stepwatch.home.paths import Launch, write_private
from stepwatch.home.snapshots import read_manifest
from stepwatch.schema.records import Envelope, Manifest, SavedBatch, Stats, new_id, to_json
from stepwatch.schema.summaries import Window
from stepwatch.settings import Limits, load_limits
from stepwatch.watchdog.status_dir import Status, StatusDir
from support.records import a_fault, a_run, a_step, envelope, stored_steps

LENGTH, FAULT_AT = 90_000, 40_000
ODD_LOSSES = {1234: 1e6, 20_000: -5.0, 25_000: math.nan}


@pytest.mark.parametrize("share", [0.5, 0])
def test_thinning_keeps_extremes_the_end_and_the_steps_around_an_incident(workspace, share):
    run, chance, path = a_run(), random.Random(0), workspace.home.prepare().database
    steps = [a_step(n, loss=ODD_LOSSES.get(n, chance.random()), seconds=chance.random()) for n in range(1, LENGTH + 1)]
    whole = Envelope(run=run, process=new_id(), steps=steps, incidents=[a_fault(run, step=FAULT_AT)])
    with closing(Store(path)) as store:
        store.add(whole)
        store.checkpoint(shrink=True)
        before, chart = path.stat().st_size, store.series(run.id, "curves", Window(most=10))
        assert retention.tidy(store, before) and len(stored_steps(store, run)) == LENGTH
        assert retention.tidy(store, share * before) == bool(share)
        assert path.stat().st_size < 0.55 * before
        store.add(whole)
        kept = {number for _, number in stored_steps(store, run)}
        assert len(kept) < LENGTH / 2
        assert kept >= {*ODD_LOSSES, *range(FAULT_AT - 500, FAULT_AT + 501), *range(LENGTH - 1000, LENGTH + 1)}
        assert store.series(run.id, "curves", Window(most=10)) == chart
        assert store.series(run.id, "curves", Window(first=FAULT_AT - 100, last=FAULT_AT + 100)).width == 1
        old = store.series(run.id, "curves", Window(first=1200, last=1300))
        assert (old.width, max(s.values["loss"].max for s in old.stretches)) == (64 if share else 512, 1e6)
        assert sum(s.values["loss"].count for s in old.stretches) == old.stretches[-1].last - old.stretches[0].first + 1


def save_snapshot(home, incident, age=0):
    folder = home.snapshots / incident.id
    folder.mkdir()
    manifest = Manifest(incident=incident, from_loader=True, batch=SavedBatch(content=None), weights="before-update")
    (folder / "snapshot.json").write_bytes(to_json(manifest))
    (folder / "batch.safetensors").write_bytes(bytes(100_000))
    if incident.severity == "fault":
        (folder / "state.safetensors").write_bytes(bytes(900_000))
    os.utime(folder, (0, time.time() - age))
    return folder


@pytest.mark.parametrize(
    ("quota", "files_left"), [(4, [3, 3, 3, 2]), (2.5, [2, 3, 3, 2]), (1.25, [0, 2, 3, 2]), (0.01, [0, 0, 3, 2])]
)
def test_over_the_quota_old_weights_go_first_and_the_newest_fault_never(workspace, quota, files_left):
    home, run = workspace.home.prepare(), a_run()
    incidents = [a_fault(run), a_fault(run), a_fault(run), a_fault(run, severity="warning")]
    folders = [save_snapshot(home, incident, age=100 - 10 * n) for n, incident in enumerate(incidents)]
    tidying.tidy_files(home, Limits(snapshots_mb=quota))
    assert [len(list(folder.glob("*"))) for folder in folders] == files_left
    for folder in filter(os.path.exists, folders[:3]):
        assert (read_manifest(folder).weights != "left-out") == (folder / "state.safetensors").exists()


def test_logs_launch_files_and_litter_are_bounded(workspace, monkeypatch):
    monkeypatch.setattr(tidying, "MOST_LAUNCHES", 2)
    home = workspace.home.prepare()
    log, waiting = home.service_file("daemon", "log"), spool.put(home, envelope(faults=1))
    log.write_bytes(b"an old line\n" * 10**6 + b"the last line\n")
    runs = [a_run() for _ in range(5)]
    for run in runs:
        home.save_launch(run.id, Launch(command=None, directory="", environment={}))
    unneeded, with_snapshot, live, *latest = (home.launches / f"{run.id}.json" for run in runs)
    save_snapshot(home, a_fault(runs[1]))
    StatusDir.create(home, Status(run=runs[2], process=new_id(), pid=1, born=0, time=0))
    identity.note_move(home, runs[0].id, runs[1])
    identity.first_answer(home, "a question", True)
    old = [
        home.spool / f".{new_id()}.partial",
        home.root / "witness-node7.log",
        home.replies / f"{new_id()}-{new_id()}",
    ]
    new = [home.spool / f".{new_id()}.partial", *latest]
    for path in old + new:
        path.touch(0o600)
    write_private(elsewhere := home.root / "daemon-node7.log", b"INFO the daemon for /home listens on http://node7")
    old += [unneeded, elsewhere, *(home.root / "identities").iterdir()]
    needed = [waiting, with_snapshot, live]
    for path in old + needed:
        os.utime(path, (0, 0))
    tidying.tidy_files(home, Limits())
    assert [path for path in old + new + needed if path.exists()] == new + needed
    text = log.read_bytes()
    assert len(text) < 2e6 and text.splitlines()[1] == b"an old line" and text.endswith(b"the last line\n")


@pytest.mark.parametrize(
    ("text", "words"), [("spool_md = 1", "did you mean spool_mb"), ('history_mb = "2 GB"', "a number of megabytes")]
)
def test_a_mistake_in_the_limits_is_named(workspace, text, words):
    workspace.home.prepare().limits.write_text(text)
    with pytest.raises(StepwatchError, match=words):
        load_limits(workspace.home)


def test_prune_leaves_no_trace_of_a_run_and_spares_the_others(workspace, receiver):
    client, home = workspace.client(), workspace.home
    old, recent = (a_run(status="finished", started=ended - 1, ended=ended) for ended in (1e9, time.time()))
    live, faults = a_run(), {}
    for run in (old, recent, live):
        home.save_launch(run.id, Launch(command=None, directory="", environment={}, webhook=receiver.url))
        sent = envelope([1.0] * 2000, faults=1, run=run)
        client.deliver(sent)
        client.acknowledge((fault := sent.incidents[0]).id)
        faults[run.id] = save_snapshot(home, fault).name
    assert (
        workspace.stepwatch("prune", "--older-than", 30, "--dry-run").stdout
        == f"would delete {old.id[:8]} {old.name}\n"
    )
    assert "has not ended" in workspace.stepwatch("prune", recent.id, "last").stderr
    assert len(client.runs()) == 3
    assert f"deleted {old.id[:8]}" in workspace.stepwatch("prune", "--older-than", 30).stdout
    assert f"deleted {recent.id[:8]}" in workspace.stepwatch("prune", recent.id[:8]).stdout
    assert len(stored_steps(client, live)) == 2000
    workspace.stop_daemon()
    with closing(sqlite3.connect(home.database)) as database:
        traces = "\n".join([*database.iterdump(), *map(str, home.root.rglob("*"))])
    assert [run for run, fault in faults.items() if run in traces or fault in traces] == [live.id]


def test_export_with_and_without_a_daemon(workspace):
    client, run, process = workspace.client(), a_run("=1+1"), new_id()
    steps = [a_step(n, loss=-n / 3, fields={"x": Stats("float32", -1.0, 1.0, 0.0, 1.0)}) for n in range(1, 1001)]
    steps[7].loss, steps[8].loss, steps[-1].metrics = math.nan, -math.inf, {"准确率, late": 0.5}
    fault = a_fault(run, summary=' @SUM(1,\n"2")', fix="-1+1", samples=[3, 4])
    client.deliver(Envelope(run=run, process=process, steps=steps[:900], incidents=[fault]))
    exported = json.loads(workspace.stepwatch("export", "--format", "json").stdout, parse_constant=pytest.fail)
    assert (exported["run"]["name"], exported["incidents"][0]["summary"]) == (run.name, fault.summary)
    assert [step["loss"] for step in exported["steps"]] == json.loads(to_json([step.loss for step in steps[:900]]))
    workspace.stop_daemon()
    spool.put(workspace.home, Envelope(run=run, process=process, steps=steps[800:]))

    def rows(*options):
        assert workspace.stepwatch("export", run.id[:6], "--output", "out.csv", *options).returncode == 0
        with (workspace.folder / "out.csv").open(encoding="utf-8-sig", newline="") as file:
            return list(csv.DictReader(file))

    table = rows()
    assert [str(float(row["loss"])) for row in table] == [str(step.loss) for step in steps]
    assert [(row["fields.x.min"], row["metrics.准确率, late"]) for row in table[-2:]] == [("-1.0", ""), ("-1.0", "0.5")]
    (row,) = rows("--incidents")
    assert [row[key] for key in ("run_name", "summary", "fix", "samples")] == [
        "'=1+1",
        f"'{fault.summary}",
        "'-1+1",
        "3 4",
    ]
    for options, words in ((["--output", "out.xlsx"], "--format"), (["--output", "no/out.csv"], "cannot write")):
        (line,) = workspace.stepwatch("export", *options).stderr.splitlines()
        assert words in line
