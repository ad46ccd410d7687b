"""Every format that has been released can still be read, and a newer one is refused and left alone."""

import gzip
import http.client
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path
from urllib.parse import urlsplit

import pytest
import torch

import stepwatch
from stepwatch.daemon.offline import OfflineReader
from stepwatch.daemon.storage import database
from stepwatch.daemon.storage.store import Store
from stepwatch.home import spool
from stepwatch.home.snapshots import read_manifest
from stepwatch.schema.records import SNAPSHOT_VERSION, WIRE_VERSION, to_msgpack
from stepwatch.schema.summaries import Window
from stepwatch.settings import load_limits, load_settings
from support.records import a_fault, a_run

RELEASES = sorted((Path(__file__).parents[1] / "fixtures" / "formats").glob("[0-9]*"), key=lambda path: int(path.name))
STEPS, BAD_SAMPLE = 996, 3981


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def home(request, workspace):
    shutil.copytree(request.param, workspace.home.root)
    workspace.home.database.write_bytes(gzip.decompress((request.param / "stepwatch.db.gz").read_bytes()))
    return workspace.home


def test_the_current_versions_have_a_fixture(tmp_path):
    (tmp_path / "db").write_bytes(gzip.decompress((RELEASES[-1] / "stepwatch.db.gz").read_bytes()))
    with closing(sqlite3.connect(tmp_path / "db")) as sample, closing(database.open_for_writing(None)) as fresh:
        for query in ("PRAGMA user_version", "SELECT name, sql FROM sqlite_master ORDER BY name"):
            assert sample.execute(query).fetchall() == fresh.execute(query).fetchall()
    assert read_manifest(next(RELEASES[-1].glob("snapshots/*"))).version == SNAPSHOT_VERSION
    assert spool.read(next(RELEASES[-1].glob("spool/*"))).version == WIRE_VERSION


def test_the_database_and_the_spool(home):
    # As a daemon would, but without posting the alert that waits in it.
    Store(home.database).close()
    reader = OfflineReader(home)
    (run,), (fault,) = reader.runs(), reader.incidents()
    assert (run.name, run.project, run.status, run.step) == ("fixture", "formats", "failed", STEPS)
    assert (fault.rule, fault.step, fault.samples) == ("index-out-of-range", STEPS, [BAD_SAMPLE])
    detail = reader.incident(fault.id)
    assert detail.acknowledged_at and [delivery.outcome for delivery in detail.deliveries] == ["waiting"]
    assert [step.step for _, steps in reader.all_steps(run.id) for step in steps] == list(range(1, STEPS + 1))
    with Store.reading(home.database) as store:
        assert sum(s.values["loss"].count for s in store.series(run.id, "curves", Window(most=9)).stretches) == 900
        assert store.labels(run.id, Window(most=9)).epochs[1].counts == {0: 1200, 1: 1200, 2: 1200}


@pytest.mark.parametrize("release", RELEASES, ids=lambda folder: folder.name)
def test_an_older_probes_bytes_are_taken_as_they_are(release, shared_daemon):
    (path,) = release.glob("spool/*")
    headers = {"Authorization": f"Bearer {shared_daemon.token}", "Content-Type": "application/msgpack"}
    with closing(http.client.HTTPConnection(urlsplit(shared_daemon.url).netloc)) as connection:
        connection.request("POST", "/api/v1/envelopes", path.read_bytes(), headers)
        assert connection.getresponse().read().startswith(b'{"warnings":[]')
    assert shared_daemon.run(spool.read(path).run.id).verdict.finding.samples == [BAD_SAMPLE]


def test_a_database_is_read_as_it_is_before_a_daemon_has_brought_it_up_to_date(home):
    before, reader = home.database.read_bytes(), OfflineReader(home)
    (run,) = reader.runs()
    assert reader.difference(run.id, run.id, None, None).steps_compared == STEPS
    assert home.database.read_bytes() == before


def test_an_incident_that_the_first_release_stored_as_superseded_is_no_longer_counted(tmp_path):
    run = a_run()
    with closing(database.open_for_writing(tmp_path / "db", up_to=1)) as db, db:
        db.execute("INSERT INTO runs VALUES (?, 0, ?)", (run.id, to_msgpack(run)))
        for fault in (a_fault(run), a_fault(run, superseded=True)):
            db.execute("INSERT INTO incidents VALUES (?, ?, 'fault', 0, 0, ?)", (fault.id, run.id, to_msgpack(fault)))
    with closing(Store(tmp_path / "db")) as store:
        assert (store.runs()[0].faults, len(store.incidents())) == (1, 2)


def test_the_snapshot(home):
    snapshot, model = stepwatch.load_snapshot(), torch.nn.Linear(4, 3)
    optimizer = torch.optim.Adam(model.parameters())
    snapshot.restore(model, optimizer)
    assert (snapshot.batch[1].tolist(), snapshot.indices[snapshot.rows[0]]) == ([2, 3, 1, 2], BAD_SAMPLE)
    assert optimizer.state[model.weight]["step"] == STEPS - 1


def test_the_configuration(home, monkeypatch):
    monkeypatch.chdir(home.root)
    settings = load_settings()
    assert (settings.valid, settings.rules) == ({"0": (0, 1)}, {"divergence": 2, "memory-forecast": "off"})
    assert load_limits(home).history_mb == 100


def test_a_migration_happens_whole_or_not_at_all(home, monkeypatch):
    current = database.MIGRATIONS
    monkeypatch.setattr(database, "MIGRATIONS", (*current, "DELETE FROM runs; not SQL;"))
    with pytest.raises(stepwatch.StepwatchError, match="cannot open the database"):
        Store(home.database)
    monkeypatch.setattr(database, "MIGRATIONS", (*current, "CREATE TABLE later AS SELECT id FROM runs;"))
    with closing(Store(home.database)) as store, store.transaction() as db:
        assert db.execute("SELECT count(*) FROM later").fetchone() == (1,)


def test_a_newer_database_is_refused_and_left_alone(workspace):
    with closing(sqlite3.connect(workspace.home.prepare().database)) as newer:
        newer.execute("PRAGMA user_version = 99")
    before = workspace.home.database.read_bytes()
    for command in ("daemon", "runs", "prune"):
        (line,) = workspace.stepwatch(command).stderr.splitlines()
        assert "newer stepwatch (format 99)" in line
    assert workspace.home.database.read_bytes() == before
