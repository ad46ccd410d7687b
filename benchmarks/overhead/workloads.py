"""The trainings whose overhead is measured. Each uses Adam, and all but one a real DataLoader."""

import time

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, TensorDataset

DEVICE_SECONDS = 0.1


def loader_of(inputs, batch_size):
    return DataLoader(TensorDataset(inputs, torch.randint(10, (len(inputs),))), batch_size, shuffle=True)


def mlp():
    layers = [nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 10)]
    return nn.Sequential(*layers), loader_of(torch.randn(4096, 64), 32)


def cnn():
    def block(inputs, outputs):
        return nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU(), nn.MaxPool2d(2)

    layers = [*block(3, 16), *block(16, 32), *block(32, 64), nn.Flatten(), nn.Linear(1024, 10)]
    return nn.Sequential(*layers), loader_of(torch.randn(2048, 3, 32, 32), 64)


def transformer():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(128, 4, 256, batch_first=True), 2)
    layers = [nn.Embedding(1000, 128), encoder, nn.Flatten(), nn.Linear(128 * 48, 10)]
    return nn.Sequential(*layers), loader_of(torch.randint(1000, (1024, 48)), 16)


class Residual(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.branch = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width), nn.GELU(), nn.Linear(width, width))

    def forward(self, x):
        return x + 0.1 * self.branch(x)


def deep():
    """1,022 modules, with as many parameters."""
    model = nn.Sequential(*(Residual(64) for _ in range(170)), nn.Linear(64, 10))
    return model, loader_of(torch.randn(4096, 64), 64)


class Pictures(Dataset):
    def __init__(self):
        self.pictures, self.labels = torch.rand(64, 3, 224, 224), torch.randint(10, (12_800,))

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        return self.pictures[index % len(self.pictures)], self.labels[index]


class Device(nn.Module):
    """Sleeps in place of a GPU's work."""

    def __init__(self):
        super().__init__()
        self.head = nn.Linear(3 * 7 * 7, 10)

    def forward(self, x):
        time.sleep(DEVICE_SECONDS)
        return self.head(x[:, :, ::32, ::32].flatten(1))


class Rollouts:
    """In place of a loader, it plays 16 moves in each of 4 games without gradients, as an on-policy agent does."""

    def __init__(self, policy):
        self.policy, self.states, self.actions = policy, torch.zeros(16, 4, 64), torch.zeros(16, 4, dtype=torch.long)

    def __iter__(self):
        for move in range(len(self.states)):
            self.states[move] = state = torch.randn(4, 64)
            with torch.no_grad():
                self.actions[move] = torch.distributions.Categorical(logits=self.policy(state)).sample()
        yield self.states.flatten(0, 1), self.actions.flatten()


def rollouts():
    policy = mlp()[0]
    return policy, Rollouts(policy)


class WithLooseCode:
    """It is no module, so its 60 small ops run in the script's own code, as those of a hand-written loss do."""

    def __init__(self, model):
        self.model, self.parameters = model, model.parameters

    def __call__(self, x):
        scores = self.model(x)
        for _ in range(12):
            scores = (0.5 * scores + x[:, :10]).tanh().view(-1, 10)
        return scores


def loose_code():
    model, loader = mlp()
    return WithLooseCode(model), loader


def stand_in():
    return Device(), DataLoader(Pictures(), 128, shuffle=True, num_workers=2, prefetch_factor=1)


WORKLOADS = {
    "mlp": mlp,
    "cnn": cnn,
    "transformer": transformer,
    "deep": deep,
    "rollouts": rollouts,
    "loose-code": loose_code,
    "stand-in": stand_in,
}
SLEEPS = {"stand-in"}
"""Timed by the wall clock, since sleeping takes no CPU time."""


def training(model, loader, watcher):
    """Yields the loss after each step."""
    optimizer = torch.optim.Adam(model.parameters(), 1e-4)
    while True:
        for x, y in loader:
            loss = nn.functional.cross_entropy(model(x), y)
            optimizer.zero_grad()
            loss.backward()
            if watcher:
                watcher(x, y, loss)
            optimizer.step()
            yield loss
