"""Trains a small CNN on handwritten digits. It knows nothing of stepwatch, and it has one bug, marked below."""

from pathlib import Path

import numpy as np
import torch
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

EPOCHS = 3
WARM_UP_EPOCHS = 2


class DigitNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.features = nn.Sequential(
            nn.Conv2d(1, 8, 3, padding=1), nn.ReLU(), nn.Conv2d(8, 32, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)
        )
        self.classifier = nn.Linear(32 * 4 * 4, 10)
        self.temperature = 1.0

    def forward(self, images: Tensor) -> Tensor:
        scores: Tensor = self.classifier(self.features(images).flatten(1))
        return scores / self.temperature


def load_digits() -> tuple[TensorDataset, TensorDataset]:
    table = torch.from_numpy(np.loadtxt(Path(__file__).with_name("digits.csv.gz"), delimiter=","))
    images, labels = table[:, :64].float().view(-1, 1, 8, 8) / 16, table[:, 64].long()
    return TensorDataset(images[:1600], labels[:1600]), TensorDataset(images[1600:], labels[1600:])


@torch.no_grad()
def accuracy(model: nn.Module, data: TensorDataset) -> float:
    model.eval()
    correct = sum(int((model(images).argmax(1) == labels).sum()) for images, labels in DataLoader(data, batch_size=100))
    model.train()
    return correct / len(data)


def main() -> None:
    torch.manual_seed(0)
    training, validation = load_digits()
    loader = DataLoader(training, batch_size=8, shuffle=True)
    model = DigitNet()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)
    for epoch in range(1, EPOCHS + 1):
        with Progress(
            TextColumn(f"epoch {epoch}"), BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}")
        ) as progress:
            bar = progress.add_task("", total=len(loader))
            for images, labels in loader:
                with torch.autocast("cpu", dtype=torch.float16):
                    loss = nn.functional.cross_entropy(model(images), labels)
                optimizer.zero_grad()
                loss.backward()
                nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                progress.update(bar, advance=1, description=f"loss {loss.item():.3g}")
                # The bug: this was meant to sharpen the outputs once an epoch, and is indented one level too deep.
                if epoch > WARM_UP_EPOCHS:
                    model.temperature *= 0.95
        print(f"epoch {epoch}: validation accuracy {accuracy(model, validation):.1%}")


if __name__ == "__main__":
    main()
