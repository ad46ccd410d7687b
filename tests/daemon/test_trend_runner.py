"""How the daemon runs the trend rules: apart from each other, for each job, and for processes that it hears from."""

from contextlib import closing
from types import SimpleNamespace

import pytest

from stepwatch.daemon.ingest import trend_runner
from stepwatch.daemon.ingest.intake import Intake
from stepwatch.daemon.storage.store import Store
from stepwatch.rules.trends.label_shift import LabelShift
from stepwatch.schema.records import Envelope
from support.records import a_fault, a_run, a_step


def test_a_silent_process_is_forgotten_and_taken_up_again(monkeypatch):
    clock = SimpleNamespace(monotonic=lambda: now)
    monkeypatch.setattr(trend_runner, "time", clock)
    silent, idle, now = a_run(), a_run(), 0
    steps = diverging()
    with closing(Store(None)) as store:
        intake = Intake(store, [])
        for run in (silent, idle):
            assert intake.accept(Envelope(run=run, process=run.id, steps=steps[:230])).warnings == []
        for _ in range(3):
            now += trend_runner.FORGET_SECONDS / 2
            intake.accept(Envelope(run=idle, process=idle.id))
        assert list(intake._conditions._followed) == [(idle.id, idle.id)]
        (warning,) = intake.accept(Envelope(run=silent, process=silent.id, steps=steps[230:])).warnings
    assert warning.rule == "divergence" and warning.summary.endswith("it began at 1")


def diverging(until=260):
    return [a_step(number, loss=1.2 ** max(0, number - 200)) for number in range(1, until + 1)]


@pytest.mark.parametrize(("spike_at", "is_news"), [(50, True), (201, False), (255, False)])
def test_the_growth_that_belongs_to_a_spike_is_no_further_warning(spike_at, is_news):
    run = a_run()
    spike = a_fault(run, rule="loss-spike", severity="warning", step=spike_at)
    with closing(Store(None)) as store:
        receipt = Intake(store, []).accept(Envelope(run=run, process=run.id, steps=diverging(500), incidents=[spike]))
    assert any(warning.rule == "divergence" for warning in receipt.warnings) == is_news


@pytest.mark.parametrize("method", ["__init__", "observe"])
def test_a_rule_that_fails_costs_only_its_own_findings(monkeypatch, caplog, method):
    monkeypatch.setattr(LabelShift, method, lambda self, step: 1 / 0)
    run = a_run()
    with closing(Store(None)) as store:
        receipt = Intake(store, []).accept(Envelope(run=run, process=run.id, steps=diverging()))
    assert [warning.rule for warning in receipt.warnings] == ["divergence"]
    assert caplog.text.count("the rule label-shift failed") == 1


def test_a_warning_ends_when_the_next_job_begins(shared_daemon):
    run = a_run()
    shared_daemon.deliver(Envelope(run=run, process=run.id, steps=diverging()))
    assert shared_daemon.run(run.id).verdict.state == "warned"
    shared_daemon.deliver(Envelope(run=run, process=run.id, steps=[a_step(261, loss=1.0, job=1)]))
    detail = shared_daemon.run(run.id)
    assert (detail.verdict.state, [incident.resolved_at for incident in detail.incidents]) == ("healthy", [261])
