"""Ignite. One image was never scaled to 0..1. stepwatch is told the valid range, and stops before the update."""

import torch
from ignite.engine import Events, create_supervised_evaluator, create_supervised_trainer
from ignite.metrics import Accuracy
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from stepwatch.integrations.ignite import StepwatchHandler

torch.manual_seed(0)
images = torch.rand(640, 1, 8, 8)
labels = (images[:, 0, :4].mean((1, 2)) > 0.5).long()
images[200] *= 255
training = DataLoader(TensorDataset(images[:512], labels[:512]), batch_size=32, shuffle=True)
validation = DataLoader(TensorDataset(images[512:], labels[512:]), batch_size=32)

model = nn.Sequential(nn.Conv2d(1, 4, 3), nn.Tanh(), nn.Flatten(), nn.Linear(144, 2))
trainer = create_supervised_trainer(model, torch.optim.Adam(model.parameters(), lr=0.01), nn.CrossEntropyLoss())
evaluator = create_supervised_evaluator(model, metrics={"accuracy": Accuracy()})


@trainer.on(Events.EPOCH_COMPLETED)
def validate():
    print(f"epoch {trainer.state.epoch}: accuracy {evaluator.run(validation).metrics['accuracy']:.2f}")


StepwatchHandler(name="images", on_fault="stop", valid={"0": (0, 1)}).attach(trainer)
trainer.run(training, max_epochs=3)
