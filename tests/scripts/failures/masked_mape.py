"""A percentage error that masks its zero targets too late, logged by a wrapper that then exits."""

import logging
import sys

import torch
from torch import nn


def masked_mape(preds, labels):
    loss = torch.abs(preds - labels) / labels  # guilty
    return torch.where(labels != 0, loss, torch.zeros_like(loss)).mean()


def run():
    torch.manual_seed(0)
    speeds = torch.rand(240, 12) + 1
    speeds[[150, 152], 10] = 0
    model = nn.GRU(1, 3, batch_first=True)
    optimizer = torch.optim.Adam(model.parameters())
    for window in torch.utils.data.DataLoader(speeds, 10):
        optimizer.zero_grad()
        loss = masked_mape(model(window[:, :9, None])[0][:, -1], window[:, 9:])
        if torch.isnan(loss):
            raise ValueError("loss is nan")
        loss.backward()
        optimizer.step()


try:
    run()
except Exception:
    logging.exception("job failed")
    sys.exit(1)
