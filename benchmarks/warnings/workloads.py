"""Seeded real trainings. Each kind runs healthy, or with one of the drifts that apply to it."""

import math
import random
from collections import deque
from pathlib import Path

import numpy as np
import pipelines
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import stepwatch

DIGITS = Path(stepwatch.__file__).parent / "demo" / "digits.csv.gz"
PRETRAINED = "sentence-transformers/all-MiniLM-L6-v2"
PRECISIONS = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}
OPTIMIZERS = {
    "sgd": lambda parameters: torch.optim.SGD(parameters, 0.03, momentum=0.9),
    "adam": lambda parameters: torch.optim.Adam(parameters, 2e-3),
    "adamw": lambda parameters: torch.optim.AdamW(parameters, 5e-3, weight_decay=0.05),
    "rmsprop": lambda parameters: torch.optim.RMSprop(parameters, 1e-3),
}
SCHEDULES = {
    "constant": lambda step, steps: 1,
    "warm-up and cosine": lambda step, steps: min((step + 1) / 300, (1 + math.cos(math.pi * step / steps)) / 2),
    "restarts": lambda step, steps: (1 + math.cos(math.pi * (step % 700) / 700)) / 2,
    "drops": lambda step, steps: 0.2 ** (3 * step // steps),
}


class Training:
    """One supervised run. A drift is a method that is called before each step from the step `onset`."""

    def __init__(self, kind, seed, steps, drift=None):
        self.choice, self.steps, self.drift = random.Random(f"{kind} {seed} {drift}"), steps, drift
        torch.manual_seed(seed)
        self.precision = PRECISIONS[self.choice.choice(list(PRECISIONS))]
        self.criterion, self.gain, self.weight, self.length, self.kept = F.cross_entropy, 1.0, 1.0, None, []
        self.shuffle = True
        self.model, self.x, self.y = getattr(self, kind)()
        self.model.register_forward_hook(lambda module, args, output: output * self.gain)
        self.optimizer = OPTIMIZERS[self.choice.choice(list(OPTIMIZERS))](self.model.parameters())
        self.schedule = SCHEDULES[self.choice.choice(list(SCHEDULES))]
        self.onset, self.rate = self.choice.randint(250, 500), self.choice.uniform(1, 3)
        if drift == "rising_rate":
            self.optimizer = torch.optim.SGD(self.model.parameters(), 0.02)
        if drift in ("shrinking_temperature", "growing_penalty"):
            self.precision = torch.float16 if drift == "growing_penalty" or seed % 4 < 2 else None
        self.learning_rate = self.optimizer.param_groups[0]["lr"] * (0.02 if kind == "pretrained" else 1)

    def digits(self):
        table = torch.from_numpy(np.loadtxt(DIGITS, delimiter=","))
        order = table[:, 64].argsort() if not self.drift and self.choice.random() < 0.25 else torch.randperm(len(table))
        self.shuffle = not bool((table[order, 64].diff() >= 0).all())
        return table[order, :64].float() / 16, table[order, 64].long()

    def mlp(self):
        layers = [nn.Linear(64, 64), nn.ReLU(), nn.Dropout(0.1), nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10)]
        return nn.Sequential(*layers), *self.digits()

    def cnn(self):
        layers = [nn.Unflatten(1, (1, 8, 8)), nn.Conv2d(1, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten()]
        return nn.Sequential(*layers, nn.Linear(288, 10)), *self.digits()

    def regression(self):
        x, self.criterion = torch.randn(1600, 12), lambda output, y: F.mse_loss(output.float(), y)
        y = torch.tanh(x @ torch.randn(12, 2) / 3) + 0.1 * torch.randn(1600, 2)
        return nn.Sequential(nn.Linear(12, 32), nn.Tanh(), nn.Linear(32, 2)), x, y

    def hundred_classes(self):
        y = torch.randint(100, (2400,))
        return nn.Linear(16, 100), torch.randn(100, 16)[y] + torch.randn(2400, 16), y

    def rnn(self):
        self.precision = None
        return Sequence(nn.LSTM(16, 16, batch_first=True)), *self.counting(8)

    def transformer(self):
        layer = nn.TransformerEncoderLayer(16, 2, 32, dropout=0, batch_first=True)
        self.length = 24 if self.drift == "longer_sequences" else None
        return Sequence(layer, positions=64), *self.counting(80 if self.length else 8)

    def pretrained(self):
        self.precision = None
        words = torch.randint(2000, 2040, (400, 6))
        return Pretrained(), words, (words[:, 0] % 2 + words[:, 1] // 2020).long()

    @staticmethod
    def counting(length):
        text = (torch.randint(20, (1600, 1)) + torch.randint(1, 3, (1600, length + 1)).cumsum(1)) % 20
        return text[:, :-1], text[:, 1:]

    def rising_rate(self, since):
        self.learning_rate *= 1 + 0.01 * self.rate

    def shrinking_temperature(self, since):
        self.gain *= 1 + (0.015 if self.precision == torch.float16 else 0.1) * self.rate

    def growing_penalty(self, since):
        self.weight *= 1 + 0.05 * self.rate

    def longer_sequences(self, since):
        self.length = 24 + int(since * self.rate / 12)

    def kept_graphs(self, since):
        self.kept.append((self.model(self.x[:32]).float().sum() * torch.ones(int(1e5 * self.rate))).square().mean())

    def kept_frames(self, since):
        self.kept.append(torch.ones(int(1e5 * self.rate)))

    def lost_normalisation(self, since):
        if since == 0:
            self.x.mul_(255) if self.rate < 2 else self.x.sub_(0.3).div_(0.25)

    def merged_classes(self, since):
        if since == 0:
            self.y.clamp_(max=int(self.rate * 2.5))

    def one_class_merged(self, since):
        if since == 0:
            self.y[self.y == int(self.rate * 30)] = 0

    def run(self):
        split = len(self.x) * 9 // 10
        loader = DataLoader(TensorDataset(self.x[:split], self.y[:split]), 16, shuffle=self.shuffle)
        held_out = DataLoader(TensorDataset(self.x[split:], self.y[split:]), 64)
        scaler, step = torch.amp.GradScaler("cpu", enabled=self.precision == torch.float16), 0
        while step < self.steps:
            self.model.train()
            for x, y in loader:
                if self.drift and step >= self.onset:
                    getattr(self, self.drift)(step - self.onset)
                factor = 1 if self.drift else self.schedule(step, self.steps)
                self.optimizer.param_groups[0]["lr"] = self.learning_rate * factor
                self.optimizer.zero_grad()
                loss = self.loss(x, y)
                scaler.scale(loss).backward()
                if self.drift != "rising_rate":
                    scaler.unscale_(self.optimizer)
                    nn.utils.clip_grad_norm_(self.model.parameters(), 2)
                scaler.step(self.optimizer)
                scaler.update()
                step += 1
                if self.drift and not loss.isfinite():
                    return
            self.model.eval()
            with torch.no_grad():
                for x, y in held_out:
                    self.loss(x, y)

    def loss(self, x, y):
        if self.length:
            x, y = x[:, : self.length], y[:, : self.length]
        with torch.autocast("cpu", self.precision, enabled=self.precision is not None):
            return self.criterion(self.model(x), y) * self.weight


class Sequence(nn.Module):
    def __init__(self, body, positions=None):
        super().__init__()
        self.tokens, self.body, self.head = nn.Embedding(20, 16), body, nn.Linear(16, 20)
        self.positions = nn.Embedding(positions, 16) if positions else None

    def forward(self, ids):
        x = self.tokens(ids)
        if self.positions:
            mask = nn.Transformer.generate_square_subsequent_mask(ids.size(1))
            x = self.body(x + self.positions(torch.arange(ids.size(1))), mask, is_causal=True)
        else:
            x = self.body(x)[0]
        return self.head(x).transpose(1, 2)


class Pretrained(nn.Module):
    def __init__(self):
        from transformers import AutoModel

        super().__init__()
        self.encoder, self.head = AutoModel.from_pretrained(PRETRAINED, num_hidden_layers=2), nn.Linear(384, 3)
        self.encoder.embeddings.requires_grad_(False)

    def forward(self, ids):
        return self.head(self.encoder(ids).last_hidden_state.mean(1))


def gan(seed, steps):
    torch.manual_seed(seed)
    angles = torch.randint(8, (3200,)) * math.pi / 4
    ring = torch.stack([angles.cos(), angles.sin()], 1) * 2 + 0.1 * torch.randn(3200, 2)
    networks = [nn.Sequential(nn.Linear(a, 32), nn.ReLU(), nn.Linear(32, b)) for a, b in ((2, 1), (4, 2))]
    (critic, generator), optimizers = networks, [torch.optim.Adam(n.parameters(), 2e-3, (0.5, 0.99)) for n in networks]
    for _ in range(steps // 100):
        for real in DataLoader(ring, 32, shuffle=True):
            fake = generator(torch.randn(32, 4))
            optimizers[0].zero_grad()
            if seed % 4 < 2:
                (F.softplus(-critic(real)).mean() + F.softplus(critic(fake.detach())).mean()).backward()
            else:
                (
                    -critic(real).sigmoid().log().mean() - (1 - critic(fake.detach()).sigmoid() + 1e-8).log().mean()
                ).backward()
            optimizers[0].step()
            optimizers[1].zero_grad()
            F.softplus(-critic(fake)).mean().backward()
            optimizers[1].step()


def q_learning(seed, steps):
    """A pole that has to be kept upright. The values climb for as long as the policy improves."""
    torch.manual_seed(seed)
    choice, buffer, state = random.Random(seed), deque(maxlen=2000), torch.zeros(2)
    online, target = (nn.Sequential(nn.Linear(2, 32), nn.ReLU(), nn.Linear(32, 2)) for _ in range(2))
    optimizer, loss_of = torch.optim.Adam(online.parameters(), 2e-3), F.mse_loss if seed % 4 < 2 else F.smooth_l1_loss
    for step in range(steps + 32):
        with torch.no_grad():
            explores = choice.random() < max(0.05, 1 - step / 1000)
            action = choice.randrange(2) if explores else int(online(state).argmax())
        angle, speed = state.tolist()
        speed += 0.1 * math.sin(angle) + 0.1 * (2 * action - 1)
        fell = abs(angle + 0.2 * speed) > 1
        buffer.append([*state.tolist(), action, angle + 0.2 * speed, speed, fell])
        state = torch.randn(2) * 0.1 if fell else torch.tensor([angle + 0.2 * speed, speed])
        if step < 32:
            continue
        rows = torch.tensor(choice.sample(buffer, 32))
        with torch.no_grad():
            wanted = 1 + 0.99 * (1 - rows[:, 5]) * target(rows[:, 3:5]).amax(1)
        optimizer.zero_grad()
        loss_of(online(rows[:, :2]).gather(1, rows[:, 2:3].long())[:, 0], wanted).backward()
        optimizer.step()
        if step % 50 == 0:
            target.load_state_dict(online.state_dict())


def separable(seed, steps):
    """Softmax regression with a hand-written log. The least probability shrinks for ever, and ever more slowly."""
    torch.manual_seed(seed)
    y, choice = torch.randint(4, (640,)), random.Random(seed)
    x, model = 3 * torch.eye(4)[y] + 0.5 * torch.randn(640, 4), nn.Linear(4, 4)
    optimizer, size = torch.optim.SGD(model.parameters(), choice.uniform(0.5, 3)), choice.choice([1, 2, 3])
    x[::16] *= 1 + size
    for _ in range(steps // 20):
        for rows, labels in DataLoader(TensorDataset(x, F.one_hot(y)), 32, shuffle=True):
            optimizer.zero_grad()
            loss = -(labels * model(rows).softmax(1).log()).sum(1).mean()
            loss.backward()
            optimizer.step()
            if not loss.isfinite():
                return


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.query, self.key, self.head, self.gain = nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 2), 1.0

    def forward(self, x):
        scores = (self.query(x) * self.gain) @ (self.key(x) * self.gain).transpose(1, 2)
        return self.head((scores / self.gain**2).softmax(-1) @ x).mean(1)


def attention(seed, steps):
    """In float16. Its queries and keys grow by a share with each step, or by an amount."""
    torch.manual_seed(seed)
    x, model, rate = torch.randn(320, 4, 8), Attention(), random.Random(seed).uniform(1, 3)
    optimizer, loader = torch.optim.SGD(model.parameters(), 0.01), DataLoader(x, 8, shuffle=True)
    for _ in range(steps // len(loader)):
        for rows in loader:
            model.gain = model.gain * (1 + 0.004 * rate) if seed % 4 < 2 else model.gain + 0.1 * rate
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.float16):
                loss = F.mse_loss(model(rows), rows[:, 0, :2])
            loss.backward()
            optimizer.step()
            if not loss.isfinite():
                return


# Steps in a run, and the number of seeds. Even seeds are for tuning, odd ones for the figures.
HEALTHY = dict.fromkeys(pipelines.LOOK_ALIKES, (7000, 4))
HEALTHY |= {"mlp": (9000, 8), "regression": (9000, 6), "cnn": (4000, 6), "rnn": (3000, 4), "transformer": (2500, 6)}
HEALTHY |= {"gan": (3500, 4), "q_learning": (6000, 6), "hundred_classes": (5000, 2), "pretrained": (200, 2)}
# The rules that count as a warning of each drift, and the kinds of training that it is tried on.
FORECASTS = ("overflow-forecast", "divergence")
DRIFTS = {
    "rising_rate": (FORECASTS, ("regression", "mlp")),
    "shrinking_temperature": (FORECASTS, ("mlp", "cnn")),
    "growing_penalty": ((*FORECASTS, "loss-scale-collapse"), ("regression", "mlp")),
    "longer_sequences": (("bound-forecast",), ("transformer",)),
    "kept_graphs": (("memory-forecast",), ("mlp",)),
    "kept_frames": (("memory-forecast",), ("regression",)),
    "lost_normalisation": (("input-shift",), ("cnn",)),
    "merged_classes": (("label-shift",), ("mlp",)),
    "one_class_merged": (("label-shift",), ("hundred_classes",)),
    "vanishing_probability": (("overflow-forecast",), ("separable",)),
    "creeping_scores": (("overflow-forecast",), ("attention",)),
}
DRIFT_SEEDS = 4
DRIFT_STEPS = 1500


def runs():
    for drift, (_, kinds) in DRIFTS.items():
        yield from ((kind, seed, drift) for kind in kinds for seed in range(DRIFT_SEEDS))
    for mistakes in pipelines.MISTAKES.values():
        yield from (("pipeline", seed, mistake) for mistake in mistakes for seed in range(DRIFT_SEEDS))
    for kind, (_, seeds) in HEALTHY.items():
        yield from ((kind, seed, None) for seed in range(seeds))


def train(kind, seed, drift, length=1):
    """Returns the step at which the drift began."""
    steps = DRIFT_STEPS if drift else round(HEALTHY[kind][0] * length)
    if kind == "pipeline":
        return pipelines.train(drift, seed, pipelines.STEPS_WITH_A_MISTAKE)
    if kind in pipelines.LOOK_ALIKES:
        return pipelines.train(kind, seed, steps)
    if kind in ("gan", "q_learning", "separable", "attention"):
        globals()[kind](seed, steps)
        return 0
    training = Training(kind, seed, steps, drift)
    try:
        training.run()
    except IndexError:
        if drift != "longer_sequences":
            raise
    return training.onset
