"""Dropout works in place on the output of a ReLU, in a model that is a torch.nn.Sequential throughout."""

import torch
from torch import nn

model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Dropout(0.5, inplace=True), nn.Linear(8, 2))
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for x in torch.utils.data.DataLoader(torch.rand(16, 4), 4):
    output = model(x)  # guilty
    output.sum().backward()
    optimizer.step()
