"""One picture in the second shard is cut short. A worker reads it."""

import io

import torch
import webdataset
from common import BUG, GUILTY, finish, picture, update
from torch import nn
from torch.utils.data import DataLoader

if __name__ == "__main__":
    with webdataset.ShardWriter("part-%d.tar", maxcount=20, verbose=0) as shards:
        for number in range(40):
            picture(16).save(file := io.BytesIO(), "JPEG")
            data = file.getvalue()[: -100 if BUG and number == GUILTY else None]
            shards.write({"__key__": f"photo{number:03}", "jpg": data, "cls": number % 2})
    stream = webdataset.WebDataset("part-{0..1}.tar", shardshuffle=False).decode("torchrgb").to_tuple("jpg", "cls")
    model = nn.Sequential(nn.Flatten(), nn.Linear(768, 2))
    optimizer = torch.optim.SGD(model.parameters(), 0.001)
    for images, classes in DataLoader(stream, 8, num_workers=1):
        update(optimizer, nn.functional.cross_entropy(model(images), classes))
    finish(model)
