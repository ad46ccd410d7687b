"""Many short trainings on real gloo ranks, each a run of its own. Starting the ranks once keeps the tests quick.

Each rank writes what became of its weights to outcomes-RANK.json.
"""

import contextlib
import gc
import importlib
import json
import math
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import stepwatch
from stepwatch.probe.distributed import kv_store

BAD = 43
"""The sample with the defect. It is rank 1's, in step 6."""


def loader(defect=None, count=160):
    torch.manual_seed(0)
    x, y = torch.rand(count, 6) + 0.1, torch.randint(4, (count,))
    if defect == "nan":
        x[BAD, 2] = math.nan
    elif defect == "label":
        y[BAD] = 4
    elif defect == "zero":
        x[BAD] = 0
    elif defect == "large":
        x[BAD, 0] = 7
    elif defect == "two":
        x[BAD, 2] = x[BAD + 8, 2] = x[BAD + 23, 2] = math.nan
    dataset = TensorDataset(x, y)
    return DataLoader(dataset, batch_size=4, sampler=DistributedSampler(dataset, shuffle=False))


class Length(nn.Module):
    """Finite at a row of zeros, where its gradient is not."""

    def __init__(self):
        super().__init__()
        self.inner, self.head = nn.Linear(6, 8, bias=False), nn.Linear(1, 4)

    def forward(self, x):
        return self.head(self.inner(x).square().sum(1, keepdim=True).sqrt())


def network(norm=False):
    return nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8) if norm else nn.Tanh(), nn.Linear(8, 4))


def sharded(model):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    return fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))


def plain(model, batches, optimizer):
    for x, y in batches:
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()


def accumulating(model, batches, optimizer):
    optimizer.zero_grad()
    for number, (x, y) in enumerate(batches, 1):
        with model.no_sync() if number % 4 else contextlib.nullcontext():
            F.cross_entropy(model(x), y).backward()
        if number % 4 == 0:
            optimizer.step()
            optimizer.zero_grad()


def scaled(model, batches, optimizer):
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**20)
    for x, y in batches:
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss = F.cross_entropy(model(x), y)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()


def skipping_its_own(model, batches, optimizer):
    for x, y in batches:
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x), y)
        loss.backward()
        if loss.isfinite():
            optimizer.step()


def skipping_together(model, batches, optimizer):
    for x, y in batches:
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        if nn.utils.clip_grad_norm_(model.parameters(), 1).isfinite():
            optimizer.step()


def averaging_by_hand(model, batches, optimizer):
    for x, y in batches:
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        for parameter in model.parameters():
            dist.all_reduce(parameter.grad)
        optimizer.step()


def past_the_wrapper(model, batches, optimizer):
    plain(model.module, batches, optimizer)


def local_sgd(model, batches, optimizer):
    with model.no_sync():
        plain(model, batches, optimizer)


def uneven(model, batches, optimizer):
    for _ in range(3):
        with model.join():
            plain(model, list(batches)[: 20 - 7 * dist.get_rank()], optimizer)


def evaluating(model, batches, optimizer):
    plain(model, loader(), optimizer)
    with torch.no_grad():
        for x, y in batches:
            F.cross_entropy(model.eval()(x), y)
    plain(model.train(), loader(), optimizer)


def never_clearing(model, batches, optimizer):
    for x, y in batches:
        F.cross_entropy(model(x), y).backward()
        optimizer.step()


def with_a_saliency_map(model, batches, optimizer):
    """Rank 0 alone runs one more backward pass."""
    plain(model, list(batches)[:2], optimizer)
    if dist.get_rank() == 0:
        nn.Linear(2, 1)(torch.ones(1, 2)).sum().backward()
    scaled(model, batches, optimizer)


def starting_late(model, batches, optimizer):
    kv_store.PATIENCE_SECONDS, patience = 0.2, kv_store.PATIENCE_SECONDS
    time.sleep(dist.get_rank())
    plain(model, batches, optimizer)
    kv_store.PATIENCE_SECONDS = patience


def with_a_compiled_update(model, batches, optimizer):
    update = torch.compile(lambda: optimizer.step(), backend="eager")
    for x, y in batches:
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        update()


def misshapen(model, batches, optimizer):
    plain(model, [(x[:, :5], y) for x, y in batches], optimizer)


def without_a_distributed_sampler(model, batches, optimizer):
    plain(model, DataLoader(batches.dataset, 8, shuffle=True), optimizer)


def unwrapped(model):
    return model


# The loop, the defect, the model, its wrapper, and the policies to try. None is no watching at all.
ALL = ("report", "stop", "skip")
SCENARIOS = {
    "healthy": (plain, None, network, DDP, (None, *ALL)),
    "healthy-scaled": (scaled, None, network, DDP, (None, *ALL)),
    "healthy-sharded": (plain, None, network, sharded, (None, *ALL)),
    "healthy-uneven": (uneven, None, network, DDP, (None, *ALL)),
    "healthy-local": (local_sgd, None, network, DDP, (None, "report")),
    "healthy-skipping": (skipping_together, "nan", network, DDP, (None, *ALL)),
    "nan": (plain, "nan", network, DDP, ALL),
    "gradient": (plain, "zero", Length, DDP, ALL),
    "norm": (plain, "nan", lambda: network(norm=True), DDP, ALL),
    "accumulating": (accumulating, "nan", network, DDP, ALL),
    "own-skip": (skipping_its_own, "nan", network, DDP, ALL),
    "by-hand": (averaging_by_hand, "nan", network, unwrapped, ALL),
    "sharded": (plain, "nan", network, sharded, ALL),
    "label": (plain, "label", network, DDP, ALL[1:]),
    "label-scaled": (scaled, "label", network, DDP, ALL[1:]),
    "label-accumulating": (accumulating, "label", network, DDP, ALL[1:]),
    "label-sharded": (plain, "label", network, sharded, ALL[1:]),
    "range": (plain, "large", network, DDP, ALL[1:]),
    "several": (plain, "two", network, DDP, ("skip",)),
    "evaluation": (evaluating, "nan", network, DDP, ("stop",)),
    "diverging": (past_the_wrapper, None, network, DDP, ("report",)),
    "uncleared": (never_clearing, None, network, DDP, ("report",)),
    "unsplit": (without_a_distributed_sampler, None, network, DDP, ("report",)),
    "late": (starting_late, None, network, sharded, ("skip",)),
    "saliency": (with_a_saliency_map, "label", network, DDP, ("stop",)),
    "compiled": (with_a_compiled_update, "large", network, DDP, ("skip",)),
    "misshapen": (misshapen, None, network, DDP, ("report",)),
}


def outcome(name, on_fault):
    # Each run searches all objects for its model's wrapper, and the older ones would take most of its time.
    gc.collect()
    gc.freeze()
    loop, defect, build, wrap, _ = SCENARIOS[name]
    batches, model, error = loader(defect), wrap(build()), None
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    options = {
        "name": f"{name}/{on_fault}",
        "on_fault": on_fault,
        "valid": {"0": (0, 2)} if defect == "large" else None,
    }
    group = dist.distributed_c10d._get_default_group()
    collectives = group._get_sequence_number_for_group()
    try:
        with stepwatch.watch(**options) if on_fault else contextlib.nullcontext():
            loop(model, batches, optimizer)
    except Exception as raised:
        error = f"{type(raised).__name__}: {raised}"
    collectives = group._get_sequence_number_for_group() - collectives
    whole = [p.full_tensor() if hasattr(p, "full_tensor") else p for p in model.parameters()]
    return {
        "error": error,
        "collectives": collectives,
        "updates": max((int(state["step"]) for state in optimizer.state.values()), default=0),
        "weights": torch.cat([p.detach().flatten() for p in whole]).tolist(),
    }


if __name__ == "__main__":
    importlib.import_module("torch.distributed.fsdp")
    importlib.import_module("torch._dynamo")
    dist.init_process_group("gloo")
    outcomes = {f"{name}/{policy}": outcome(name, policy) for name, case in SCENARIOS.items() for policy in case[-1]}
    Path(f"outcomes-{dist.get_rank()}.json").write_text(json.dumps(outcomes))
    dist.barrier()
    dist.destroy_process_group()
