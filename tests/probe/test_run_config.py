"""A run records its settings and source, and `diff`, `trials`, `wait` and an incident tell of them."""

import argparse
import collections
import dataclasses
import enum
import json
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import optuna
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader
from typer.testing import CliRunner

from stepwatch.cli.commands import app
from stepwatch.daemon.time_left import planned_steps
from stepwatch.probe.config import environment, script
from stepwatch.probe.config.values import flatten
from stepwatch.report.final_values import final_values
from support import trainers
from support.watching import classification, fit, loader_of, network
from support.workspace import wait_for

TRAIN = """
import argparse, os, torch
from net import build
SMOOTHING = 0.1
API_KEY: str = "hunter2-in-the-source"

def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--lr", type=float, default=0.1)
    parser.add_argument("--db-password", default="hunter2-by-default")
    parser.add_argument("--data", default="patient_5.pt")
    parser.add_argument("--config")
    args = parser.parse_args()
    torch.manual_seed(3)
    x = torch.randn(32, 4) * float(os.environ.get("SPREAD", 1))
    model = build()
    optimizer = torch.optim.SGD(model.parameters(), args.lr)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    for batch in torch.utils.data.DataLoader(x, 8, shuffle=True):
        optimizer.zero_grad()
        model(batch).mean().backward()
        optimizer.step()
        scheduler.step()

main()
"""
NET = "import torch\n\ndef build():\n    return torch.nn.Linear(4, 2)\n"


def command(workspace, *words):
    done = CliRunner().invoke(app, words, env={"STEPWATCH_HOME": str(workspace.home.root)}, catch_exceptions=False)
    return json.loads(done.stdout) if "--json" in words else done.stdout


@pytest.fixture
def project(workspace):
    workspace.write("train.py", TRAIN)
    workspace.write("net.py", NET)
    return workspace


def test_two_runs_are_compared_and_an_incident_says_what_has_changed(project, receiver):
    project.write("job.yaml", "depth: 2\npassword: hunter2-in-yaml\n")
    project.stepwatch("run", "train.py", "--config", "job.yaml", env={"SPREAD": "1"})
    project.write("net.py", NET.replace("4, 2", "4, 2, bias=False"))
    project.write("job.yaml", "depth: 3\npassword: hunter2-in-yaml\n")
    words = ["--config", "job.yaml", "--lr", "0.5", "--db-password", "hunter2-given"]
    project.stepwatch("run", "--webhook", receiver.url, "train.py", *words, env={"SPREAD": "1e39"})
    alert = wait_for(lambda: receiver.received)[0]
    first, second = project.runs()
    expected = {
        **{"args.lr": 0.1, "args.db_password": "REDACTED", "script.SMOOTHING": 0.1, "env.SPREAD": "1"},
        **{"optimizer.class": "SGD", "optimizer.lr": 0.1, "scheduler.class": "StepLR", "scheduler.gamma": 0.5},
        **{"loader.batch_size": 8, "loader.batches": 4, "loader.shuffle": True, "dataset.length": 32},
        **{"model.parameters": 10, "model.dtype": "float32", "torch.seed": 3, "version.torch": torch.__version__},
    }
    assert {name: first["config"].get(name) for name in expected} == expected
    assert alert["compared_with"] == first["id"]
    assert alert["changes"] == [
        "args.lr was 0.1, now 0.5",
        "env.SPREAD was 1, now 1e39",
        "job.yaml has changed at line 1",
        "net.py has changed at line 4",
        "model.parameters was 10, now 8",
    ]
    assert "since the last run with no incident: args.lr was 0.1, now 0.5; " in command(project, "show", "last")
    assert "args.lr=0.5 env.SPREAD=1e39" in command(project, "runs")
    text = command(project, "diff")
    assert "+    return torch.nn.Linear(4, 2, bias=False)" in text and " password: REDACTED" in text
    project.stop_daemon()
    assert command(project, "diff") == text
    project.write("train.py", TRAIN.replace("SMOOTHING", "EASING"))
    project.stepwatch("run", "train.py")
    text = command(project, "diff", second["id"], "last") + json.dumps(project.runs())
    assert 'API_KEY: str = "REDACTED"' in text and "hunter2" not in text


def test_private_runs_keep_numbers_and_digests_but_no_text(project):
    for data in ("patient_5.pt", "patient_6.pt"):
        project.stepwatch("run", "--capture", "indices", "train.py", "--data", data)
        project.write("net.py", NET + "# patient_7.pt\n")
    found = command(project, "diff", "--json")
    assert [change["name"] for change in found["settings"]] == ["args.data"]
    assert found["sources"] == [{"path": "net.py", "kind": "changed", "lines": []}]
    assert (found["parting"], found["steps_compared"], found["first"]["run"]["config"]["args.lr"]) == (None, 4, 0.1)
    project.stop_daemon()
    assert b"patient_" not in project.home.database.read_bytes()


def test_the_commit_is_read_without_touching_the_repository(tmp_path, program):
    def git(*words):
        identity = ["-c", "user.name=a", "-c", "user.email=a@example.org", "-c", "commit.gpgsign=false"]
        return subprocess.check_output([program("git"), *identity, *words], cwd=tmp_path, text=True).strip()

    git("init", "-q")
    assert environment.ask_for_commit(tmp_path)() == {}
    (tmp_path / "a.py").write_text("1")
    git("add", ".")
    git("commit", "-qm", "a")
    (tmp_path / "untracked.log").touch()
    assert environment.ask_for_commit(tmp_path)() == {"git.commit": git("rev-parse", "HEAD"), "git.dirty": False}
    (tmp_path / "a.py").write_text("22")
    index = (tmp_path / ".git" / "index").read_bytes()
    assert environment.ask_for_commit(tmp_path)()["git.dirty"] and (tmp_path / ".git" / "index").read_bytes() == index


def test_git_is_not_started_while_the_script_may_be_opening_a_locked_file(workspace, program):
    path = workspace.write(
        "train.py",
        """
        import sys, threading, torch

        def note(event, details):
            if event == "subprocess.Popen" and "status" in details[1]:
                print(threading.get_ident() == threading.main_thread().ident)

        sys.addaudithook(note)
        torch.nn.Linear(1, 1)(torch.ones(1)).backward()
        """,
    )
    subprocess.run([program("git"), "init", "-q"], cwd=workspace.folder, check=True)
    assert workspace.stepwatch("run", path).stdout.split() == ["True"]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("train", [trainers.with_lightning, trainers.with_ignite, trainers.with_transformers])
def test_a_trainers_settings_say_how_long_its_run_is(watch, tmp_path, train):
    run = watch(lambda: train(trainers.Job(tmp_path))).run
    assert run.trials == 1 and {"optimizer.lr", "model.parameters", "loader.batch_size"} <= run.config.keys()
    assert any(name.startswith("trainer.") for name in run.config) and planned_steps(run.config) == run.step


def trials_of(watched):
    return watched.client.trials(watched.run.id)


def test_each_trial_of_a_study_has_its_own_steps_and_settings(watch):
    def objective(trial):
        rate = trial.suggest_float("rate", 0.01, 0.1)
        # The same model each time, so only the study tells the trials apart.
        fit(model, loader_of(*classification(24)), optimizer=torch.optim.SGD(model.parameters(), rate))
        return rate

    model, study = network(), optuna.create_study(sampler=optuna.samplers.RandomSampler(0))
    watched = watch(lambda: study.optimize(objective, n_trials=3))
    assert [
        (t.first_step, t.last_step, t.config["trial.rate"], t.config["optimizer.lr"]) for t in trials_of(watched)
    ] == [(3 * n + 1, 3 * n + 3, trial.value, trial.value) for n, trial in enumerate(study.trials)]
    listing = CliRunner().invoke(app, ["trials", watched.run.id]).stdout
    assert f"trial.rate={study.trials[1].value}" in listing.splitlines()[2]
    text = CliRunner().invoke(app, ["diff", f"{watched.run.id}:1", f"{watched.run.id}:3"]).stdout
    assert f"trial.rate was {study.trials[0].value}, now {study.trials[2].value}" in text
    assert "the runs first differ at step 1 and step 7" in text
    assert "name two different runs" in str(CliRunner().invoke(app, ["diff", *[watched.run.id] * 2]).exception)
    assert "has no trial 4" in str(CliRunner().invoke(app, ["diff", f"{watched.run.id}:4", watched.run.id]).exception)


@pytest.mark.parametrize("has_loader", [True, False])
def test_a_hand_written_sweep_is_told_apart_by_its_models(watch, has_loader):
    def sweep():
        for depth in (1, 2, 3):
            model = nn.Sequential(*(nn.Linear(6, 6) for _ in range(depth)))
            fit(model, loader_of(*classification(96)) if has_loader else [classification(8) for _ in range(12)])
            with torch.no_grad():
                model.eval()(torch.ones(1, 6))

    found = [(t.first_step, t.config["model.parameters"], "model2.class" in t.config) for t in trials_of(watch(sweep))]
    assert found == [(1, 42, False), (13, 84, False), (25, 126, False)]


def validate(model, loader):
    with torch.no_grad():
        losses = [nn.CrossEntropyLoss()(model.eval()(x), y).item() for x, y in loader]
    model.train()
    return sum(losses) / len(losses)


def finals_of(watched):
    return [final_values(watched.client, watched.run.id, trial) for trial in trials_of(watched)]


@pytest.mark.parametrize("has_loader", [True, False])
def test_what_a_fold_evaluates_before_it_trains_is_no_final_value_of_the_fold_before(watch, has_loader):
    def folds(run):
        held_out, scores = loader_of(*classification(24)), []
        for _ in range(3):
            model = network()
            run.log(score=validate(model, held_out))
            fit(model, loader_of(*classification(96)) if has_loader else [classification(8) for _ in range(12)])
            scores.append(validate(model, held_out))
            run.log(score=scores[-1])
        return scores

    watched = watch(folds)
    for name in ("score", "mean loss of the validation batches"):
        assert [final[name] for final in finals_of(watched)] == pytest.approx(watched.result)


def test_what_is_logged_once_a_new_optimizer_exists_is_that_trials(watch):
    def sweep(run):
        for rate in (0.5, 0.25, 0.125):
            optimizer = torch.optim.SGD((model := network()).parameters(), rate)
            run.log(rate=rate)
            fit(model, loader_of(*classification(96)), optimizer=optimizer)

    assert [final["rate"] for final in finals_of(watch(sweep))] == [0.5, 0.25, 0.125]


def test_a_validation_with_no_loader_that_logs_each_batch_has_their_mean(watch):
    def train(run):
        model = fit(network(), loader_of(*classification(24))).eval()
        with torch.no_grad():
            for number in range(3):
                x_val, y_val = classification(8)
                nn.CrossEntropyLoss()(model(x_val + number), y_val)
                run.log(number=number)

    assert finals_of(watch(train))[0]["mean number of the batches"] == 1


def test_what_a_study_logs_goes_to_its_own_trial_and_a_refit_is_none_of_them(watch):
    def search(run):
        def objective(trial):
            trial.suggest_float("rate", 0.01, 0.1)
            run.log(number=trial.number, score=-1)
            if trial.number != 1:
                fit(network(), loader_of(*classification(24)))
                trial.suggest_float("threshold", 0, 1)
                run.log(score=10 + trial.number)
            return 0

        optuna.create_study().optimize(objective, n_trials=3)
        fit(network(), loader_of(*classification(24)))

    watched = watch(search)
    found = [(final.get("number"), final.get("score")) for final in finals_of(watched)]
    assert found == [(0, 10), (2, 12), (None, None)]
    assert [trial.config.get("trial.number") for trial in trials_of(watched)] == [0, 2, None]


def test_every_metric_has_a_final_value_and_a_mean_is_called_one(watch):
    def train(run):
        model = fit(network(), loader_of(*classification(24)))
        with torch.no_grad():
            for number, (x, _) in enumerate(loader_of(*classification(24))):
                model.eval()(x)
                run.log(seen=number)
        for number in range(300):
            run.log(**{f"class {number}": number})

    (final,) = finals_of(watch(train))
    assert (final["mean seen of the batches"], final["class 299"], "seen" in final) == (1, 299, False)


def test_a_sweep_that_fails_early_is_compared_with_the_same_trial(workspace):
    path = workspace.write(
        "sweep.py",
        """
        import sys, torch
        for rate in (0.3, 0.2, 0.1):
            model = torch.nn.Linear(1, 1)
            optimizer = torch.optim.SGD(model.parameters(), rate)
            for step in range(12):
                model(torch.ones(1) * (1 / (5 - step) if sys.argv[1] == "--divide=1" else 1)).backward()
                optimizer.step()
                optimizer.zero_grad()
        """,
    )
    assert [workspace.stepwatch("run", path, f"--divide={n}").returncode for n in (0, 1)] == [0, 1]
    assert [incident["changes"] for incident in workspace.incidents()] == [["args.divide was 0, now 1"]]
    assert "optimizer.lr" not in workspace.stepwatch("diff").stdout


def test_models_that_take_turns_and_a_renewed_optimizer_are_one_trial(watch):
    def train():
        models = network(), network()
        for turn in range(30):
            fit(models[turn % 2], loader_of(*classification(8)))

    (trial,) = trials_of(watch(train))
    assert {"model2.class", "optimizer2.class"} <= trial.config.keys() and "optimizer3.class" not in trial.config


@pytest.mark.parametrize(
    ("change", "step", "words"),
    [
        (lambda x, y: x[20, 0].fill_(9), 3, "in field 0, the maximum was"),
        (lambda x, y: x.copy_(x.flip(1)), 1, "the same statistics but not the same values"),
        (lambda x, y: y[30].copy_((y[30] + 1) % 4), 4, "among the labels"),
    ],
)
def test_a_change_in_the_data_is_named_with_its_step(watch, change, step, words):
    def train(change):
        features, labels = classification()
        change(features, labels)
        fit(network(), zip(features.split(8), labels.split(8), strict=True))

    first, second = watch(lambda: train(lambda x, y: None)), watch(lambda: train(change))
    found = first.client.difference(first.run.id, second.run.id, None, None)
    assert (found.settings, found.parting.step, found.parting.cause) == ([], step, "data")
    assert words in found.parting.summary


def test_wait_returns_at_each_incident_and_at_the_end(watch, daemon):
    def wait(run, *options):
        done = CliRunner().invoke(app, ["wait", run, "--json", *options], catch_exceptions=False)
        return done.exit_code, json.loads(done.stdout)

    def train(run):
        fit(network(), DataLoader([*zip(*classification(16), strict=True)], 8))
        own = wait_for(lambda: [each for each in daemon.runs() if each.id not in before and each.step])[0].id
        status, answer = wait(own, "--timeout", "0")
        assert (status, answer["event"], answer["seen"]) == (124, "timeout", 0)
        threading.Timer(0.1, run.alert, ["look here"]).start()
        status, answer = wait(own, "--seen", "0", "--timeout", "60")
        assert (status, answer["event"], answer["incident"]["summary"], answer["seen"]) == (
            0,
            "incident",
            "look here",
            1,
        )
        assert wait(own, "--timeout", "0")[1]["event"] == "timeout"

    before = {run.id for run in daemon.runs()}
    status, answer = wait(watch(train).run.id)
    assert (status, answer["event"], answer["run"]["status"]) == (0, "end", "finished")


class Mode(enum.Enum):
    FAST = 1


@dataclasses.dataclass
class Nested:
    paths: tuple = (Path("a"), "b")
    mode: Mode = Mode.FAST


class Touchy:
    def __repr__(self):
        raise AssertionError("no code of the user's may run")


def test_any_settings_become_a_flat_table_of_plain_values():
    loop = {"_hidden": 1, "_target_": nn.Linear}
    values = argparse.Namespace(
        nested=Nested(), big=2**70, limit=float("inf"), rate=np.float32(0.5), many=[0] * 99, thing=Touchy(), loop=loop
    )
    values.stages, values.marks = [{"epochs": 1}], collections.Counter([30, 60])
    assert flatten("a", values) == {
        **{"a.nested.paths": "[a, b]", "a.nested.mode": "FAST", "a.big": "int", "a.limit": "inf", "a.rate": 0.5},
        **{
            "a.many": "99 items (checksum ad8a)",
            "a.thing": "Touchy",
            "a.loop._target_": "Linear",
            "a.stages.0.epochs": 1,
        },
        "a.marks": "[30, 60]",
    }
    loop["loop"] = loop
    assert len(flatten("a", loop)) < 10


def test_arguments_are_read_where_no_parser_was_seen():
    words = ["data.csv", "--lr", "-1e-3", "--batch-size=8", "--amp", "-o", "out", "+model.depth=2"]
    found = {name: value for name, value in script.ScriptSettings().read(words).items() if name.startswith("args.")}
    assert found == {"args.lr": -0.001, "args.batch_size": 8, "args.amp": True, "args.o": "out", "args.model.depth": 2}


@pytest.mark.parametrize(
    ("config", "steps"),
    [
        ({"args.epochs": 3, "loader.batches": 10, "args.warmup_epochs": 1}, 30),
        ({"script.EPOCHS": 3, "loader.batches": 10, "script.cfg.max_steps": 12}, 12),
        ({"args.max_iters": 100, "args.gradient_accumulation_steps": 4}, 400),
        ({"trainer.num_train_epochs": 3.0, "trainer.max_steps": 500, "loader.batches": 10}, 500),
        ({"trainer.max_epochs": -1, "trainer.max_steps": -1, "args.epochs": 3, "loader.batches": 10}, None),
        ({"hydra.a.epochs": 3, "hydra.b.epochs": 5, "loader.batches": 10}, None),
        ({"args.epochs": 3}, None),
        ({"args.epochs": 3, "args.steps_per_epoch": 5, "loader.batches": 10}, 15),
        ({"args.epochs": 3, "args.steps_per_epoch": 5, "args.accum": 2, "loader.batches": 10}, 30),
        ({"args.epochs": 3, "args.n_folds": 5, "loader.batches": 10}, None),
        ({"args.epochs": 3, "args.n_folds": 5, "args.fold": 0, "loader.batches": 10}, 30),
        ({"args.epochs": 100, "args.start_epoch": 94, "args.resume": "last.pt", "loader.batches": 10}, 60),
        ({"args.epochs": 100, "args.start_epoch": 0, "args.resume": "last.pt", "loader.batches": 10}, None),
        ({"args.epochs": 3, "args.start_epoch": 1, "args.resume": "", "loader.batches": 10}, 30),
    ],
)
def test_a_runs_length_is_known_only_from_settings_that_agree(config, steps):
    assert planned_steps(config) == steps


EDITING = """
import os, pathlib, sys, torch, typer
import net

def main(config: str, rate: float = 0.1, password: str = typer.Option("", "--password", "-p"),
         login: str = typer.Option("", envvar="LOGIN")):
    with open("fixed.yaml") as file, open("written.yaml", "w") as written:
        written.write(file.read() + str(os.getpid()))
    open("written.yaml").close()
    for name in ("net.py", "fixed.yaml", config):
        pathlib.Path(name).write_text(pathlib.Path(name).read_text() + "# edited while the data loads\\n")
    os.chdir("configs")
    model = net.build()
    for _ in range(3):
        model(torch.ones(4)).sum().backward()

typer.run(main)
"""


@pytest.mark.fresh_python
def test_files_are_recorded_as_the_script_read_them_and_a_command_with_its_defaults(project):
    project.write("train.py", EDITING)
    project.write("fixed.yaml", "depth: 2\n")
    project.write("configs/base.json", "{}\n")
    for _ in range(2):
        project.stepwatch("run", "train.py", "configs/base.json", "-p", "hunter2-short", env={"LOGIN": "hunter2"})
    found = command(project, "diff", "--json")
    changes = {each["path"]: [line for line in each["lines"] if "edited" in line] for each in found["sources"]}
    assert changes == {
        "configs/base.json": [edit := "+# edited while the data loads"],
        "fixed.yaml": [],
        "net.py": [edit],
    }
    assert found["first"]["run"]["config"]["args.rate"] == 0.1
    assert "hunter2" not in json.dumps(project.runs())


def test_settings_are_read_from_a_dataclass_that_guards_its_attributes():
    @dataclasses.dataclass(slots=True)
    class Guarded:
        width: int = 4

        def __getattribute__(self, name):
            raise RuntimeError("ask each layer")

    assert flatten("model", Guarded()) == {"model.width": 4}


def test_a_change_in_a_long_list_shows():
    weights = [1.0] * 20
    assert flatten("weights", weights) == flatten("weights", [*weights]) != flatten("weights", [*weights[1:], 2.0])


def test_the_final_validation_loss_leaves_out_a_test_and_an_earlier_pass(watch):
    def train():
        model, validation, test = network(), loader_of(*classification(24)), loader_of(*classification(32))
        fit(model, loader_of(*classification()))
        means = []
        with torch.no_grad():
            for loader in (validation, validation, test):
                model[2].weight *= 3
                means.append(sum(nn.CrossEntropyLoss()(model.eval()(x), y).item() for x, y in loader) / len(loader))
        return means

    watched = watch(train)
    final = final_values(watched.client, watched.run.id)
    assert final["mean loss of the validation batches"] == pytest.approx(watched.result[1])


@pytest.mark.fresh_python
def test_a_job_script_that_sets_pythonpath_is_still_watched(project, program):
    project.stepwatch("run", "--", program("env"), "PYTHONPATH=.", sys.executable, "train.py")
    assert [run["step"] for run in project.runs()] == [4]
