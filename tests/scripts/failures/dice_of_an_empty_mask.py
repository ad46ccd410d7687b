"""An endless generator over the loader, and a Dice loss with no smoothing. One mask is empty."""

import torch
from torch import nn


def cycle(loader):
    while True:
        yield from loader


def dice_loss(pred, target):
    pred, target = pred.view(pred.size(0), -1), target.view(target.size(0), -1)
    recall = (pred * target).sum(1) / target.sum(1)  # guilty
    return 1 - recall.mean()


torch.manual_seed(0)
masks = (torch.rand(120, 1, 8, 8) > 0.7).float()
masks[88] = 0
data = [{"img": torch.rand(3, 8, 8), "seg": mask, "meta": {"case_id": f"case{n:03d}"}} for n, mask in enumerate(masks)]
batches = cycle(torch.utils.data.DataLoader(data, batch_size=4, shuffle=True))
unet = nn.Sequential(nn.Conv2d(3, 4, 3, padding=1), nn.InstanceNorm2d(4), nn.ReLU(), nn.Conv2d(4, 1, 1))
opt = torch.optim.SGD(unet.parameters(), 0.01, momentum=0.99, nesterov=True)
for _ in range(60):
    batch = next(batches)
    for key in ("img", "seg"):
        batch[key] = batch[key].to("cpu", torch.float32, copy=True)
    loss = dice_loss(torch.sigmoid(unet(batch["img"])), batch["seg"])
    loss.backward()
    opt.step()
    opt.zero_grad(set_to_none=True)
