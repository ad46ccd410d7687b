"""Lightning. One validation label is out of range, and the sanity check does not reach it. stepwatch names it."""

import lightning
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from stepwatch.integrations.lightning import StepwatchCallback


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(10, 32), nn.ReLU(), nn.Linear(32, 5))

    def training_step(self, batch, batch_index):
        loss = F.cross_entropy(self.net(batch[0]), batch[1])
        self.log("train_loss", loss)
        return loss

    def validation_step(self, batch, batch_index):
        self.log("val_loss", F.cross_entropy(self.net(batch[0]), batch[1]))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.01)


torch.manual_seed(0)
features = torch.randn(640, 10)
labels = features[:, :5].argmax(1)
labels[600] = 5
training = DataLoader(TensorDataset(features[:512], labels[:512]), batch_size=16, shuffle=True)
validation = DataLoader(TensorDataset(features[512:], labels[512:]), batch_size=16)

trainer = lightning.Trainer(max_epochs=3, devices=1, callbacks=[StepwatchCallback(name="classifier")])
trainer.fit(Classifier(), training, validation)
