"""A backbone and a separate margin head. One embedding lies exactly on its class's centre."""

import torch
from torch import nn
from torch.nn import functional as F


class ArcMargin(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.eye(5, 8), requires_grad=False)

    def forward(self, features, label):
        cosine = F.linear(F.normalize(features), self.weight)
        theta = torch.acos(cosine)  # guilty
        return 30 * torch.cos(theta + 0.5 * F.one_hot(label, 5))


torch.manual_seed(0)
faces, people = torch.randn(160, 8), torch.randint(5, (160,))
faces[97] = torch.eye(8)[2]
backbone, head = nn.PReLU(8), ArcMargin()
optimizer = torch.optim.SGD([{"params": backbone.parameters()}], lr=0.01)
for data, label in torch.utils.data.DataLoader(list(zip(faces, people, strict=True)), 16):
    loss = F.cross_entropy(head(backbone(data), label), label)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
