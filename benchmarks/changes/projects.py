"""Four small seeded projects, and five changes to plant in each. `named` is what `stepwatch diff` must print."""

from typing import NamedTuple


class Change(NamedTuple):
    kind: str
    what: str
    named: str
    arguments: tuple[str, ...] = ()
    edit: tuple[str, str, str] | None = None
    """A file, a text in it, and what replaces the text."""
    data: str = ""
    """A statement that changes the arrays `x` and `y` before they are saved."""
    environment: tuple[tuple[str, str], ...] = ()


PLAIN = """
import argparse
import numpy as np, torch
from torch.utils.data import DataLoader, TensorDataset
from network import build

def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--lr", type=float, default=0.05)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    torch.manual_seed(args.seed)
    data = TensorDataset(*(torch.from_numpy(np.load(f"{name}.npy")) for name in "xy"))
    model = build()
    optimizer = torch.optim.SGD(model.parameters(), args.lr, momentum=0.9)
    for _ in range(2):
        for x, y in DataLoader(data, 16, shuffle=True):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(x), y).backward()
            optimizer.step()

main()
"""
NETWORK = """
from torch import nn

def build(width=16):
    return nn.Sequential(nn.Conv2d(3, width, 3), nn.ReLU(), nn.Flatten(), nn.Linear(4 * width, 4))
"""
WITH_A_FILE = """
import os, sys
import numpy as np, torch, yaml
from network import build

def main(path):
    settings = yaml.safe_load(open(path))
    torch.manual_seed(1)
    x, y = (torch.from_numpy(np.load(f"{name}.npy")) for name in "xy")
    model, noise = build(), float(os.environ.get("NOISE", "0.1"))
    optimizer = torch.optim.Adam(model.parameters())
    for step in range(40):
        chosen = torch.randint(len(x), (16,))
        scores = model(x[chosen] + noise * torch.randn(16, 3, 4, 4))
        loss = torch.nn.functional.cross_entropy(scores, y[chosen], label_smoothing=settings["smoothing"])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

main(sys.argv[2])
"""
HYDRA = """
import hydra, numpy as np, torch
from torch.utils.data import DataLoader, TensorDataset
from network import build

@hydra.main(config_path=".", config_name="config", version_base=None)
def main(config):
    torch.manual_seed(2)
    data = TensorDataset(*(torch.from_numpy(np.load(f"{name}.npy")) for name in "xy"))
    model = build(config.model.width)
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=config.decay)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 20)
    for x, y in DataLoader(data, 8):
        torch.nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()

main()
"""
LIGHTNING = """
import sys
import lightning, numpy as np, torch, yaml
from torch.utils.data import DataLoader, TensorDataset
from network import build

class Classifier(lightning.LightningModule):
    def __init__(self, rate):
        super().__init__()
        self.save_hyperparameters()
        self.network = build()

    def training_step(self, batch, _):
        return torch.nn.functional.cross_entropy(self.network(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), self.hparams.rate)

def main(batch_size):
    settings = yaml.safe_load(open("settings.yaml"))
    lightning.seed_everything(3)
    data = TensorDataset(*(torch.from_numpy(np.load(f"{name}.npy")) for name in "xy"))
    quiet = dict(logger=False, enable_checkpointing=False, enable_progress_bar=False, accelerator="cpu")
    trainer = lightning.Trainer(max_epochs=2, gradient_clip_val=settings["clip"], **quiet)
    trainer.fit(Classifier(settings["rate"]), DataLoader(data, batch_size, shuffle=True))

main(int(sys.argv[-1]))
"""
DATA = "the data differs"

# Each has its files, its usual arguments and its changes.
PROJECTS = {
    "argparse": (
        {"train.py": PLAIN},
        (),
        [
            Change("argument", "learning rate", "args.lr was 0.05, now 0.5", ("--lr", "0.5")),
            Change("argument", "seed", "args.seed was 0, now 7", ("--seed", "7")),
            Change("code", "an imported activation", "nn.Tanh()", edit=("network.py", "ReLU", "Tanh")),
            Change("data", "one value", DATA, data="x[70, 0, 0, 0] = 40"),
            Change("data", "RGB to BGR", DATA, data="x[:] = x[:, ::-1].copy()"),
        ],
    ),
    "no loader": (
        {"train.py": WITH_A_FILE, "job.yaml": "smoothing: 0.1\n", "other.yaml": "smoothing: 0.3\n"},
        ("--config", "job.yaml"),
        [
            Change("argument", "another file", "args.config was job.yaml, now other.yaml", ("--config", "other.yaml")),
            Change("setting", "in a YAML file", "+smoothing: 0.2", edit=("job.yaml", "0.1", "0.2")),
            Change("setting", "a variable", "env.NOISE was not set, now 0.5", environment=(("NOISE", "0.5"),)),
            Change(
                "code", "no zero_grad", "-        optimizer.zero_grad()", edit=("train.py", "optimizer.zero_grad()", "")
            ),
            Change("data", "one label", DATA, data="y[5] = (y[5] + 1) % 4"),
        ],
    ),
    "Hydra": (
        {"train.py": HYDRA, "config.yaml": "decay: 0.01\nmodel:\n  width: 16\n"},
        (),
        [
            Change("argument", "an override", "hydra.model.width was 16, now 8", ("model.width=8",)),
            Change("setting", "weight decay", "hydra.decay was 0.01, now 0.1", edit=("config.yaml", "0.01", "0.1")),
            Change("code", "the schedule", "CosineAnnealingLR(optimizer, 5)", edit=("train.py", ", 20)", ", 5)")),
            Change("data", "fewer samples", "dataset.length was 160, now 150", data="x, y = x[:150], y[:150]"),
            Change("data", "not scaled", DATA, data="x *= 255"),
        ],
    ),
    "Lightning": (
        {"train.py": LIGHTNING, "settings.yaml": "rate: 0.001\nclip: 1.0\n"},
        ("16",),
        [
            Change("argument", "a positional one", "arguments was 16, now 32", ("32",)),
            Change(
                "setting", "a hyperparameter", "hparams.rate was 0.001, now 0.003", edit=("settings.yaml", "01", "03")
            ),
            Change("setting", "clipping", "gradient_clip_val was 1.0, now 0.1", edit=("settings.yaml", "1.0", "0.1")),
            Change(
                "code", "no shuffling", "batch_size, shuffle=False", edit=("train.py", "shuffle=True", "shuffle=False")
            ),
            Change(
                "code",
                "a layer's padding",
                "padding=1, stride=2",
                edit=("network.py", ", 3)", ", 3, padding=1, stride=2)"),
            ),
        ],
    ),
}
