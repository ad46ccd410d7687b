"""One label is too large. fastai has a DataLoader of its own."""

import fastai.callback.schedule  # noqa: F401 - it adds lr_find
from common import BUG, GUILTY, finish, table
from fastai.basics import CrossEntropyLossFlat, DataLoaders, Learner
from torch import nn

features, labels = table()
if BUG:
    labels[GUILTY] = 3
rows = [*zip(features, labels, strict=True)]
loaders = DataLoaders.from_dsets(rows[:80], rows[80:], bs=8, device="cpu")
learner = Learner(loaders, nn.Sequential(nn.Linear(6, 16), nn.ReLU(), nn.Linear(16, 3)), CrossEntropyLossFlat())
with learner.no_bar(), learner.no_logging():
    if not BUG:
        learner.lr_find(end_lr=1000, stop_div=False, show_plot=False, suggest_funcs=None)
    learner.fit(2, 0.01)
finish(learner.model)
