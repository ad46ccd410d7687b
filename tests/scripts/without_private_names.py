"""Trains as if torch lacked the names that are given, and prints whether that changed the losses."""

import importlib
import math
import sys

import torch
from torch.utils.data import DataLoader, TensorDataset


def train():
    torch.manual_seed(0)
    x, y, model = torch.randn(48, 6), torch.randint(4, (48,)), torch.nn.Linear(6, 4)
    x[43, 0] = math.nan
    optimizer, losses = torch.optim.SGD(model.parameters(), 0.1), []
    for inputs, target in DataLoader(TensorDataset(x, y), 8):
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(inputs), target)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses[:5]


class Lacking:
    """Stands for a part of torch, less some names. Torch itself goes on using them."""

    def __init__(self, real, paths):
        self.real, self.paths = real, paths

    def __getattr__(self, name):
        if [name] in self.paths:
            raise AttributeError(name)
        further = [path[1:] for path in self.paths if path[0] == name]
        return Lacking(getattr(self.real, name), further) if further else getattr(self.real, name)


if __name__ == "__main__":
    import stepwatch

    bare = train()
    sys.modules["torch"] = Lacking(torch, [name.split(".") for name in sys.argv[1:]])
    internals = importlib.import_module("stepwatch.probe.runtime.torch_compat")
    sys.modules["torch"], internals.torch, internals.Tensor, internals.nn = torch, torch, torch.Tensor, torch.nn
    with stepwatch.watch():
        print(train() == bare)
