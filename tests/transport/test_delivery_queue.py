"""What the queue keeps, replaces and sends first."""

from contextlib import closing

import pytest
from msgspec.structs import replace

from stepwatch.home import spool
from stepwatch.home.paths import Home
from stepwatch.schema.records import Envelope
from stepwatch.transport.delivery import DeliveryQueue
from support.records import a_fault, a_run, envelope


def holding(incident, run, process="abcdef"):
    return Envelope(run=run, process=process, incidents=[incident])


def test_faults_go_first_then_warnings_then_steps_in_order(daemon):
    run, order, older, newer = a_run(), [], envelope([1.0]), envelope([1.0])
    with closing(DeliveryQueue(Home.current().prepare(), 60, lambda process, _: order.append(process))) as queue:
        queue.add(older)
        queue.save()
        queue.add(newer)
        queue.add_urgent("warning", holding(replace(a_fault(run), severity="warning"), run, "aaaaaa"))
        queue.add_urgent("fault", holding(a_fault(run), run, "bbbbbb"))
        queue.deliver_all()
        assert queue.is_empty
    assert order == ["bbbbbb", "aaaaaa", older.process, newer.process]
    assert spool.files(spool.folder(Home.current())) == []


@pytest.mark.parametrize("revisions", [(1, 2), (2, 1)])
def test_only_the_latest_revision_waits_in_the_spool(tmp_path, revisions):
    home, run = Home(tmp_path).prepare(), a_run()
    queue, fault = DeliveryQueue(home, 1), a_fault(run)
    for revision in revisions:
        queue.add_urgent(fault.id, holding(replace(fault, revision=revision), run))
    assert [waiting.incidents[0].revision for _, waiting in spool.waiting(home)] == [2]


def test_what_the_disk_refuses_is_saved_later_and_forgotten_once_taken(tmp_path):
    home, run = Home(tmp_path / "home"), a_run()
    queue = DeliveryQueue(home, 1)
    queue.add(envelope([1.0]))
    with pytest.raises(FileNotFoundError):
        queue.add_urgent("fault", holding(a_fault(run), run))
    queue.forget_taken()
    home.prepare()
    queue.save()
    waiting = dict(spool.waiting(home))
    assert [(len(kept.incidents), len(kept.steps)) for kept in waiting.values()] == [(1, 0), (0, 1)]
    for path in waiting:
        queue.forget_taken()
        assert not queue.is_empty
        path.unlink()
    queue.forget_taken()
    assert queue.is_empty
