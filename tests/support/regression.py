"""A small regression whose loss settles within a hundred steps, for spikes to stand out from."""

import torch
from torch import nn
from torch.nn import functional as F


def readings(count=1280):
    torch.manual_seed(0)
    x = torch.randn(count, 6)
    return x, x @ torch.randn(6, 1) / 3 + 0.2 * torch.randn(count, 1)


def regressor(*, norm=False):
    torch.manual_seed(1)
    return nn.Sequential(nn.Linear(6, 16), nn.BatchNorm1d(16) if norm else nn.ReLU(), nn.Linear(16, 1))


def regress(model, batches, *, epochs=1, accumulation=1, scaler=None, before_step=lambda step, optimizer: None):
    optimizer, step = torch.optim.Adam(model.parameters(), 0.01), 0
    for _ in range(epochs):
        for x, y in batches:
            step += 1
            with torch.no_grad():
                before_step(step, optimizer)
            loss = F.mse_loss(model(x), y) / accumulation
            (scaler.scale(loss) if scaler else loss).backward()
            if step % accumulation == 0:
                scaler.step(optimizer) if scaler else optimizer.step()
                optimizer.zero_grad()
                if scaler:
                    scaler.update()
    return model


def rate_leaps(first, last=10**9):
    def before_step(step, optimizer):
        optimizer.param_groups[0]["lr"] = 3.0 if first <= step <= last else 0.01

    return before_step


@torch.no_grad()
def error_of(model):
    x, y = readings()
    return F.mse_loss(model.eval()(x), y).item()
