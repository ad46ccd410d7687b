"""`recover` on two gloo ranks. Each writes what became of its weights to outcomes-RANK.json."""

import contextlib
import json
import math
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

sys.path.insert(0, str(Path(__file__).parents[1]))
import stepwatch
from support.regression import error_of, rate_leaps, readings, regress, regressor

BAD = 803
"""It is rank 1's, in step 51."""


def outcome(name, on_fault):
    (x, y), model, error = readings(), regressor(), None
    options = {"glitch": {"before_step": rate_leaps(70, 71)}, "schedule": {"before_step": rate_leaps(70)}}.get(name, {})
    if name in ("spike", "nan"):
        y[BAD] = -9999 if name == "spike" else math.nan
    data = TensorDataset(x, y)
    batches = DataLoader(data, 8, sampler=DistributedSampler(data, shuffle=False))
    try:
        with stepwatch.watch(name=name, on_fault=on_fault) if on_fault else contextlib.nullcontext():
            regress(DistributedDataParallel(model), batches, epochs=2, **options)
    except stepwatch.TrainingStopped as stopped:
        error = str(stopped).partition(":")[0]
    return {"error": error, "loss": error_of(model), "weights": [p.tolist() for p in model.parameters()]}


def main(rank, rendezvous):
    os.environ.update(RANK=str(rank), WORLD_SIZE="2")
    dist.init_process_group("gloo", f"file://{rendezvous}", rank=rank, world_size=2)
    outcomes = {name: outcome(name, "recover") for name in ("healthy", "spike", "nan", "glitch", "schedule")}
    Path(f"outcomes-{rank}.json").write_text(json.dumps(outcomes | {"bare": outcome("healthy", None)}))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    torch.multiprocessing.start_processes(main, (Path("rendezvous").resolve(),), nprocs=2, start_method="fork")
