"""Four small trainings, what can go wrong in them, and healthy runs that look as if something had."""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from stepwatch.demo.train_digits import load_digits

EPOCHS = 2


@dataclass
class Task:
    model: nn.Module
    optimizer: torch.optim.Optimizer
    fields: list[torch.Tensor]
    loss: Callable
    score: Callable
    """On the validation set. Higher is better."""
    batch_size: int = 16
    accumulation: int = 1
    unreadable: set[int] = field(default_factory=set)
    bad_samples: list[int] = field(default_factory=list)
    before_step: Callable = lambda step: None
    harm_at: int | None = None
    bad_steps: list[int] = field(default_factory=list)
    """Those that have met a bad sample."""


def r_squared(model, x, y):
    return lambda: 1 - F.mse_loss(model(x), y).item() / y.var().item()


def table():
    x = torch.randn(2800, 10)
    y = (x @ torch.randn(10, 3) / 3).tanh().sum(1, keepdim=True) + 0.1 * torch.randn(2800, 1)
    model = nn.Sequential(nn.Linear(10, 48), nn.GELU(), nn.Linear(48, 1))
    optimizer, score = torch.optim.Adam(model.parameters(), 0.01), r_squared(model, x[2000:], y[2000:])
    return Task(model, optimizer, [x[:2000], y[:2000]], lambda x, y: F.mse_loss(model(x), y), score)


def images():
    pictures, labels = map(torch.cat, zip(*(part.tensors for part in load_digits()), strict=True))
    order = torch.randperm(len(labels))
    pictures, labels = pictures[order], labels[order]
    model = nn.Sequential(nn.Conv2d(1, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(288, 10))
    optimizer = torch.optim.SGD(model.parameters(), 0.03, momentum=0.9)

    def accuracy():
        return (model(pictures[1300:]).argmax(1) == labels[1300:]).float().mean().item()

    fields = [pictures[:1300], labels[:1300]]
    return Task(model, optimizer, fields, lambda x, y: F.cross_entropy(model(x), y), accuracy, batch_size=10)


class LanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(32, 16), nn.Linear(16, 32)
        self.block = nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0, batch_first=True, norm_first=True)

    def forward(self, tokens):
        future = torch.ones(tokens.size(1), tokens.size(1), dtype=torch.bool).triu(1)
        return self.head(self.block(self.embed(tokens), future))


def text():
    successors, columns = torch.randint(32, (32, 2)), [torch.randint(32, (800,))]
    while len(columns) < 25:
        columns.append(successors[columns[-1], (torch.rand(800) < 0.2).long()])
    tokens, model = torch.stack(columns, 1), LanguageModel()

    def loss(tokens, weights):
        each = F.cross_entropy(model(tokens[:, :-1]).transpose(1, 2), tokens[:, 1:], reduction="none")
        return (each * weights).mean()

    def likelihood():
        return math.exp(-loss(tokens[560:], 1).item())

    optimizer, fields = torch.optim.AdamW(model.parameters(), 0.03), [tokens[:560], 0.9 + 0.2 * torch.rand(560, 1)]
    return Task(model, optimizer, fields, loss, likelihood, batch_size=4, accumulation=2)


class Forecaster(nn.Module):
    def __init__(self):
        super().__init__()
        self.core, self.head, self.direct = nn.GRU(1, 12, batch_first=True), nn.Linear(12, 2), nn.Linear(6, 2)

    def forward(self, past):
        return self.head(self.core(past[..., None])[0][:, -1]) + self.direct(past)


def series():
    times = 40 * torch.rand(2800, 1) + torch.arange(8)
    windows = (0.5 + torch.rand(2800, 1)) * torch.sin(0.6 * times) + 0.1 * torch.randn(2800, 8)
    x, y, model = windows[:, :6].clone(), windows[:, 6:].clone(), Forecaster()
    optimizer, score = torch.optim.RMSprop(model.parameters(), 0.005), r_squared(model, x[2000:], y[2000:])
    return Task(model, optimizer, [x[:2000], y[:2000]], lambda x, y: F.mse_loss(model(x), y), score)


def _strays(task, rng):
    task.bad_samples = sorted(rng.sample(range(len(task.fields[0])), rng.randint(1, 3)))
    return task.bad_samples


def sentinel(task, rng):
    task.fields[1][_strays(task, rng)] = rng.choice([-999.0, -9999.0, 99999.0])


def wrong_unit(task, rng):
    task.fields[0][_strays(task, rng)] *= 10 ** rng.uniform(2.5, 5)


def noise(task, rng):
    bad = _strays(task, rng)
    task.fields[0][bad] = 10 ** rng.uniform(2.5, 5) * torch.randn_like(task.fields[0][bad])


def garbage(task, rng):
    bad = _strays(task, rng)
    task.fields[0][bad] = torch.randint(32, task.fields[0][bad].shape)


def huge_weight(task, rng):
    task.fields[1][_strays(task, rng)] = 10 ** rng.uniform(3, 6)


def missing_value(task, rng):
    next(each for each in task.fields if each.is_floating_point())[_strays(task, rng)] = math.nan


def bad_index(task, rng):
    next(each for each in task.fields if not each.is_floating_point())[_strays(task, rng)] = 255


def unreadable(task, rng):
    task.unreadable = {*_strays(task, rng)}


def _at_some_step(task, rng, harm, steps=1):
    task.harm_at = start = rng.randrange(70, 140)
    task.before_step = lambda step: start <= step < start + steps and harm()


def _raise_the_rate(task, rng, steps):
    group = task.optimizer.param_groups[0]
    rate = group["lr"] * 10 ** rng.uniform(2, 3)
    _at_some_step(task, rng, lambda: group.update(lr=rate), steps)


def schedule_bug(task, rng):
    _raise_the_rate(task, rng, math.inf)


def rate_glitch(task, rng):
    _raise_the_rate(task, rng, 4)


def corrupt_weights(task, rng):
    weight, size = rng.choice([p for p in task.model.parameters() if p.dim() > 1]), 10 ** rng.uniform(1, 3)
    _at_some_step(task, rng, lambda: weight.data.copy_(size * weight.detach().flatten().sign().roll(1).view_as(weight)))


def corrupt_optimizer(task, rng):
    def harm():
        for value in next(iter(task.optimizer.state.values())).values():
            if value.dim():
                value.view(-1)[0] = math.nan

    _at_some_step(task, rng, harm)


SPIKING_DATA = {
    table: (sentinel, wrong_unit, noise),
    images: (wrong_unit, noise, noise),
    text: (garbage, huge_weight, huge_weight),
    series: (sentinel, wrong_unit, noise),
}


def heavy_tails(task, rng):
    task.fields[1] += 0.2 * torch.distributions.StudentT(3.0).sample(task.fields[1].shape)


def skewed_targets(task, rng):
    task.fields[1].exp_()


def noisy_labels(task, rng):
    wrong = torch.rand(len(task.fields[1])) < 0.01
    task.fields[1][wrong] = torch.randint(10, (int(wrong.sum()),))


def restarts(task, rng):
    group, top = task.optimizer.param_groups[0], 2 * task.optimizer.param_groups[0]["lr"]
    task.before_step = lambda step: group.update(lr=top * (1 + math.cos(math.pi * (step % 90) / 90)) / 2)


def diffusion():
    points = torch.randn(6, 4)[torch.randint(6, (2000,))] + 0.1 * torch.randn(2000, 4)
    model = nn.Sequential(nn.Linear(5, 48), nn.SiLU(), nn.Linear(48, 4))

    def loss(clean):
        angle, noise = torch.rand(()) * 1.5 + 0.02, torch.randn_like(clean)
        noisy = angle.cos() * clean + angle.sin() * noise
        guess = model(torch.cat([noisy, angle.expand(len(clean), 1)], 1))
        # Weighted by the ratio of signal to noise, which one level for the whole batch makes heavy-tailed.
        return F.mse_loss(guess, clean) / angle.tan().square()

    return Task(model, torch.optim.Adam(model.parameters(), 0.003), [points], loss, lambda: 0.0)


def policy_gradient():
    contexts, payoffs = torch.randn(2000, 6), torch.randn(6, 5)
    model = nn.Sequential(nn.Linear(6, 32), nn.Tanh(), nn.Linear(32, 5))

    def loss(context):
        policy = torch.distributions.Categorical(logits=model(context))
        action = policy.sample()
        reward = (context @ payoffs).gather(1, action[:, None])[:, 0] + 20 * (torch.rand(len(context)) < 0.01)
        return -(policy.log_prob(action) * (reward - reward.mean())).mean()

    return Task(model, torch.optim.Adam(model.parameters(), 0.01), [contexts], loss, lambda: 0.0)


HEALTHY = [
    *((family, None) for family in (*SPIKING_DATA, diffusion, policy_gradient)),
    *((family, restarts) for family in SPIKING_DATA),
    (table, heavy_tails),
    (series, heavy_tails),
    (table, skewed_targets),
    (images, noisy_labels),
]


class Samples(TensorDataset):
    def __init__(self, task):
        super().__init__(*task.fields)
        self._task, self.step = task, 1

    def __getitem__(self, index):
        if index in self._task.bad_samples:
            self._task.bad_steps.append(self.step)
        if index in self._task.unreadable:
            raise OSError("the file is truncated")
        return super().__getitem__(index)


def make(family, change, seed, variant=0):
    torch.manual_seed(seed)
    task = family()
    if change:
        change(task, random.Random(f"{family.__name__} {change.__name__} {seed} {variant}"))
    torch.manual_seed(seed)
    return task


def train(task):
    """Returns the validation score, and each step's loss. The learning rate falls to 0 over the last epoch."""
    loader, losses = DataLoader(Samples(task), task.batch_size, shuffle=True), []
    (group,), total = task.optimizer.param_groups, EPOCHS * len(loader)
    rate = group["lr"]
    for _ in range(EPOCHS):
        for batch in loader:
            step = len(losses) + 1
            group["lr"] = rate * min(1, (total - step + 1) / len(loader))
            task.before_step(step)
            loss = task.loss(*batch)
            (loss / task.accumulation).backward()
            if step % task.accumulation == 0:
                task.optimizer.step()
                task.optimizer.zero_grad()
            losses.append(loss.item())
            loader.dataset.step += 1
    with torch.no_grad():
        task.model.eval()
        return task.score(), losses
