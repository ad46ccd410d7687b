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
from stepwatch.probe.runtime import containment
from stepwatch.rules import loop, trends
from stepwatch.rules.registry import explanations
from stepwatch.schema.records import Envelope
from stepwatch.settings import load_settings
from support.contributing import examples
from support.records import a_fault, a_run, a_step
from support.watching import classification, fit, loader_of, network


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


@pytest.fixture
def add_loop_rule(tmp_path, monkeypatch, request):
    monkeypatch.setattr(loop, "__path__", [*loop.__path__, str(tmp_path)])

    def add(name, source):
        (tmp_path / f"{name}.py").write_text(source)
        request.addfinalizer(lambda: sys.modules.pop(f"{loop.__name__}.{name}"))

    return add


def warnings_of_two_sigmoids(watch):
    def loss_of(output, labels):
        return (output.sigmoid().sigmoid()[:, 0] - labels).square().mean()

    return [
        (w.rule, w.step, w.fix) for w in watch(lambda: fit(network(), loader_of(*classification()), loss_of)).incidents
    ]


def test_a_loop_rule_in_one_new_file_fires_is_listed_and_can_be_silenced(add_loop_rule, watch, monkeypatch):
    add_loop_rule("sigmoid_twice", examples("A loop rule")[0])
    assert "sigmoid-twice (warning)\n  The loss applies a sigmoid" in CliRunner().invoke(app, ["rules"]).stdout
    assert warnings_of_two_sigmoids(watch) == [("sigmoid-twice", 1, "remove one of the two sigmoids")]
    monkeypatch.setenv("STEPWATCH_RULES", "sigmoid-twice=off")
    assert warnings_of_two_sigmoids(watch) == []


def test_a_loop_rule_that_fails_costs_only_its_own_findings(add_loop_rule, watch):
    source = examples("A loop rule")[0]
    add_loop_rule("a_broken_one", source.replace("sigmoid-twice", "broken").replace("-= 1", "/= 0"))
    add_loop_rule("sigmoid_twice", source)
    assert [rule for rule, *_ in warnings_of_two_sigmoids(watch)] == ["sigmoid-twice"]
    assert "ZeroDivisionError" in containment.errors.pop("checking for broken")


def test_no_two_rules_share_a_name():
    names = [rule.name for rule in explanations()]
    assert len(names) == len(set(names))


def test_a_fault_of_an_unknown_rule_is_an_ordinary_fault():
    run = a_run()
    with closing(Store(None)) as store:
        Intake(store, []).accept(Envelope(run=run, process=run.id, incidents=[a_fault(run, rule="from-next-year")]))
        assert [verdict.state for verdict in verdicts(store)] == ["faulted"]
