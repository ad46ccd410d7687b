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
from support.contributing import examples
from support.records import a_fault, a_run, a_step


def warnings_of_a_slow_run():
    run, steps = a_run(), [a_step(number, data_seconds=0.9) for number in range(1, 301)]
    with closing(Store(None)) as store:
        receipt = Intake(store, []).accept(Envelope(run=run, process=run.id, steps=steps, rules=load_settings().rules))
    return [(warning.rule, warning.step, warning.fix) for warning in receipt.warnings]


def test_a_trend_rule_in_one_new_file_fires_is_listed_and_can_be_silenced(tmp_path, monkeypatch, request):
    monkeypatch.setenv("STEPWATCH_RULES", "slow-loader=off")
    with pytest.raises(StepwatchError, match="slow-loader is not a rule"):
        load_settings()
    (tmp_path / "slow_loader.py").write_text(examples("A trend rule")[0])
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
