"""The daemon keeps the trend rules' state only for processes that it still hears from."""

from contextlib import closing
from types import SimpleNamespace

from stepwatch.daemon import conditions
from stepwatch.daemon.intake import Intake
from stepwatch.daemon.store import Store
from stepwatch.records import Envelope
from support.records import a_run, a_step


def test_a_silent_process_is_forgotten_and_taken_up_again(monkeypatch):
    clock = SimpleNamespace(monotonic=lambda: now)
    monkeypatch.setattr(conditions, "time", clock)
    silent, idle, now = a_run(), a_run(), 0
    steps = [a_step(number, loss=1.2 ** max(0, number - 200)) for number in range(1, 261)]
    with closing(Store(None)) as store:
        intake = Intake(store, [])
        for run in (silent, idle):
            assert intake.accept(Envelope(run=run, process=run.id, steps=steps[:230])).warnings == []
        for _ in range(3):
            now += conditions.FORGET_SECONDS / 2
            intake.accept(Envelope(run=idle, process=idle.id))
        assert list(intake._conditions._followed) == [(idle.id, idle.id)]
        (warning,) = intake.accept(Envelope(run=silent, process=silent.id, steps=steps[230:])).warnings
    assert warning.rule == "divergence" and warning.summary.endswith("it began at 1")
