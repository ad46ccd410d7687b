"""A variational autoencoder. One row has a missing value."""

import pyro
import torch
from common import BUG, GUILTY, finish, table
from pyro.distributions import Normal
from torch.utils.data import DataLoader

encoder, decoder = torch.nn.Linear(6, 2), torch.nn.Linear(2, 6)


def model(x):
    pyro.module("decoder", decoder)
    with pyro.plate("rows", len(x)):
        code = pyro.sample("code", Normal(torch.zeros(len(x), 2), 1).to_event(1))
        pyro.sample("row", Normal(decoder(code), 1).to_event(1), obs=x)


def guide(x):
    pyro.module("encoder", encoder)
    with pyro.plate("rows", len(x)):
        pyro.sample("code", Normal(encoder(x), 0.5).to_event(1))


features, _ = table()
if BUG:
    features[GUILTY, 1] = float("nan")
inference = pyro.infer.SVI(model, guide, pyro.optim.Adam({"lr": 0.01}), pyro.infer.Trace_ELBO())
for rows in DataLoader(features, 8, shuffle=True):
    inference.step(rows)
finish(encoder, decoder)
