"""Each framework's real trainer, through its callback and under plain watching alike."""

import contextlib
import math
import pickle
import shutil
from pathlib import Path
from typing import NamedTuple

import lightning.pytorch
import pytest
import pytorch_lightning
import torch
from ignite.engine import Engine, Events, create_supervised_evaluator, create_supervised_trainer
from ignite.handlers import FastaiLRFinder
from ignite.metrics import Accuracy
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.nn import functional as F
from typer.testing import CliRunner

import stepwatch
from stepwatch.cli.commands import app
from stepwatch.integrations import ignite as for_ignite
from stepwatch.integrations import lightning as for_lightning
from stepwatch.integrations import transformers as for_transformers
from stepwatch.probe.lifecycle import session
from stepwatch.probe.runtime.patches import Patches
from stepwatch.schema.records import new_id
from stepwatch.schema.summaries import Window
from support import trainers
from support.records import steps_of
from support.trainers import BATCHES, Job
from support.watching import (
    Watched,
    classification,
    fit,
    is_finite,
    loader_of,
    network,
    same_weights,
    wait_for_delivery,
)
from support.workspace import wait_for

pytestmark = pytest.mark.filterwarnings("ignore")


class Framework(NamedTuple):
    train: object
    first_epoch: int
    metrics: tuple[str, str] = ("objective", "score")


FRAMEWORKS = {
    "lightning": Framework(trainers.with_lightning, 0),
    "pytorch_lightning-manual": Framework(trainers.with_pytorch_lightning_by_hand, 0),
    "ignite": Framework(trainers.with_ignite, 1),
    "ignite-custom": Framework(trainers.with_custom_engine, 1),
    "transformers": Framework(trainers.with_transformers, 0, ("loss", "eval_loss")),
    "accelerate": Framework(trainers.with_accelerate, 1),
}
each_framework = pytest.mark.parametrize("framework", FRAMEWORKS.values(), ids=FRAMEWORKS)
each_way = pytest.mark.parametrize("way", ["callback", "plain"])
resumable = pytest.mark.parametrize("framework", [FRAMEWORKS["lightning"], FRAMEWORKS["transformers"]], ids=["l", "hf"])


@pytest.fixture
def job(tmp_path):
    return Job(tmp_path / "job")


@pytest.fixture
def watched(daemon):
    return Watched(daemon, new_id())


@contextlib.contextmanager
def watching(way, job, watched, **options):
    """An exception is handed over as the interpreter would at the end of a script."""
    options = {"name": watched.name} | options
    job.callback = options if way in ("callback", "both") else None
    torch.manual_seed(0)
    if way != "callback":
        stepwatch.watch(**options)
    try:
        yield
        assert way != "callback" or session.current is None
    except BaseException as error:
        if session.current:
            session.current.escaped(error)
        raise
    finally:
        if session.current:
            session.current.close()
        wait_for_delivery()


def train(framework, way, job, watched, **options):
    with watching(way, job, watched, **options):
        return framework.train(job)


def metric(watched, name):
    """By step, as the dashboard gets it."""
    both = [watched.client.series(watched.run.id, "metrics", Window(phase=phase)) for phase in ("train", "eval")]
    return {each.first: each.values[name].mean for series in both for each in series.stretches if name in each.values}


def tensorboard(folder):
    """The tags of all scalars, and the text of all findings."""
    tags, texts = set(), []
    for path in folder.rglob("events.out.*"):
        events = EventAccumulator(str(path)).Reload()
        tags |= set(events.Tags()["scalars"])
        findings = [tag for tag in events.Tags()["tensors"] if tag.startswith("stepwatch")]
        texts += [event.tensor_proto.string_val[0].decode() for tag in findings for event in events.Tensors(tag)]
    return tags, texts


def checkpoints(folder):
    kinds = (".ckpt", ".safetensors", ".pt")
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.suffix in kinds}


@each_framework
@each_way
def test_training_is_bit_identical_and_every_batch_streams(framework, way, job, watched):
    torch.manual_seed(0)
    bare, saved, logged = framework.train(job), checkpoints(job.folder), tensorboard(job.folder)
    shutil.rmtree(job.folder)
    assert same_weights(train(framework, way, job, watched), bare)
    assert (checkpoints(job.folder) == saved, tensorboard(job.folder)) == (True, logged)
    expected = [(n + 1, framework.first_epoch + n // BATCHES) for n in range(2 * BATCHES)]
    assert [(step.step, step.epoch) for step in watched.steps()] == expected
    assert all(step.loss > 0 and step.gradient_norm > 0 and step.learning_rate == 0.01 for step in watched.steps()[2:])
    assert {step.step for step in watched.steps("eval")} >= {6, 12}
    steps_each = 1 if framework.train in (trainers.with_ignite, trainers.with_custom_engine) else job.accumulation
    assert [step.update for step in watched.steps()] == [n // steps_each + 1 for n in range(2 * BATCHES)]
    assert (watched.incidents, watched.run.status) == ([], "finished")
    each_step, each_epoch = (metric(watched, name) for name in framework.metrics)
    assert len(each_step) >= BATCHES
    assert all(0.1 < value < 3 for value in (*each_step.values(), *each_epoch.values()))
    assert sorted(each_epoch) == [6, 12]
    if framework.train is trainers.with_lightning:
        assert sorted(metric(watched, "mean objective")) == [6, 12]


@each_framework
@pytest.mark.parametrize("way", ["plain", "both"])
def test_a_nan_is_traced_to_its_sample_once_and_reaches_tensorboard(framework, way, job, watched):
    job.training[0][17] = math.nan
    assert not is_finite(train(framework, way, job, watched))
    fault = watched.fault
    assert (fault.rule, fault.samples, fault.epoch) == ("nonfinite-input", [17], framework.first_epoch)
    tags, (text,) = tensorboard(job.folder)
    assert (any(tag.endswith("stepwatch/nonfinite-input") for tag in tags), "sample 17" in text) == (True, True)


@pytest.mark.parametrize("name", ["lightning", "transformers", "accelerate"])
def test_a_nan_before_the_first_update_is_traced_to_its_sample(name, job, watched):
    job.accumulation, job.epochs = BATCHES, 1
    job.training[0][17] = math.nan
    train(FRAMEWORKS[name], "callback", job, watched)
    assert (watched.fault.samples, watched.fault.step < BATCHES) == ([17], True)


@pytest.mark.parametrize("name", ["lightning", "transformers", "accelerate"])
def test_a_frameworks_own_mixed_precision_is_untouched_and_kept_in_the_diagnosis(name, job, watched):
    job.bf16, job.epochs = True, 1
    torch.manual_seed(0)
    bare = FRAMEWORKS[name].train(job)
    assert same_weights(train(FRAMEWORKS[name], "callback", job, Watched(watched.client, new_id())), bare)
    # Finite in float32, and rounded up to Inf in bfloat16.
    job.training[0][17] = 3.4e38
    train(FRAMEWORKS[name], "callback", job, watched)
    assert (watched.fault.samples, watched.fault.module) == ([17], "net.0" if name != "accelerate" else "0")
    assert "bfloat16" in watched.text


def test_the_trainers_count_over_a_round_of_accumulation_does_not_join_its_batches(job, watched):
    job.accumulation = 3
    train(FRAMEWORKS["transformers"], "plain", job, watched)
    assert [step.step for step in watched.steps()] == list(range(1, 13))
    own = [step.update_loss for step in watched.steps() if step.update_loss]
    assert own == pytest.approx([*metric(watched, "loss").values()], abs=1e-3)


def test_lightnings_short_last_round_of_accumulation_has_its_mean_loss(job, watched):
    job.accumulation = 4
    train(FRAMEWORKS["lightning"], "plain", job, watched)
    *_, fifth, sixth = watched.steps()
    assert sixth.update_loss == pytest.approx((4 * fifth.loss + 4 * sixth.loss) / 2)


def test_lightnings_accumulation_may_change_with_the_epoch(job, watched):
    package = lightning.pytorch
    with watching("plain", job, watched):
        trainer = trainers.lightning_trainer(package, job)
        trainer.callbacks.append(package.callbacks.GradientAccumulationScheduler({0: 3, 1: 2}))
        trainer.fit(trainers.lightning_module(package, job), *job.loaders())
    *_, fifth, sixth = watched.steps()
    assert sixth.update_loss == pytest.approx(fifth.loss + sixth.loss)
    assert {step.epoch for step in watched.steps("eval")} == {0, 1}


def test_a_range_test_of_the_learning_rate_is_not_watched(job, watched):
    from torch_lr_finder import LRFinder

    features, model = job.training[0], torch.nn.Linear(6, 1)
    optimizer, batches = torch.optim.SGD(model.parameters(), 1e-5), loader_of(features, features[:, :1])
    with watching("plain", job, watched):
        finder = LRFinder(model, optimizer, torch.nn.MSELoss())
        finder.range_test(batches, end_lr=1000, diverge_th=1e30)
        finder.reset()
        fit(model, batches, F.mse_loss, optimizer=optimizer)
    assert (len(watched.steps()), watched.incidents) == (BATCHES, [])


def test_the_trainers_count_after_a_resume_allows_for_a_short_last_round(job, watched):
    job.epochs, job.accumulation = 1, 4
    FRAMEWORKS["transformers"].train(job)
    job.epochs, job.resume = 2, True
    train(FRAMEWORKS["transformers"], "callback", job, watched)
    assert [step.step for step in watched.steps()] == list(range(7, 13))


def test_a_batch_that_lightning_passes_over_keeps_its_epoch(job, watched):
    class PassesOverTheLast(type(trainers.lightning_module(lightning.pytorch, job))):
        def training_step(self, batch, index):
            loss = super().training_step(batch, index)
            return loss if index < BATCHES - 1 else None

    with watching("callback", job, watched):
        trainers.lightning_trainer(lightning.pytorch, job).fit(PassesOverTheLast(), job.loaders()[0])
    assert [(step.step, step.epoch) for step in watched.steps()] == [(n + 1, n // BATCHES) for n in range(12)]


@each_framework
def test_skip_keeps_the_weights_finite(framework, job, watched):
    job.training[0][17] = math.nan
    assert is_finite(train(framework, "callback", job, watched, on_fault="skip"))
    assert (watched.fault.skipped_samples, watched.fault.occurrences) == ([17], 2)


@each_framework
def test_stop_raises_and_is_one_incident(framework, job, watched):
    job.training[0][17] = math.nan
    with pytest.raises(stepwatch.TrainingStopped):
        train(framework, "callback", job, watched, on_fault="stop")
    assert (watched.fault.samples, watched.run.status) == ([17], "failed")


@each_framework
@each_way
def test_an_error_in_validation_is_reported_and_not_swallowed(framework, way, job, watched):
    job.validation[1][40] = 4
    with pytest.raises(IndexError):
        train(framework, way, job, watched)
    assert (watched.fault.phase, watched.fault.step, watched.fault.samples) == ("eval", 6, [40])
    assert watched.run.status == "failed"
    assert "sample 40" in tensorboard(job.folder)[1][0]


@each_framework
def test_a_declared_range_is_checked(framework, job, watched):
    job.training[0][17, 2] = 50
    train(framework, "callback", job, watched, valid={"0": (-9, 9), "features": (-9, 9)})
    assert (watched.fault.rule, watched.fault.samples) == ("input-out-of-range", [17])


@each_framework
def test_ctrl_c_is_an_interruption(framework, job, watched, monkeypatch):
    def press():
        if session.current.run.probe.steps == 3:
            raise KeyboardInterrupt

    # Lightning has the process ignore a second Ctrl-C.
    monkeypatch.setattr("signal.signal", lambda *_: None)
    job.in_step = press
    with pytest.raises((KeyboardInterrupt, SystemExit)):
        train(framework, "callback", job, watched)
    assert (watched.run.status, watched.incidents) == ("interrupted", [])


@resumable
@each_way
def test_a_resume_continues_the_run_and_its_count(framework, way, job, watched):
    job.epochs = 1
    train(framework, way, job, watched)
    job.epochs, job.resume = 2, True
    with watching(way, job, watched, name=None):
        framework.train(job)
    assert [(step.step, step.epoch) for step in watched.steps()] == [(n + 1, n // BATCHES) for n in range(12)]
    assert (watched.run.status, watched.run.attempt, watched.incidents) == ("finished", 1, [])
    assert [step.attempt for step in (watched.steps()[0], watched.steps()[-1])] == [0, 1]
    assert "resumed (attempt 1)" in CliRunner().invoke(app, ["samples", watched.run.id]).stdout.splitlines()[-1]


@resumable
def test_a_resume_under_another_name_is_a_run_of_its_own(framework, job, watched):
    job.epochs = 1
    train(framework, "callback", job, watched)
    job.epochs, job.resume, branch = 2, True, Watched(watched.client, new_id())
    train(framework, "callback", job, branch)
    assert ([step.step for step in branch.steps()], watched.run.step) == (list(range(7, 13)), 6)


@resumable
def test_a_checkpoint_from_elsewhere_still_gives_the_count(framework, job, watched):
    job.epochs = 1
    framework.train(job)
    job.epochs, job.resume = 2, True
    train(framework, "callback", job, watched)
    assert [step.step for step in watched.steps()] == list(range(7, 13))


@resumable
def test_each_fold_is_judged_afresh(framework, job, watched):
    with watching("plain", job, watched):
        job.training[0][17] = math.nan
        framework.train(job)
        job.training[0][17], job.training[1][3] = 0, 4
        with pytest.raises(IndexError):
            framework.train(job)
    assert [(fault.samples, fault.caused_by) for fault in watched.incidents] == [([17], None), ([3], None)]
    assert {step.job for step in watched.steps() if step.step > 12} == {1}


@pytest.mark.parametrize(
    "kind", [for_lightning.StepwatchCallback, for_transformers.StepwatchCallback, for_ignite.StepwatchHandler]
)
def test_a_callback_checks_its_options_at_once_and_pickles(kind):
    with pytest.raises(stepwatch.StepwatchError, match="on_fault must be one of"):
        kind(on_fault="halt")
    assert vars(pickle.loads(pickle.dumps(kind(name="a")))) == vars(kind(name="a"))


def test_one_callback_serves_both_lightning_packages():
    callback = for_lightning.StepwatchCallback()
    assert isinstance(callback, lightning.pytorch.Callback) and isinstance(callback, pytorch_lightning.Callback)


def test_a_fault_in_lightnings_sanity_check_is_one_of_evaluation(job, watched):
    job.validation[1][9] = 4
    with pytest.raises(IndexError):
        train(FRAMEWORKS["lightning"], "callback", job, watched)
    assert (watched.fault.phase, watched.fault.step, watched.fault.samples) == ("eval", 0, [9])


def test_lightnings_test_continues_the_run_of_its_fit(job, watched):
    with watching("callback", job, watched):
        model, trainer = (
            trainers.lightning_module(lightning.pytorch, job),
            trainers.lightning_trainer(lightning.pytorch, job),
        )
        trainer.fit(model, job.loaders()[0])
        (result,) = trainer.test(model, job.loaders()[1], verbose=False)
    assert (metric(watched, "score"), watched.run.status) == ({12: pytest.approx(result["score"])}, "finished")
    assert {step.epoch for step in watched.steps("eval")} <= {None, watched.run.epoch}


def test_lightnings_callback_follows_it_through_public_hooks(job, watched, monkeypatch):
    around = Patches.around
    monkeypatch.setattr(Patches, "around", lambda *args: args[2].startswith("_call_") or around(*args))
    train(FRAMEWORKS["lightning"], "callback", job, watched)
    assert [step.epoch for step in steps_of(watched.client, watched.run.id)] == [0] * BATCHES + [1] * BATCHES
    assert watched.run.status == "finished"


@each_way
def test_a_callback_before_ours_may_stop_lightning_at_a_batchs_end(way, job, watched):
    class Enough(lightning.pytorch.Callback):
        def on_train_batch_end(self, trainer, *args):
            if trainer.global_step == 3:
                raise TimeoutError

    job.callback = {"name": watched.name} if way == "callback" else None
    trainer = trainers.lightning_trainer(lightning.pytorch, job)
    trainer.callbacks.insert(0, Enough())
    if way == "plain":
        stepwatch.watch(name=watched.name)
    with pytest.raises(TimeoutError):
        trainer.fit(trainers.lightning_module(lightning.pytorch, job), *job.loaders())
    session.current.close()
    wait_for_delivery()
    assert (watched.run.step, watched.run.status, watched.incidents) == (3, "finished", [])


def test_the_trainers_evaluate_continues_the_run_of_its_train(job, watched):
    with watching("callback", job, watched):
        trainer = trainers.transformers_trainer(job)
        trainer.train()
        result = trainer.evaluate(metric_key_prefix="test")
    assert (metric(watched, "test_loss"), watched.run.status) == ({12: pytest.approx(result["test_loss"])}, "finished")


@resumable
def test_a_pruned_trial_is_no_fault_and_the_next_is_another_run(framework, job, watched):
    class TrialPruned(Exception):
        pass

    def prune(*args, **kwargs):
        raise TrialPruned

    job.callback = {"name": watched.name}
    with pytest.MonkeyPatch.context() as patch, pytest.raises(TrialPruned):
        patch.setattr(for_lightning.StepwatchCallback, "on_validation_end", lambda _, t, m: t.global_step and prune())
        patch.setattr(for_transformers.StepwatchCallback, "on_evaluate", prune)
        framework.train(job)
    second = Watched(watched.client, new_id())
    train(framework, "callback", job, second)
    assert (watched.run.step, second.run.step, watched.incidents + second.incidents) == (6, 12, [])


@each_way
def test_lightnings_tuner_may_diverge(way, job, watched):
    with watching(way, job, watched):
        model = trainers.lightning_module(lightning.pytorch, job)
        trainer = trainers.lightning_trainer(lightning.pytorch, job, default_root_dir=job.folder)
        job.folder.mkdir()
        search = {"min_lr": 1e-3, "max_lr": 1e37, "num_training": 30, "early_stop_threshold": None}
        lightning.pytorch.tuner.Tuner(trainer).lr_find(model, job.loaders()[0], update_attr=False, **search)
        trainer.fit(model, job.loaders()[0])
    assert (watched.incidents, watched.run.step) == ([], 12)


def test_an_error_in_a_search_is_said_to_be_unwatched(watch):
    def search():
        model, (features, labels) = network(), classification()
        optimizer = torch.optim.SGD(model.parameters(), 1e-3)
        trainer = create_supervised_trainer(model, optimizer, F.cross_entropy)
        with FastaiLRFinder().attach(trainer, {"model": model, "optimizer": optimizer}, num_iter=10) as searching:
            searching.run(loader_of(features, labels + 1))

    assert "run once without it" in watch(search, raises=IndexError).fault.fix


def test_ignites_finder_may_diverge(watch):
    def search():
        model, batches = network(), loader_of(*classification())
        optimizer = torch.optim.SGD(model.parameters(), 1.0)
        trainer, finder = create_supervised_trainer(model, optimizer, F.cross_entropy), FastaiLRFinder()
        limits = {"start_lr": 1e30, "end_lr": 1e38, "num_iter": 10, "diverge_th": 1e38}
        with finder.attach(trainer, {"model": model, "optimizer": optimizer}, **limits) as searching:
            searching.run(batches)
        trainer.run(batches)

    result = watch(search)
    assert (result.incidents, result.run.step) == ([], 12)


def test_ignites_evaluations_of_two_datasets_keep_their_metrics_apart(watch):
    def evaluate_twice():
        model, loaders, found = network(), [loader_of(*classification()) for _ in range(2)], []
        trainer = create_supervised_trainer(model, torch.optim.SGD(model.parameters(), 0.1), F.cross_entropy)
        evaluator = create_supervised_evaluator(model, metrics={"accuracy": Accuracy()})
        trainer.on(Events.EPOCH_COMPLETED)(lambda: found.extend(evaluator.run(x).metrics["accuracy"] for x in loaders))
        trainer.run(loaders[0], max_epochs=2)
        return found

    result = watch(evaluate_twice)
    logged = [metric(result, name)[step] for step in (12, 24) for name in ("accuracy", "accuracy 2")]
    assert logged == pytest.approx(result.result)


def test_an_error_that_ignites_own_handler_takes_stays_taken(daemon):
    engine, taken = Engine(lambda engine, batch: 1 / batch), []
    engine.add_event_handler(Events.EXCEPTION_RAISED, lambda engine, error: taken.append(error))
    for_ignite.StepwatchHandler().attach(engine)
    engine.run([1, 0], max_epochs=2)
    assert (len(taken), session.current) == (2, None)


def test_nothing_is_left_patched(job, watched):
    owners = (lightning.pytorch.Trainer, lightning.pytorch.trainer.call, Engine)
    before = [dict(vars(owner)) for owner in owners]
    train(FRAMEWORKS["lightning"], "plain", job, watched)
    assert [dict(vars(owner)) for owner in owners] == before


def test_a_frameworks_metrics_add_no_wait_on_a_device(workspace):
    path = workspace.write(
        "train.py",
        """
        import torch, stepwatch
        from ignite.engine import Engine
        from support.simulated_device import SIM, counters

        def waits(logs):
            def update(engine, batch):
                loss = model(batch.to(SIM)).square().mean()
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                engine.state.metrics = {"twice": loss.detach() * 2} if logs else {}

            model = torch.nn.Linear(4, 1).to(SIM)
            optimizer, before = torch.optim.SGD(model.parameters(), 0.1), counters.waits
            with stepwatch.watch():
                Engine(update).run(torch.utils.data.DataLoader(torch.rand(40, 4), 2))
            return counters.waits - before

        print(waits(False), waits(True))
        """,
    )
    done = workspace.python(path, env={"PYTHONPATH": str(Path(__file__).parents[1])})
    assert done.returncode == 0, done.stderr
    without, with_metrics = map(int, done.stdout.split())
    # The last step's metric has no later update to be read with.
    assert 20 <= without <= with_metrics <= without + 1
    client = workspace.client()
    (run,) = wait_for(lambda: [run for run in client.runs()[1:] if run.status == "finished"])
    steps = steps_of(client, run.id)
    assert [step.metrics["twice"] for step in steps] == pytest.approx([2 * step.loss for step in steps])
    assert len(steps) == 20
