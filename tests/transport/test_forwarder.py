"""What cannot reach a daemon is kept, or is seen to be lost."""

import errno
import os
from unittest import mock

import stepwatch
from stepwatch.cleanup import tidying
from stepwatch.home import spool
from stepwatch.home.paths import Home
from stepwatch.settings import Limits
from stepwatch.transport import forwarder
from support.records import envelope, stored_steps


def test_a_file_that_cannot_be_read_for_a_moment_is_delivered_later(daemon):
    home, held, behind, problems = Home.current().prepare(), envelope([1.0]), envelope([1.0]), []
    paths = [spool.put(home, held), spool.put(home, behind)]
    with mock.patch.object(spool, "read", side_effect=[OSError(errno.ESTALE, "Stale file handle"), behind]):
        forwarder.forward(home, paths, problems.append)
    assert [path.exists() for path in paths] == [True, False]
    forwarder.forward(home, paths, problems.append)
    assert [stored_steps(daemon, sent.run) for sent in (held, behind)] == [[(0, 1)], [(0, 1)]]
    assert problems == [f"{paths[0]} cannot be read for now (Stale file handle)"]


def test_files_that_were_set_aside_or_have_expired_are_counted_and_no_incident_expires(workspace, daemon):
    home = workspace.home.prepare()
    spool.set_aside(spool.put(home, envelope([1.0])))
    os.utime(spool.put(home, envelope([1.0])), (0, 0))
    os.utime(incident := spool.put(home, envelope(faults=1)), (0, 0))
    tidying.tidy_files(home, Limits())
    assert incident.exists()
    assert "dropped deliveries: 2;" in workspace.stepwatch("runs").stderr


def test_watch_says_that_another_homes_daemon_ignores_its_webhook(daemon, receiver, capfd):
    with stepwatch.watch(webhook=receiver.url):
        assert capfd.readouterr().err.count("ignores this webhook") == 1
