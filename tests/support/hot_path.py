"""The tiny MLP's steps, one at a time, and the calls of ours that each makes."""

import sys
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import stepwatch

OURS = str(Path(stepwatch.__file__).parent)
WARM_UP = 22


def train(steps, around_step):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 16), nn.ReLU(), nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 4))
    optimizer = torch.optim.Adam(model.parameters())
    batches = iter(DataLoader(TensorDataset(torch.randn(8 * steps, 6), torch.randint(4, (8 * steps,))), 8))

    def step():
        x, y = next(batches)
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()

    for number in range(steps):
        around_step(number, step)
    return model


def traced(step, on_call):
    def trace(frame, event, argument):
        if frame.f_code.co_filename.startswith(OURS):
            on_call(frame.f_code)

    sys.settrace(trace)
    try:
        step()
    finally:
        sys.settrace(None)


def calls_of_each_step():
    steps = []

    def count(number, step):
        steps.append([])
        traced(step, steps[-1].append)

    train(WARM_UP + 200, count)
    return steps[WARM_UP:]
