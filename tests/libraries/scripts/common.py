"""What the scripts share. Each is healthy, unless it is started with the argument `bug`."""

import hashlib
import os
import random
import sys

os.environ.update(HF_HOME="hf", HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")
# TorchRL prints the time of day.
os.environ.update(RL_LOGGING_LEVEL="ERROR")

import numpy as np
import torch

BUG = sys.argv[1:] == ["bug"]
GUILTY = 29

random.seed(0)
np.random.seed(0)
torch.manual_seed(0)


def table(rows=96, classes=3):
    features = torch.randn(rows, 6)
    return features, features[:, :classes].argmax(1)


def picture(size=32):
    from PIL import Image

    return Image.fromarray(np.random.randint(0, 256, (size, size, 3), np.uint8))


def update(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def finish(*models):
    data = b"".join(tensor.detach().numpy().tobytes() for model in models for tensor in model.parameters())
    print("weights", hashlib.sha256(data + torch.get_rng_state().numpy().tobytes()).hexdigest())
