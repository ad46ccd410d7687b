"""The examples in CONTRIBUTING.md work. Those of rules are tested in rules/test_registry.py."""

import importlib
import inspect
import re
import sys
from pathlib import Path

import stepwatch
from stepwatch.daemon.alerts import protocols
from stepwatch.daemon.alerts.messages import Alert
from stepwatch.probe import frameworks
from stepwatch.probe.guards import catalogue
from support.alerting import a_run, an_incident
from support.contributing import PAGE, examples
from support.watching import classification, fit, loader_of, network


def test_the_paths_exist():
    paths = re.findall(r"`(\w+/[\w/.]*)`", PAGE.read_text(encoding="utf-8"))
    roots = (PAGE.parent, Path(stepwatch.__file__).parent)
    assert paths and [path for path in paths if not any((root / path).exists() for root in roots)] == []


def test_the_guard_is_the_catalogues_own():
    function, row = examples("A guard")
    assert function in inspect.getsource(catalogue) and row in inspect.getsource(catalogue)


def test_a_framework_in_one_new_file_is_followed(watch, tmp_path, monkeypatch, request):
    for folder, source in zip(("library", "adapters"), examples("A framework"), strict=True):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "tinytrainer.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path / "library")
    monkeypatch.setattr(frameworks, "__path__", [*frameworks.__path__, str(tmp_path / "adapters")])
    for name in ("tinytrainer", f"{frameworks.__name__}.tinytrainer"):
        request.addfinalizer(lambda name=name: sys.modules.pop(name, None))

    def train():
        trainer, batches = importlib.import_module("tinytrainer").Trainer(), loader_of(*classification(16))
        for model in (network(), network()):
            trainer.fit(model, batches, lambda model, batch: fit(model, [batch]) and 0.5, epochs=2)

    steps = watch(train).steps()
    assert [(step.job, step.epoch) for step in steps] == [(job, epoch) for job in (0, 1) for epoch in (0, 0, 1, 1)]
    assert [step.metrics for step in steps] == [{"accuracy": 0.5}] * 8


def test_the_alert_service_is_recognised_and_delivers(receiver, monkeypatch):
    names = dict(vars(protocols))
    exec(examples("An alert service")[0], names)
    service, run = names["GoogleChat"](), a_run(name="<users/all>")
    monkeypatch.setitem(protocols.SERVICES, service.name, service)
    assert protocols.recognise("https://chat.googleapis.com/v1/spaces/A/messages") is service
    alert = Alert("incident.opened", an_incident(run), run, None)
    assert service.deliver(receiver.url, None, [alert]).failure is None
    (body,) = receiver.received
    assert "index 7 is outside 0..6" in body["text"] and "users/all" in body["text"] and "<" not in body["text"]
