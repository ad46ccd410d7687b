"""Trainings whose data pipeline has one mistake, and healthy ones that look like a mistake or a spike."""

import itertools
import math
import random

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F
from torch.optim.lr_scheduler import OneCycleLR, ReduceLROnPlateau
from torch.utils import data
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, Subset, TensorDataset

MISTAKES = {
    "repeated-data": (
        *("no_set_epoch", "one_seed", "stream_in_each_worker", "copied_generator", "resume_from_the_start"),
        *("counter_in_each_worker", "old_labels"),
    ),
    "data-leak": ("two_shuffles", "oversampled_before_the_split"),
    "train-eval-mismatch": (
        *("not_normalised", "no_eval_mode", "functional_dropout", "batch_norm_left_training"),
        "classes_numbered_apart",
    ),
    "labels-misaligned": ("shifted_twice", "shuffled_apart"),
    "frozen-parameter": ("stray_detach", "biases_in_no_group", "layer_made_in_forward", "reentrant_checkpoint"),
    "gradients-discarded": ("accumulation_that_clears", "backward_only_before_an_update"),
    "wrong-batch-dimension": ("no_batch_first",),
    "scaled-gradients-clipped": ("clipped_before_unscaling",),
    "wrong-loss-input": ("raw_scores_for_nll",),
    "wrong-schedule": ("one_cycle_stepped_each_epoch", "plateau_in_the_wrong_mode"),
}
LOOK_ALIKES = ("augmented", "monte_carlo", "scores_its_training_set", "oversampled", "restarts", "split_stream")
LOOK_ALIKES += ("resumed", "heavy_tails", "diffusion", "language", "policy_gradient")
STEPS_WITH_A_MISTAKE = 120
EPOCHS_WITH_A_SCHEDULER = 5


class Augmented(data.Dataset):
    def __init__(self, x, y, draw):
        self.x, self.y, self.draw = x, y, draw

    def __len__(self):
        return len(self.y)

    def __getitem__(self, index):
        return self.x[index] * self.draw(0.6, 1.4), self.y[index]


class Counting(data.Dataset):
    def __init__(self, rows):
        self.rows, self.count = rows, itertools.count()

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[next(self.count)]


class Named(data.Dataset):
    """It numbers the classes in the order in which it meets them."""

    def __init__(self, x, y):
        self.x, self.names = x, [f"class {label}" for label in y.tolist()]
        self.label2id = {name: number for number, name in enumerate(dict.fromkeys(self.names))}

    def __len__(self):
        return len(self.names)

    def __getitem__(self, index):
        return self.x[index], self.label2id[self.names[index]]


class Zipped(list):
    def __iter__(self):
        return zip(*super().__iter__(), strict=True)


class Stream(data.IterableDataset):
    def __init__(self, x, y, is_split):
        self.x, self.y, self.is_split = x, y, is_split

    def __iter__(self):
        rows = torch.arange(data.get_worker_info().id, len(self.y), 2) if self.is_split else torch.arange(len(self.y))
        return ((self.x[part], self.y[part]) for part in rows[torch.randperm(len(rows))].split(16))


class Network(nn.Module):
    def __init__(self, inputs, outputs, between):
        super().__init__()
        self.body, self.dropout, self.head = nn.Linear(inputs, 24), nn.Dropout(0.1), nn.Linear(24, outputs)
        self.between = between or self.dropout

    def forward(self, x):
        return self.head(self.between(self.body(x).tanh()))


class Checkpointed(Network):
    def forward(self, x):
        return self.head(checkpoint(self.body, x, use_reentrant=True).tanh())


class Recurrent(nn.Module):
    def __init__(self, kind, outputs):
        super().__init__()
        self.body, self.head = kind(1, 24), nn.Linear(24, outputs)

    def forward(self, x):
        return self.head(self.body(x[..., None])[0][:, -1])


class Pipeline:
    """A classifier with a held-out set. The method that is named as its `variant` changes one thing."""

    def __init__(self, variant, seed):
        self.choice = choice = random.Random(f"{variant} {seed}")
        torch.manual_seed(seed)
        self.inputs, self.outputs, count = (
            choice.choice([8, 20, 70]),
            choice.choice([3, 10, 50]),
            choice.randint(600, 1100),
        )
        self.y = torch.randint(self.outputs, (count,))
        self.x = (torch.randn(self.outputs, self.inputs)[self.y] + 1.5 * torch.randn(count, self.inputs)) / 1.8
        self.cut, self.between, self.period, self.passes = count * 4 // 5, None, None, 1
        self.criterion, self.switch, self.new_epoch = F.cross_entropy, nn.Module.eval, lambda epoch: None
        self.stop_at, self.skips, self.shifts = None, False, False
        self.update_every, self.backward_every, self.scaler = 1, 1, None
        self.make_scheduler = lambda optimizer: None
        self.split(self.x, self.y)
        self.model, self.is_updated = None, lambda parameter: True
        getattr(self, variant)()
        self.model = self.model or Network(self.inputs, self.outputs, self.between)

    def split(self, x, y):
        self.training = TensorDataset(x[: self.cut], y[: self.cut])
        self.loader = DataLoader(self.training, 16, shuffle=True)
        self.evaluated = [DataLoader(TensorDataset(x[self.cut :], y[self.cut :]), 64)]

    def no_set_epoch(self):
        self.loader = DataLoader(self.training, 8, sampler=data.DistributedSampler(self.training, 2, 0))

    def one_seed(self):
        self.new_epoch = lambda epoch: torch.manual_seed(0)

    def stream_in_each_worker(self):
        self.loader = DataLoader(Stream(*self.training.tensors, is_split=False), None, num_workers=2)

    def counter_in_each_worker(self):
        self.loader = DataLoader(Counting(self.training), 16, num_workers=2)

    def old_labels(self):
        self.loader = DataLoader(self.training, 16, shuffle=True, drop_last=True)
        _, labels = next(iter(self.loader))
        self.criterion, self.evaluated = lambda scores, y: F.cross_entropy(scores, labels), []

    def shuffled_apart(self):
        self.loader = Zipped(DataLoader(part, 16, shuffle=True) for part in self.training.tensors)

    def split_stream(self):
        stream = Stream(*self.training.tensors, is_split=True)
        self.loader = DataLoader(stream, None, num_workers=2, persistent_workers=True)

    def copied_generator(self):
        generator = self.choice.choice([np.random.RandomState, np.random.default_rng, random.Random])(0)
        self.loader = DataLoader(Augmented(*self.training.tensors, generator.uniform), 16, True, num_workers=2)

    def augmented(self):
        self.loader = DataLoader(Augmented(*self.training.tensors, random.uniform), 16, shuffle=True)
        self.evaluated.append(DataLoader(self.training, 256))

    def resume_from_the_start(self):
        self.loader, self.stop_at = DataLoader(self.training, 16), self.choice.randint(8, 25)

    def resumed(self):
        self.resume_from_the_start()
        self.skips = True

    def two_shuffles(self):
        first, second = (data.random_split(self.training, [0.8, 0.2]) for _ in range(2))
        self.loader, self.evaluated = DataLoader(first[0], 16, shuffle=True), [DataLoader(second[1], 64)]

    def oversampled_before_the_split(self):
        rows = torch.cat([torch.arange(len(self.y)), (self.y == 0).nonzero()[:, 0].repeat(3)])
        rows = rows[torch.randperm(len(rows))]
        self.split(self.x[rows], self.y[rows])

    def oversampled(self):
        weights = 1 + 9.0 * (self.training.tensors[1] == 0)
        self.loader = DataLoader(self.training, 16, sampler=data.WeightedRandomSampler(weights, len(weights)))

    def scores_its_training_set(self):
        part = Subset(self.training, torch.randperm(self.cut)[:128].tolist())
        self.evaluated += [DataLoader(part, 64), DataLoader(TensorDataset(self.x, self.y), 512)]

    def not_normalised(self):
        self.x[self.cut :] = self.x[self.cut :] * self.choice.choice([0.1, 4, 60]) + self.choice.choice([0, 5])

    def no_eval_mode(self):
        self.switch = nn.Module.train

    def functional_dropout(self):
        self.between = lambda hidden: F.dropout(hidden, 0.1)

    def batch_norm_left_training(self):
        val_loader = DataLoader(self.evaluated[0].dataset, 64)
        self.evaluated, self.switch = [val_loader], nn.Module.train
        self.model = nn.Sequential(nn.Linear(self.inputs, 24), nn.BatchNorm1d(24), nn.Linear(24, self.outputs))

    def classes_numbered_apart(self):
        self.loader = DataLoader(Named(*self.training.tensors), 16, shuffle=True)
        self.evaluated = [DataLoader(Named(*self.evaluated[0].dataset.tensors), 64)]

    def one_cycle_stepped_each_epoch(self):
        self.make_scheduler = lambda optimizer: OneCycleLR(optimizer, 0.01, epochs=10, steps_per_epoch=len(self.loader))

    def plateau_in_the_wrong_mode(self):
        self.make_scheduler = lambda optimizer: ReduceLROnPlateau(optimizer, mode="max")

    def biases_in_no_group(self):
        self.is_updated = lambda parameter: parameter.dim() > 1

    def layer_made_in_forward(self):
        self.between = lambda hidden: hidden + nn.Linear(24, 24)(hidden)

    def reentrant_checkpoint(self):
        self.model = Checkpointed(self.inputs, self.outputs, None)

    def accumulation_that_clears(self):
        self.update_every = self.choice.choice([2, 4])

    def backward_only_before_an_update(self):
        self.update_every = self.backward_every = self.choice.choice([2, 4])

    def no_batch_first(self):
        self.model = Recurrent(self.choice.choice([nn.GRU, nn.LSTM]), self.outputs)

    def clipped_before_unscaling(self):
        self.scaler = torch.amp.GradScaler("cpu")

    def raw_scores_for_nll(self):
        self.criterion = F.nll_loss

    def monte_carlo(self):
        self.switch, self.passes = nn.Module.train, 2

    def stray_detach(self):
        self.between = lambda hidden: hidden.detach()

    def restarts(self):
        self.period = self.choice.choice([150, 400])

    def heavy_tails(self):
        noise = torch.distributions.StudentT(3.0).sample((len(self.y), 1))
        self.outputs, self.criterion = 1, F.mse_loss
        self.split(self.x, self.x[:, :1].sin() + 0.3 * noise)

    def diffusion(self):
        self.model, self.evaluated = Denoiser(self.inputs), []
        self.criterion = lambda output, y: F.mse_loss(*output)

    def language(self, shifts=False):
        text = (torch.randint(20, (len(self.y), 1)) + torch.randint(1, 4, (len(self.y), 13)).cumsum(1)) % 20
        self.split(text[:, :-1], text[:, 1:])
        self.model = nn.Sequential(nn.Embedding(20, 12), nn.Linear(12, 20))
        if shifts:
            self.criterion = lambda logits, y: F.cross_entropy(logits[:, :-1].transpose(1, 2), y[:, 1:])
        else:
            self.criterion = lambda logits, y: F.cross_entropy(logits.transpose(1, 2), y)

    def shifted_twice(self):
        self.language(shifts=True)

    def run(self, steps):
        optimizer = torch.optim.Adam(filter(self.is_updated, self.model.parameters()), 3e-3, fused=True)
        batches = self.loader
        if self.stop_at:
            self.fit(itertools.islice(batches, self.stop_at), optimizer, 0)
            model, state = Network(self.inputs, self.outputs, None), optimizer.state_dict()
            model.load_state_dict(self.model.state_dict())
            self.model, optimizer = model, torch.optim.Adam(model.parameters(), fused=True)
            optimizer.load_state_dict(state)
            batches = itertools.islice(batches, self.stop_at * self.skips, None)
        step, epoch, scheduler = 0, 0, self.make_scheduler(optimizer)
        while step < steps or (scheduler and epoch < EPOCHS_WITH_A_SCHEDULER):
            self.new_epoch(epoch)
            step, batches = self.fit(batches, optimizer, step), self.loader
            if epoch < 4 or epoch % 8 == 0:
                val_loss = self.evaluate()
            if isinstance(scheduler, ReduceLROnPlateau):
                scheduler.step(val_loss)
            elif scheduler:
                scheduler.step()
            epoch += 1

    def fit(self, batches, optimizer, step):
        self.model.train()
        for x, y in batches:
            if self.period:
                optimizer.param_groups[0]["lr"] = 0.01 * (1 + math.cos(math.pi * (step % self.period) / self.period))
            optimizer.zero_grad()
            loss = self.criterion(self.model(x), y)
            step += 1
            if self.scaler:
                self.scaler.scale(loss).backward()
                nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
                self.scaler.step(optimizer)
                self.scaler.update()
            elif step % self.backward_every == 0:
                loss.backward()
                if step % self.update_every == 0:
                    optimizer.step()
        return step

    @torch.no_grad()
    def evaluate(self):
        self.switch(self.model)
        return sum(self.criterion(self.model(x), y) for loader in self.evaluated * self.passes for x, y in loader)


class Denoiser(nn.Module):
    """It draws one noise level for each batch, so its loss varies widely."""

    def __init__(self, width):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(width, 32), nn.SiLU(), nn.Linear(32, width))

    def forward(self, clean):
        angle, noise = math.pi / 2 * float(torch.rand(())), torch.randn_like(clean)
        noisy = math.cos(angle) * clean + math.sin(angle) * noise
        return math.sin(angle) * noisy + math.cos(angle) * self.net(noisy), noise


def policy_gradient(seed, steps):
    """A contextual bandit with rare large rewards. The loss changes sign, and the policy grows ever more certain."""
    torch.manual_seed(seed)
    policy, best = nn.Linear(6, 4), torch.randn(6, 4)
    optimizer = torch.optim.Adam(policy.parameters(), 3e-3, fused=True)
    for _ in range(steps):
        contexts = torch.randn(16, 6)
        scores = policy(contexts).log_softmax(1)
        with torch.no_grad():
            actions = scores.exp().multinomial(1)
            rewards = (contexts @ best).gather(1, actions) + 10 * (torch.rand(16, 1) < 0.01)
        optimizer.zero_grad()
        (scores.gather(1, actions) * (rewards.mean() - rewards)).mean().backward()
        optimizer.step()


def train(variant, seed, steps):
    random.seed(seed)
    if variant == "policy_gradient":
        policy_gradient(seed, steps)
    else:
        Pipeline(variant, seed).run(steps)
