"""Two loaders zipped together. The unlabelled one has a missing value."""

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset


class Table(Dataset):
    def __init__(self, values):
        self.values = values

    def __len__(self):
        return len(self.values)

    def __getitem__(self, idx):
        return self.values[idx], idx % 3


rng = np.random.default_rng(0)
source, target = rng.normal(size=(160, 5)), rng.normal(size=(200, 5))
target[101, 4] = np.nan
encoder, classifier = nn.Sequential(nn.Linear(5, 8), nn.ReLU()), nn.Linear(8, 3)
optimizer = torch.optim.Adam([*encoder.parameters(), *classifier.parameters()])
for (xs, ys), (xt, _) in zip(DataLoader(Table(source), 8, True), DataLoader(Table(target), 8), strict=False):
    fs = encoder(xs.float())
    ft = encoder(xt.float())  # guilty
    loss = nn.functional.cross_entropy(classifier(fs), ys) + (fs.mean(0) - ft.mean(0)).pow(2).sum()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
