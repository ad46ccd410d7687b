"""The Lightning callback and the Ignite handler, with the real trainers."""

import lightning
import pytest
import torch
from ignite.engine import Events, create_supervised_evaluator, create_supervised_trainer
from torch.nn import functional as F

from stepwatch.integrations.ignite import StepwatchHandler
from stepwatch.integrations.lightning import StepwatchCallback
from stepwatch.probe import session
from stepwatch.records import new_id
from support.watching import Watched, classification, is_finite, loader_of, network, same_weights

pytestmark = pytest.mark.filterwarnings("ignore")


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = network()

    def training_step(self, batch, _):
        loss = F.cross_entropy(self.net(batch[0]), batch[1])
        self.log("loss", loss, on_epoch=True)
        return loss

    def validation_step(self, batch, _):
        self.log("val", F.cross_entropy(self.net(batch[0]), batch[1]))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.01)


def with_lightning(training, validation, options):
    model, quiet = (
        Classifier(),
        dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False),
    )
    callbacks = [] if options is None else [StepwatchCallback(**options)]
    trainer = lightning.Trainer(
        max_epochs=2, accelerator="cpu", accumulate_grad_batches=2, gradient_clip_val=1, callbacks=callbacks, **quiet
    )
    trainer.fit(model, training, validation)
    return model


def with_ignite(training, validation, options):
    model = network()
    trainer = create_supervised_trainer(model, torch.optim.Adam(model.parameters(), 0.01), F.cross_entropy)
    evaluator = create_supervised_evaluator(model, output_transform=lambda x, y, output: F.cross_entropy(output, y))
    trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: evaluator.run(validation))
    if options is not None:
        StepwatchHandler(**options).attach(trainer)
    trainer.run(training, max_epochs=2)
    return model


@pytest.fixture(params=[(with_lightning, 0), (with_ignite, 1)], ids=["lightning", "ignite"])
def framework(request, daemon):
    """Trains with one framework. Lightning counts its epochs from 0."""
    train, first_epoch = request.param
    watched = Watched(daemon, new_id())

    def run(edit=lambda training, validation: None, bare=False, **options):
        torch.manual_seed(0)
        training, validation = classification(48), classification(48)
        edit(training, validation)
        return train(
            loader_of(*training, shuffle=True),
            loader_of(*validation),
            None if bare else {"name": watched.name, **options},
        )

    return run, watched, first_epoch


def nan_input(training, validation):
    training[0][17] = torch.nan


def test_the_weights_are_bit_identical_and_every_batch_streams(framework):
    run, watched, first = framework
    assert same_weights(run(), run(bare=True))
    assert [(step.step, step.epoch) for step in watched.steps()] == [(n + 1, first + n // 6) for n in range(12)]
    assert all(step.loss > 0 and step.gradient_norm > 0 and step.learning_rate == 0.01 for step in watched.steps())
    assert {step.step for step in watched.steps("eval")} >= {6, 12}
    assert (watched.incidents, watched.run.status, session.current) == ([], "finished", None)


def test_a_nan_is_traced_to_its_sample(framework):
    run, watched, first = framework
    run(nan_input)
    assert (watched.fault.rule, watched.fault.samples, watched.fault.epoch) == ("nonfinite-input", [17], first)


def test_skip_keeps_the_weights_finite(framework):
    run, watched, _ = framework
    assert is_finite(run(nan_input, on_fault="skip"))
    assert (watched.fault.skipped_samples, watched.fault.occurrences) == ([17], 2)


def test_an_error_in_validation_is_reported_and_not_swallowed(framework):
    run, watched, _ = framework
    with pytest.raises(IndexError):
        run(lambda training, validation: validation[1].index_fill_(0, torch.tensor([40]), 4))
    session.current.close()
    assert (watched.fault.phase, watched.fault.step, watched.fault.samples) == ("eval", 6, [40])
    assert watched.run.status == "failed"
