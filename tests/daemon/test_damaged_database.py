"""A damaged database stops no alert, is reported, is kept, and gives up what can be read in it."""

import random
import sqlite3
import sys
import urllib.request
from contextlib import closing

import psutil
import pytest

from stepwatch import StepwatchError
from stepwatch.daemon.offline import OfflineReader
from stepwatch.daemon.storage import store as storing
from stepwatch.daemon.storage.store import Store
from stepwatch.home import spool
from stepwatch.schema.records import Envelope
from support.alerting import configure
from support.records import a_fault, a_run, a_step, envelope, stored_steps
from support.workspace import wait_for

PAGE, STEPS, FAULTS = 8192, 3000, 60
RUN = a_run("old", id="abcdef")


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    """A database's bytes, with trees of several pages and rows that overflow; and the root of each tree."""
    path, chance = tmp_path_factory.mktemp("sound") / "db", random.Random(0)
    steps = [a_step(n, loss=chance.random(), epoch=n // 1000) for n in range(1, STEPS + 1)]
    with closing(Store(path)) as store:
        for first in range(0, STEPS, 1400):
            store.add(Envelope(run=RUN, process=RUN.id, steps=steps[first : first + 1400]))
        store.add(Envelope(run=RUN, process=RUN.id, incidents=[a_fault(RUN) for _ in range(FAULTS)]))
        with store.transaction() as db:
            db.executescript("PRAGMA incremental_vacuum")
            roots = dict(db.execute("SELECT name, rootpage FROM sqlite_master"))
    return path.read_bytes(), roots


def overwritten(data, page, filling=bytes(PAGE)):
    return data[: (page - 1) * PAGE] + filling + data[(page - 1) * PAGE + len(filling) :]


def with_a_bad_block(data):
    """SQLite sees nothing wrong with it."""
    at = data.index(b"\xa8sequence\xcd" + (STEPS - 10).to_bytes(2, "big"))
    return data[:at] + b"\xc1" * 8 + data[at + 8 :]


def kept(home):
    return [path.read_bytes() for path in home.root.glob("stepwatch-damaged-*.db")]


def place(workspace, data):
    workspace.home.prepare().database.write_bytes(data)
    return workspace.home


def test_the_loss_of_any_page_costs_only_what_it_held(workspace, sound):
    data, roots = sound
    for page in range(1, len(data) // PAGE + 1):
        damaged = overwritten(data, page, random.Random(page).randbytes(PAGE) if page % 2 else bytes(PAGE))
        home = place(workspace, damaged)
        offline = OfflineReader(home).incidents()
        with closing(Store(home.database)) as store:
            assert ([run.id for run in store.runs()], store.incidents()) == ([RUN.id], offline), page
            steps, faults = len(stored_steps(store, RUN)), len(offline)
            assert steps >= STEPS / 3 and faults >= FAULTS / 3 and (steps == STEPS or faults == FAULTS), page
            if page in (1, 2, *roots.values()):
                assert (steps, faults) == (STEPS, FAULTS), page
            store.add(Envelope(run=RUN, process=RUN.id, steps=[a_step(n) for n in range(5000, 6300)]))
        assert kept(home) == [damaged], page
        next(home.root.glob("stepwatch-damaged-*.db")).unlink()


@pytest.mark.parametrize("length", [0, 50, PAGE + 1, -PAGE - 100])
def test_a_file_that_is_cut_short(workspace, sound, length):
    home = place(workspace, sound[0][:length])
    assert OfflineReader(home).damage
    with closing(Store(home.database)) as store:
        assert bool(stored_steps(store, RUN)) == (length < 0)
    assert kept(home) == [sound[0][:length]]


@pytest.mark.parametrize("byte", [16, 18, 47, 63], ids=["page size", "write version", "schema format", "user version"])
def test_a_wrong_byte_in_the_header_costs_nothing(workspace, sound, byte):
    home = place(workspace, sound[0][:byte] + b"\xff" + sound[0][byte + 1 :])
    with closing(Store(home.database)) as store:
        assert (len(stored_steps(store, RUN)), len(store.incidents()), len(kept(home))) == (STEPS, FAULTS, 1)


def test_commands_say_so_and_a_daemon_goes_on_alerting(workspace, receiver, sound):
    damaged = overwritten(sound[0], 1)
    home = place(workspace, damaged)
    offline = workspace.stepwatch("incidents", "--json")
    assert (offline.stdout.count('"rule"'), "is damaged" in offline.stderr) == (FAULTS, True)
    assert home.database.read_bytes() == damaged

    configure(home, lab={"url": receiver.url})
    client, sent = workspace.client(), envelope(faults=1)
    client.deliver(sent)
    assert wait_for(lambda: receiver.received)[0]["id"] == sent.incidents[0].id
    assert (len(client.incidents()), kept(home)) == (FAULTS + 1, [damaged])
    assert "was damaged" in workspace.stepwatch("daemon", "status").stdout
    assert "was damaged" in workspace.stepwatch("runs").stderr
    scrape = urllib.request.Request(f"{client.url}/metrics", headers={"Authorization": f"Bearer {client.token}"})
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(scrape) as reply:
        assert b"\nstepwatch_damaged_databases 1.0" in reply.read()
    next(home.root.glob("stepwatch-damaged-*.db")).unlink()
    assert client.status()["damaged_databases"] == 0


def test_a_bad_block_is_found_when_it_is_read(workspace, sound, monkeypatch):
    monkeypatch.setattr(storing, "LARGEST_CHECKED_WHOLE", 0)
    home = place(workspace, with_a_bad_block(sound[0]))
    with pytest.raises(StepwatchError, match=r"is damaged .* start `stepwatch daemon`"):
        stored_steps(OfflineReader(home), RUN)
    with closing(Store(home.database)) as store:
        assert kept(home) == []
        assert (len(stored_steps(store, RUN)), len(kept(home))) == (2800, 1)


@pytest.mark.skipif(sys.platform != "linux", reason="limits another process's file sizes")
def test_damage_under_a_running_daemon_stops_no_alert_even_on_a_full_disk(workspace, receiver, sound):
    home = place(workspace, sound[0])
    configure(home, lab={"url": receiver.url})
    client = workspace.client()
    daemon = psutil.Process(client.status()["pid"])
    with closing(sqlite3.connect(home.database)) as db, db:
        db.execute("UPDATE runs SET record = zeroblob(100)")
    daemon.rlimit(psutil.RLIMIT_FSIZE, (1024, psutil.RLIM_INFINITY))
    spool.put(home, Envelope(run=RUN, process=RUN.id, incidents=[fault := a_fault(RUN)]))
    assert wait_for(lambda: receiver.received)[0]["id"] == fault.id
    assert (client.status()["damaged_databases"], kept(home)) == (1, [])
    daemon.rlimit(psutil.RLIMIT_FSIZE, (psutil.RLIM_INFINITY, psutil.RLIM_INFINITY))
    wait_for(lambda: len(client.incidents()) == FAULTS + 1)
    assert ([run.name for run in client.runs()], len(stored_steps(client, RUN))) == (["old"], STEPS)
    assert len(kept(home)) == 1


@pytest.mark.parametrize("obstacle", ["locked", "full"])
def test_a_database_that_is_only_locked_or_full_is_left_alone(workspace, sound, obstacle):
    home = place(workspace, sound[0])
    with closing(Store(home.database)) as store, closing(sqlite3.connect(home.database)) as other:
        with store.transaction() as db:
            db.execute("PRAGMA busy_timeout = 0" if obstacle == "locked" else "PRAGMA max_page_count = 1")
        if obstacle == "locked":
            other.execute("BEGIN EXCLUSIVE")
        with pytest.raises(sqlite3.OperationalError, match=obstacle):
            store.repairing(lambda: store.add(envelope([1.0] * 1000)))
        assert (store.damaged_files(), OfflineReader(home).damage, kept(home)) == (0, None, [])
