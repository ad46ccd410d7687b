"""Where one process holds many trainings: IPython's cells, Hydra's jobs and the folds of a loop."""

import math
import sys

import hydra
import pytest
import torch
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

import stepwatch
from stepwatch.probe.lifecycle import session
from stepwatch.schema.records import new_id
from support.records import steps_of
from support.watching import classification, fit, loader_of, network, wait_for_delivery
from support.workspace import wait_for

TRAINING = """
model = network()
optimizer = torch.optim.SGD(model.parameters(), 0.05)
for n, (x, y) in enumerate(loader_of(features, labels)):
    loss = torch.nn.functional.cross_entropy(model(x), y)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    between(n)
"""


@pytest.fixture
def name():
    return new_id()


@pytest.fixture
def outline(daemon, name):
    """Ends the watching. Gives each run's status, its last step and its incidents' rules and samples."""

    def read():
        if session.current:
            session.current.close()
        wait_for_delivery()
        found = daemon.incidents()
        return [
            (run.status, run.step, [(incident.rule, incident.samples) for incident in found if incident.run == run.id])
            for run in daemon.runs()
            if run.name.startswith(name)
        ]

    return read


@pytest.fixture
def shell(daemon, name, tmp_path, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    # The shell takes these over for good.
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])
    for attribute in ("ps1", "ps2", "ps3"):
        monkeypatch.setattr(sys, attribute, None, raising=False)
    made = InteractiveShell.instance(config=Config({"HistoryManager": {"enabled": False}}))
    torch.manual_seed(0)
    features, labels = classification()
    made.push({"features": features, "labels": labels, "between": lambda n: None, "name": name})
    made.push({"stepwatch": stepwatch, "torch": torch, "network": network, "loader_of": loader_of})
    yield made
    if session.current:
        session.current.close()
    InteractiveShell.clear_instance()


def test_watching_again_is_harmless_and_a_cell_run_again_is_another_run(shell, outline):
    for cell in ["stepwatch.watch(name=name)"] * 2 + ["run = stepwatch.watch(name=name)" + TRAINING] * 2:
        assert shell.run_cell(cell).success
    assert shell.run_cell("run.log(score=1)").success
    assert outline() == [("finished", 12, [])] * 2


def test_an_error_in_a_cell_is_explained_at_once_and_the_next_try_is_watched(shell, outline, daemon, name, capsys):
    shell.run_cell("stepwatch.watch(name=name)\nlabels[42] = 4")
    for _ in range(2):
        assert isinstance(shell.run_cell(TRAINING, store_history=True).error_in_exec, IndexError)
        shown, told = capsys.readouterr()
        assert "IndexError" in shown and "kernels.py" not in shown
        assert (told.count("fault[index-out-of-range] epoch 1, step 6"), "cross_entropy(model(x), y)" in told) == (
            1,
            True,
        )
        assert 'next: stepwatch.load_snapshot("' in told and "replay" not in told
    assert shell.run_cell("labels[42] = 0" + TRAINING).success
    assert outline() == [("failed", 6, [("index-out-of-range", [42])])] * 2 + [("finished", 12, [])]


def test_an_error_of_a_script_that_a_cell_runs_is_reported(shell, outline, tmp_path):
    (tmp_path / "train.py").write_text(TRAINING)
    shell.run_cell(f"stepwatch.watch(name=name)\nlabels[42] = 4\n%run -i {tmp_path / 'train.py'}")
    assert session.current.run.probe.steps == 0
    assert outline() == [("failed", 6, [("index-out-of-range", [42])])]


def test_a_mistake_in_a_cell_that_does_not_train_is_no_incident(shell, outline):
    shell.run_cell("stepwatch.watch(name=name)" + TRAINING)
    assert [shell.run_cell(cell).success for cell in ("plto(1)", "for", TRAINING)] == [False, False, True]
    assert outline() == [("finished", 24, [])]


def test_an_error_of_the_loop_itself_is_a_crash_and_ctrl_c_is_not(shell, outline):
    shell.run_cell("stepwatch.watch(name=name)")
    for error in ("KeyError", "KeyboardInterrupt"):
        shell.run_cell(f"def between(n):\n    if n == 2: raise {error}" + TRAINING)
    assert outline() == [("failed", 3, [("crash", [])]), ("interrupted", 3, [])]


def test_a_cells_last_step_is_sent_while_the_kernel_rests(shell, daemon, name):
    shell.run_cell("stepwatch.watch(name=name)" + TRAINING + "    if n == 4: break")
    assert wait_for(lambda: [run for run in daemon.runs() if (run.name, run.step) == (name, 5)])


@pytest.fixture
def sweep(tmp_path, monkeypatch):
    """Runs a function as `python train.py --multirun +kind=...` would."""

    def run(task, kinds):
        monkeypatch.chdir(tmp_path)
        quiet = ["hydra/job_logging=none", "hydra/hydra_logging=none", "hydra.job.chdir=true"]
        monkeypatch.setattr(sys, "argv", ["train.py", "--multirun", f"+kind={kinds}", *quiet])
        monkeypatch.setenv("HYDRA_MAIN_MODULE", "__main__")
        hydra.main(version_base=None)(task)()

    return run


def job(config):
    features, labels = classification(800)
    if config.kind == "missing":
        features[17] = math.nan
    elif config.kind == "label":
        labels[42] = 4
    elif config.kind == "rescaled":
        features, labels = features * 100 + 500, labels.clamp(max=1)
    fit(network(), loader_of(features, labels))
    if config.kind == "typo":
        print(config.knid)


def test_each_job_of_a_sweep_has_its_own_baselines(sweep, outline, daemon, name):
    stepwatch.watch(name=name)
    sweep(job, "plain,rescaled,plain")
    assert outline() == [("finished", 300, [])]
    (run,) = (run for run in daemon.runs() if run.name == name)
    assert {(step.job, (step.step - 1) // 100, step.epoch) for step in steps_of(daemon, run.id)} == {
        (n, n, 1) for n in range(3)
    }
    trials = [(trial.first_step, trial.config["hydra.kind"]) for trial in daemon.trials(run.id)]
    assert trials == [(1, "plain"), (101, "rescaled"), (201, "plain")]


def test_every_error_that_hydra_takes_is_reported(sweep, outline, name, capsys):
    stepwatch.watch(name=name)
    with pytest.raises(SystemExit):
        sweep(job, "missing,label,typo,plain")
    faults = [("nonfinite-input", [17]), ("index-out-of-range", [42]), ("crash", [])]
    assert outline() == [("failed", 306, faults)]
    assert capsys.readouterr().err.count("fault[") == 3


def test_an_error_that_hydra_raises_again_is_reported_once(sweep, outline, name, monkeypatch):
    monkeypatch.setenv("HYDRA_FULL_ERROR", "1")
    with pytest.raises(IndexError), stepwatch.watch(name=name):
        sweep(job, "label,label,plain")
    assert outline() == [("failed", 112, [("index-out-of-range", [42])] * 2)]


def test_jobs_that_call_watch_are_runs_of_their_own(sweep, outline, name):
    def watched_job(config):
        stepwatch.watch(name=f"{name} {config.kind}")
        job(config)

    with pytest.raises(SystemExit):
        sweep(watched_job, "label,plain")
    assert outline() == [("failed", 6, [("index-out-of-range", [42])]), ("finished", 100, [])]


def test_each_fold_of_a_plain_loop_is_judged_afresh(outline, name):
    stepwatch.watch(name=name)
    for kind in ("plain", "rescaled", "missing", "plain", "label"):
        try:
            job(type("Config", (), {"kind": kind}))
        except IndexError as error:
            session.current.escaped(error)
    assert outline() == [("failed", 406, [("nonfinite-input", [17]), ("index-out-of-range", [42])])]
