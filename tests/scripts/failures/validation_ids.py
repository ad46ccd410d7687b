"""A recommender whose table was sized on the training split. Validation, in another function, has a new user."""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class MF(nn.Module):
    def __init__(self, users):
        super().__init__()
        self.user, self.bias = nn.Embedding(users, 4), nn.Parameter(torch.zeros(users))

    def forward(self, u):
        offset = self.bias[u]  # guilty
        return self.user(u).sum(1) + offset


def train(model, loader, optimizer):
    model.train()
    for u, r in loader:
        optimizer.zero_grad()
        nn.functional.mse_loss(model(u), r).backward()
        optimizer.step()


def validate(model, loader):
    model.eval()
    errors = []
    for u, r in loader:
        with torch.no_grad():
            errors.append((model(u) - r).abs().mean().item())
    return errors


torch.manual_seed(0)
held_out = torch.randint(50, (100,))
held_out[73] = 50
model = MF(50)
train(
    model,
    DataLoader(TensorDataset(torch.arange(400) % 50, torch.rand(400)), 20),
    torch.optim.SGD(model.parameters(), 0.1),
)
validate(model, DataLoader(TensorDataset(held_out, torch.rand(100)), 20))
