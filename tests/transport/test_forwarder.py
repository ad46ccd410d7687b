"""What cannot reach a daemon is kept, or is seen to be lost."""

import errno
import os
from unittest import mock

import pytest

import stepwatch
from stepwatch.cleanup import tidying
from stepwatch.home import spool
from stepwatch.home.paths import Home
from stepwatch.settings import Limits
from stepwatch.transport import forwarder
from support.records import envelope


def test_a_file_that_cannot_be_read_for_a_moment_is_delivered_later(daemon):
    sent = envelope([1.0])
    path = spool.put(Home.current().prepare(), sent)
    stale = OSError(errno.ESTALE, "Stale file handle")
    with mock.patch.object(spool, "read", side_effect=stale), pytest.raises(forwarder.Unreadable):
        forwarder.forward(daemon, path)
    assert forwarder.forward(daemon, path)[0] == sent.process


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
