"""A plain loop. One reading is NaN: stepwatch names the sample, drops that update, and training goes on."""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import stepwatch

torch.manual_seed(0)
readings = torch.randn(512, 8)
rainfall = readings[:, :2].sum(1, keepdim=True)
readings[300, 5] = float("nan")

model = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 1))
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)

with stepwatch.watch(name="rainfall", on_fault="skip") as run:
    for epoch in range(3):
        for x, y in DataLoader(TensorDataset(readings, rainfall), batch_size=32, shuffle=True):
            loss = nn.functional.mse_loss(model(x), y)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        with torch.no_grad():
            error = (model(readings[:256]) - rainfall[:256]).abs().mean()
        run.log(error=error)
        print(f"epoch {epoch + 1}: mean error {error:.3f}")
