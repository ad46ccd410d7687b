"""Accelerate: `accelerate launch accelerate_loop.py`. One target is infinite, and its update is dropped."""

import torch
from accelerate import Accelerator
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import stepwatch

stepwatch.watch(name="prices", on_fault="skip")

torch.manual_seed(0)
houses = torch.randn(512, 6)
prices = houses[:, :1].exp()
prices[130] = 0

accelerator = Accelerator(gradient_accumulation_steps=2)
model = nn.Sequential(nn.Linear(6, 32), nn.Tanh(), nn.Linear(32, 1))
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
loader = DataLoader(TensorDataset(houses, prices.log()), batch_size=16, shuffle=True)
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)

for _ in range(2):
    for x, y in loader:
        with accelerator.accumulate(model):
            accelerator.backward(nn.functional.mse_loss(model(x), y))
            optimizer.step()
            optimizer.zero_grad()
accelerator.print("weights are finite:", all(weight.isfinite().all() for weight in model.parameters()))
accelerator.end_training()
