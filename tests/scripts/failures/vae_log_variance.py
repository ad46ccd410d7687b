"""A trainer class and a VAE. One row was never divided by 255, so its log-variance overflows."""

import torch
import torch.nn.functional as F
from torch import nn


class VAE(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc_mu, self.fc_var, self.dec = nn.Linear(20, 4), nn.Linear(20, 4), nn.Linear(4, 20)

    def reparameterize(self, mu, logvar):
        std = torch.exp(0.5 * logvar)  # guilty
        return mu + torch.randn_like(std) * std

    def forward(self, x):
        mu, logvar = self.fc_mu(x), self.fc_var(x)
        return {"recon": self.dec(self.reparameterize(mu, logvar)), "mu": mu, "logvar": logvar}


class Solver:
    def __init__(self, data):
        self.net = VAE()
        self.optim = torch.optim.Adam(self.net.parameters())
        self.loader = torch.utils.data.DataLoader(data, batch_size=16, shuffle=True)

    def train(self):
        self.net.train()
        for x in self.loader:
            out = self.net.forward(x)
            kld = -0.5 * torch.sum(1 + out["logvar"] - out["mu"].pow(2) - out["logvar"].exp())
            loss = F.mse_loss(out["recon"], x, reduction="sum") + kld
            self.optim.zero_grad()
            loss.backward()
            self.optim.step()


torch.manual_seed(0)
pixels = torch.rand(320, 20)
pixels[211] *= 2550
Solver(pixels).train()
