"""Trains the demo's CNN with no bug in the code, on a dataset in which five of the 1,600 images are corrupt."""

import math

import torch
from torch import nn
from torch.utils.data import DataLoader

from stepwatch.demo.train_digits import DigitNet, accuracy, load_digits

EPOCHS = 3
RANDOM_BYTES = [412, 907, 1333]
FAILED_TO_DECODE = [58, 1204]


def main() -> None:
    torch.manual_seed(0)
    training, validation = load_digits()
    images = training.tensors[0]
    images[RANDOM_BYTES] = torch.randint(2**16, images[RANDOM_BYTES].shape).float()
    images[FAILED_TO_DECODE] = math.nan
    model = DigitNet()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    for epoch in range(1, EPOCHS + 1):
        for batch, labels in DataLoader(training, batch_size=8, shuffle=True):
            loss = nn.functional.cross_entropy(model(batch), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        print(f"epoch {epoch}: validation accuracy {accuracy(model, validation):.1%}")


if __name__ == "__main__":
    main()
