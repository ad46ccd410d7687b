"""A focal loss with a fractional gamma, in bfloat16. One sample is so easy that its probability rounds to 1."""

import torch
from torch import nn


class FocalLoss(nn.Module):
    def forward(self, logits, target):
        logpt = logits.float().log_softmax(-1).gather(1, target.view(-1, 1)).view(-1)
        return (-((1 - logpt.exp()) ** 0.5) * logpt).mean()  # guilty


torch.manual_seed(0)
model = nn.Linear(6, 3)
x, y = torch.randn(300, 6), torch.randint(3, (300,))
x[204] = 400 * model.weight[y[204]].detach()
criterion, optimizer = FocalLoss(), torch.optim.SGD(model.parameters(), 1e-3)
for i, (inputs, target) in enumerate(torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x, y), 10, True)):
    with torch.autocast("cpu", torch.bfloat16):
        loss = criterion(model(inputs), target) / 3
    loss.backward()
    if i % 3 == 2:
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        model.zero_grad()
