"""REINFORCE with many forward passes to each backward. An episode of one step has no standard deviation."""

import torch
from torch import nn
from torch.distributions import Categorical

torch.manual_seed(0)
policy = nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 2), nn.Softmax(-1))
optimizer = torch.optim.Adam(policy.parameters(), lr=1e-2)
for length in [9, 14, 6, 11, 1, 8]:
    log_probs, rewards = [], []
    for _ in range(length):
        m = Categorical(policy(torch.randn(1, 4)))
        action = m.sample()
        log_probs.append(m.log_prob(action))
        rewards.append(action.item() + torch.rand(()).item())
    returns = torch.tensor(rewards)
    returns = (returns - returns.mean()) / (returns.std() + 1e-9)  # guilty
    optimizer.zero_grad()
    torch.cat([-log_prob * r for log_prob, r in zip(log_probs, returns, strict=True)]).sum().backward()
    optimizer.step()
