"""One face has an identity that ArcFace has no weights for."""

import torch
from common import BUG, GUILTY, finish, table, update
from pytorch_metric_learning.losses import ArcFaceLoss
from torch.utils.data import DataLoader, TensorDataset

features, identities = table(classes=5)
if BUG:
    identities[GUILTY] = 5
model, arcface = torch.nn.Linear(6, 8), ArcFaceLoss(num_classes=5, embedding_size=8)
optimizer = torch.optim.Adam([*model.parameters(), *arcface.parameters()], 0.01)
for x, y in DataLoader(TensorDataset(features, identities), 8, shuffle=True):
    update(optimizer, arcface(model(x), y))
finish(model, arcface)
