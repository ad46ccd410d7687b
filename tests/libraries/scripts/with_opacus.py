"""One label is too large. Each batch is a Poisson sample, and the optimizer is wrapped."""

import torch
from common import BUG, GUILTY, finish, table, update
from opacus import PrivacyEngine
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

features, labels = table()
if BUG:
    labels[GUILTY] = 3
model = nn.Sequential(nn.Linear(6, 16), nn.ReLU(), nn.Linear(16, 3))
model, optimizer, loader = PrivacyEngine().make_private(
    module=model,
    optimizer=torch.optim.SGD(model.parameters(), 0.05),
    data_loader=DataLoader(TensorDataset(features, labels), 12),
    noise_multiplier=1,
    max_grad_norm=1,
)
for _ in range(5):
    for x, y in loader:
        update(optimizer, nn.functional.cross_entropy(model(x), y))
finish(model)
