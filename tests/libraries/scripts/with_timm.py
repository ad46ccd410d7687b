"""A third folder of pictures, for a model with two classes. Mixup spreads the label over two rows."""

from pathlib import Path

import timm
from common import BUG, finish, picture, update
from timm.data import Mixup, create_dataset, create_loader
from timm.loss import SoftTargetCrossEntropy
from timm.optim import create_optimizer_v2

for folder, count in {"ant": 15, "bee": 14, "wasp": int(BUG)}.items():
    for number in range(count):
        Path("pictures", folder).mkdir(parents=True, exist_ok=True)
        picture().save(f"pictures/{folder}/{number}.png")
dataset = create_dataset("", "pictures")
loader = create_loader(dataset, 32, 6, is_training=True, use_prefetcher=False, num_workers=0, persistent_workers=False)
model = timm.create_model("test_resnet", num_classes=2)
optimizer, mixup, criterion = create_optimizer_v2(model, "adamw", 1e-3), Mixup(num_classes=2), SoftTargetCrossEntropy()
for images, labels in loader:
    images, targets = mixup(images, labels)
    update(optimizer, criterion(model(images), targets))
finish(model)
