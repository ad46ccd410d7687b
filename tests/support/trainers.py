"""One small classification job, written for each framework as its users would write it."""

import importlib
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional as F

from support.watching import classification, loader_of, network

SAMPLES = 48
BATCHES = 6


@dataclass
class Job:
    """Two epochs of six batches, with a validation after each, logged to TensorBoard under `folder`."""

    folder: Path
    callback: dict | None = None
    """The options of the framework's callback, if it is to have one."""
    epochs: int = 2
    accumulation: int = 2
    resume: bool = False
    bf16: bool = False
    device: str = "cpu"
    """Accelerate and Hugging Face take it from ACCELERATE_TORCH_DEVICE. The simulated one cannot save a checkpoint."""
    in_step: object = lambda: None

    def __post_init__(self):
        torch.manual_seed(0)
        self.training, self.validation = classification(SAMPLES), classification(SAMPLES)

    def loaders(self):
        return loader_of(*self.training, shuffle=True), loader_of(*self.validation)


def lightning_module(package, job, manual=False):
    class Classifier(package.LightningModule):
        def __init__(self):
            super().__init__()
            self.net, self.automatic_optimization, self.lr = network(), not manual, 0.01

        def training_step(self, batch, index):
            job.in_step()
            loss = F.cross_entropy(self.net(batch[0]), batch[1])
            self.log("objective", loss)
            self.log("mean objective", loss, on_step=False, on_epoch=True)
            if manual:
                self.manual_backward(loss)
                if index % 2:
                    self.optimizers().step()
                    self.optimizers().zero_grad()
            return loss

        def validation_step(self, batch, _):
            self.log("score", F.cross_entropy(self.net(batch[0]), batch[1]))

        test_step = validation_step

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), self.lr)

    return Classifier()


def lightning_trainer(package, job, **options):
    from stepwatch.integrations.lightning import StepwatchCallback

    class AnyDevice(package.accelerators.CPUAccelerator):
        def setup_device(self, device):
            pass

    if job.device == "cpu":
        options |= {"accelerator": "cpu"}
    else:
        strategy = package.strategies.SingleDeviceStrategy(job.device, AnyDevice())
        options |= {"strategy": strategy, "enable_checkpointing": False}
    return package.Trainer(
        max_epochs=job.epochs,
        precision="bf16-mixed" if job.bf16 else "32-true",
        callbacks=[] if job.callback is None else [StepwatchCallback(**job.callback)],
        logger=package.loggers.TensorBoardLogger(job.folder, version=0),
        enable_progress_bar=False,
        enable_model_summary=False,
        **options,
    )


def with_lightning(job, name="lightning.pytorch", manual=False):
    package = importlib.import_module(name)
    model = lightning_module(package, job, manual)
    options = {} if manual else {"accumulate_grad_batches": job.accumulation, "gradient_clip_val": 1}
    saved = next(job.folder.rglob("*.ckpt")) if job.resume else None
    lightning_trainer(package, job, **options).fit(model, *job.loaders(), ckpt_path=saved)
    return model


def with_pytorch_lightning_by_hand(job):
    return with_lightning(job, "pytorch_lightning", manual=True)


def with_ignite(job, custom=False):
    from ignite.engine import Engine, Events, create_supervised_evaluator, create_supervised_trainer
    from ignite.handlers import TensorboardLogger
    from ignite.metrics import Loss, RunningAverage

    from stepwatch.integrations.ignite import StepwatchHandler

    model, (training, validation) = network().to(job.device), job.loaders()
    optimizer = torch.optim.Adam(model.parameters(), 0.01)

    def loss_of(output, target):
        job.in_step()
        return F.cross_entropy(output, target)

    def update(engine, batch):
        model.train()
        loss = loss_of(model(batch[0].to(job.device)), batch[1].to(job.device))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    trainer = Engine(update) if custom else create_supervised_trainer(model, optimizer, loss_of, job.device)
    RunningAverage(output_transform=lambda loss: loss).attach(trainer, "objective")
    evaluator = create_supervised_evaluator(model, {"score": Loss(F.cross_entropy)}, job.device)
    if job.callback is not None:
        StepwatchHandler(**job.callback).attach(trainer)
    trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: evaluator.run(validation))
    with TensorboardLogger(log_dir=job.folder) as logger:
        logger.attach_output_handler(trainer, Events.EPOCH_COMPLETED, tag="training", metric_names="all")
        trainer.run(training, max_epochs=job.epochs)
    return model


def with_custom_engine(job):
    return with_ignite(job, custom=True)


def transformers_trainer(job):
    from accelerate.state import AcceleratorState
    from transformers import Trainer, TrainingArguments

    from stepwatch.integrations.transformers import StepwatchCallback

    class Classifier(nn.Module):
        def __init__(self):
            super().__init__()
            self.net = network()

        def forward(self, features, labels, **counts):
            job.in_step()
            logits = self.net(features)
            return {"loss": F.cross_entropy(logits, labels), "logits": logits}

    AcceleratorState._reset_state(reset_partial_state=True)
    arguments = TrainingArguments(
        output_dir=job.folder,
        num_train_epochs=job.epochs,
        per_device_train_batch_size=8,
        gradient_accumulation_steps=job.accumulation,
        learning_rate=0.01,
        lr_scheduler_type="constant",
        eval_strategy="epoch",
        save_strategy="epoch" if job.device == "cpu" else "no",
        logging_steps=1,
        report_to="tensorboard",
        use_cpu=job.device == "cpu",
        dataloader_pin_memory=False,
        bf16=job.bf16,
        disable_tqdm=True,
    )
    rows = [
        [{"features": x, "labels": y} for x, y in zip(*part, strict=True)] for part in (job.training, job.validation)
    ]
    callbacks = [] if job.callback is None else [StepwatchCallback(**job.callback)]
    return Trainer(Classifier(), arguments, train_dataset=rows[0], eval_dataset=rows[1], callbacks=callbacks)


def with_transformers(job):
    trainer = transformers_trainer(job)
    trainer.train(resume_from_checkpoint=job.resume)
    return trainer.model


def with_accelerate(job):
    """Its one line is `watch`."""
    import contextlib

    from accelerate import Accelerator
    from accelerate.state import AcceleratorState

    import stepwatch

    AcceleratorState._reset_state(reset_partial_state=True)
    with contextlib.nullcontext() if job.callback is None else stepwatch.watch(**job.callback):
        accelerator = Accelerator(
            cpu=job.device == "cpu",
            mixed_precision="bf16" if job.bf16 else "no",
            gradient_accumulation_steps=job.accumulation,
            log_with="tensorboard",
            project_dir=job.folder,
        )
        accelerator.init_trackers("job")
        model = network().to(job.device)
        prepared = accelerator.prepare(model, torch.optim.Adam(model.parameters(), 0.01), *job.loaders())
        model, optimizer, training, validation = prepared
        for epoch in range(job.epochs):
            for x, y in training:
                with accelerator.accumulate(model.train()):
                    job.in_step()
                    loss = F.cross_entropy(model(x), y)
                    accelerator.backward(loss)
                    optimizer.step()
                    optimizer.zero_grad()
                accelerator.log({"objective": loss.item()}, step=epoch)
            with torch.no_grad():
                score = sum(F.cross_entropy(model.eval()(x), y) for x, y in validation) / BATCHES
            accelerator.log({"score": score.item()}, step=epoch)
        accelerator.end_training()
    return model
