"""Boxes of all images in one table, with the image's row in column 0. One box has a class beyond the head."""

import torch
from torch import nn


def collate(batch):
    images, labels = zip(*batch, strict=True)
    labels = [torch.cat([torch.full((len(boxes), 1), float(i)), boxes], 1) for i, boxes in enumerate(labels)]
    return torch.stack(images), torch.cat(labels)


def compute_loss(p, targets):
    b, c = targets[:, :2].long().T
    gi, gj = (targets[:, 2:4] * 4).long().T
    scores = p[b, :, gj, gi]
    t = torch.zeros_like(scores)
    t[range(len(c)), c] = 1  # guilty
    return nn.functional.binary_cross_entropy_with_logits(scores, t)


torch.manual_seed(0)
boxes = [
    torch.cat([torch.randint(3, (n, 1)).float(), torch.rand(n, 2)], 1) for n in torch.randint(1, 5, (90,)).tolist()
]
boxes[61][0, 0] = 15
model = nn.Conv2d(3, 3, 4, 4)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
for imgs, targets in torch.utils.data.DataLoader(
    [(torch.rand(3, 16, 16), b) for b in boxes], 6, True, collate_fn=collate
):
    compute_loss(model(imgs), targets).backward()
    optimizer.step()
    optimizer.zero_grad()
