"""One picture is black, so dividing it by its brightest pixel gives NaN, after a random augmentation."""

import kornia
import torch
from common import BUG, GUILTY, finish, update
from torch.utils.data import DataLoader

pictures = torch.rand(48, 3, 16, 16)
if BUG:
    pictures[GUILTY] = 0
augment = kornia.augmentation.AugmentationSequential(
    kornia.augmentation.RandomHorizontalFlip(), kornia.augmentation.RandomAffine(20, p=0.5)
)
model = torch.nn.Conv2d(3, 3, 3, padding=1)
optimizer = torch.optim.Adam(model.parameters())
for batch in DataLoader(pictures, 8, shuffle=True):
    turned = augment(batch)
    scaled = turned / turned.amax((1, 2, 3), keepdim=True)
    update(optimizer, kornia.losses.ssim_loss(model(scaled), scaled, 5))
finish(model)
