"""One mask has a class that the model lacks."""

import segmentation_models_pytorch as smp
import torch
from common import BUG, GUILTY, finish, update
from torch.utils.data import DataLoader, Dataset


class Tiles(Dataset):
    def __init__(self):
        self.photos = [f"photos/{number}.tif" for number in range(32)]
        self.outlines = [f"masks/{number}.png" for number in range(32)]

    def __len__(self):
        return len(self.photos)

    def __getitem__(self, index):
        image = torch.rand(3, 32, 32)
        mask = image.argmax(0)
        if BUG and index == GUILTY:
            mask[:4, :4] = 7
        return image, mask


model = smp.Unet("tu-test_resnet", encoder_weights=None, decoder_channels=[8] * 5, classes=3)
optimizer, dice = torch.optim.Adam(model.parameters()), smp.losses.DiceLoss("multiclass")
for images, masks in DataLoader(Tiles(), 4, shuffle=True):
    update(optimizer, dice(model(images), masks))
finish(model)
