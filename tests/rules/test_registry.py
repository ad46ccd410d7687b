"""A rule is one file, which nothing has to list."""

import sys
from contextlib import closing

import pytest
from typer.testing import CliRunner

from stepwatch.cli.commands import app
from stepwatch.daemon.ingest.intake import Intake
from stepwatch.daemon.queries import verdicts
from stepwatch.daemon.storage.store import Store
from stepwatch.errors import StepwatchError
from stepwatch.rules import trends
from stepwatch.rules.registry import explanations
from stepwatch.schema.records import Envelope
from stepwatch.settings import load_settings
from support.records import a_fault, a_run, a_step

SLOW_LOADER = '''\
"""The loop has spent most of many steps in a row waiting for its batch."""

from stepwatch.rules import ENDED, Condition, Rule
from stepwatch.schema.records import Step

RULE = Rule("slow-loader", "warning", "give the DataLoader more workers")


class SlowLoader:
    def __init__(self, patience: float) -> None:
        self._needed, self._in_a_row = 100 * patience, 0

    def observe(self, step: Step) -> Condition | None:
        if step.data_seconds is None or step.data_seconds < step.seconds / 2:
            was_open, self._in_a_row = self._in_a_row >= self._needed, 0
            return ENDED if was_open else None
        self._in_a_row += 1
        if self._in_a_row >= self._needed:
            return Condition(f"{self._in_a_row} steps in a row mostly waited for data")
        return None


DETECTOR = SlowLoader
'''


def warnings_of_a_slow_run():
    run, steps = a_run(), [a_step(number, data_seconds=0.9) for number in range(1, 301)]
    with closing(Store(None)) as store:
        receipt = Intake(store, []).accept(Envelope(run=run, process=run.id, steps=steps, rules=load_settings().rules))
    return [(warning.rule, warning.step, warning.fix) for warning in receipt.warnings]


def test_a_trend_rule_in_one_new_file_fires_is_listed_and_can_be_silenced(tmp_path, monkeypatch, request):
    monkeypatch.setenv("STEPWATCH_RULES", "slow-loader=off")
    with pytest.raises(StepwatchError, match="slow-loader is not a rule"):
        load_settings()
    (tmp_path / "slow_loader.py").write_text(SLOW_LOADER)
    monkeypatch.setattr(trends, "__path__", [*trends.__path__, str(tmp_path)])
    request.addfinalizer(lambda: sys.modules.pop(f"{trends.__name__}.slow_loader"))

    assert "slow-loader (warning)\n  The loop has spent most" in CliRunner().invoke(app, ["rules"]).stdout
    assert warnings_of_a_slow_run() == []
    monkeypatch.delenv("STEPWATCH_RULES")
    assert warnings_of_a_slow_run() == [("slow-loader", 100, "give the DataLoader more workers")]
    monkeypatch.setenv("STEPWATCH_RULES", "slow-loader=2")
    assert warnings_of_a_slow_run() == [("slow-loader", 200, "give the DataLoader more workers")]


def test_no_two_rules_share_a_name():
    names = [rule.name for rule in explanations()]
    assert len(names) == len(set(names))


def test_a_fault_of_an_unknown_rule_is_an_ordinary_fault():
    run = a_run()
    with closing(Store(None)) as store:
        Intake(store, []).accept(Envelope(run=run, process=run.id, incidents=[a_fault(run, rule="from-next-year")]))
        assert [verdict.state for verdict in verdicts(store)] == ["faulted"]
