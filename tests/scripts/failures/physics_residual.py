"""A physics-informed network with no loader. A collocation point at the origin has no second derivative."""

import torch
from torch import nn

torch.manual_seed(0)
net = nn.Sequential(nn.Linear(1, 16), nn.Tanh(), nn.Linear(16, 1))
optimizer = torch.optim.Adam(net.parameters())
for it in range(30):
    xy = torch.rand(32, 2)
    if it == 17:
        xy[5] = 0
    xy.requires_grad = True
    r = torch.sqrt((xy**2).sum(1, keepdim=True))  # guilty
    u = net(r)
    du = torch.autograd.grad(u, xy, torch.ones_like(u), create_graph=True)[0]
    optimizer.zero_grad()
    (du - 1).pow(2).mean().backward()
    optimizer.step()
