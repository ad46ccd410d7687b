"""Trains once for each name of torch's that is given, as if torch lacked it. Prints one line of JSON for each."""

import functools
import json
import math
import os
import sys

import torch
from torch.utils.data import DataLoader, TensorDataset


def train():
    torch.manual_seed(0)
    x, y, model = torch.randn(48, 6), torch.randint(4, (48,)), torch.nn.Linear(6, 4)
    x[43, 0] = math.nan
    optimizer, losses = torch.optim.SGD(model.parameters(), 0.1), []
    for inputs, target in DataLoader(TensorDataset(x, y), 8):
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(inputs), target)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses[:5]


class Lacking:
    """Stands for a part of torch, less one name. Torch itself goes on using the name."""

    def __init__(self, real, path):
        self.real, self.path = real, path

    def __getattr__(self, name):
        if [name] == self.path:
            raise AttributeError(name)
        found = getattr(self.real, name)
        return Lacking(found, self.path[1:]) if name == self.path[0] else found


def without(path, bare):
    """Loads the probe with a `_find` that starts from the lacking torch."""
    import importlib.util

    import stepwatch

    spec = importlib.util.find_spec("stepwatch.probe.internals")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    source = spec.loader.get_source(spec.name)
    lookup = "found, names = torch, path.split"
    assert lookup in source
    module.lacking = lambda wanted: Lacking(torch, path.split(".")) if f"{wanted}.".startswith(f"{path}.") else torch
    exec(compile(source.replace(lookup, "found, names = lacking(path), path.split"), spec.origin, "exec"), vars(module))
    sys.modules["stepwatch.probe"].internals = module
    print(f"without {path}", file=sys.stderr)
    with stepwatch.watch(name=path):
        same = train() == bare
    print(json.dumps({"path": path, "same": same, "notice": module.notice()}), flush=True)


if __name__ == "__main__":
    unwatched = functools.partial(without, bare=train())
    for name in sys.argv[1:]:
        if (child := os.fork()) == 0:
            unwatched(name)
            os._exit(0)
        os.waitpid(child, 0)
