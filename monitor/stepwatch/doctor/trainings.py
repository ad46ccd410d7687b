"""The doctor's training script: `trainings.py DEVICE`. It writes a line of JSON for each thing that it has seen.

The doctor runs a copy, so that stepwatch takes it for a user's script.
"""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

import stepwatch

CLASSES, TOKENS, GUILTY_SAMPLE = 4, 10, 29
KIND = sys.argv[1]
BACKEND = getattr(torch, KIND, None)
Batches = Iterable[list[Tensor]]


class Unavailable(Exception):
    pass


class Network(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.table = nn.Embedding(TOKENS, 8)
        self.layers = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Dropout(0.1), nn.Linear(16, CLASSES))

    def forward(self, features: Tensor, tokens: Tensor) -> Any:
        return self.layers(features + self.table(tokens))


def loader(flaw: tuple[int, float] | None = None, samples: int = 48) -> Batches:
    """A flaw is the position of a field, and the value that it has in one sample."""
    torch.manual_seed(0)
    fields = [torch.randn(samples, 8), torch.randint(TOKENS, (samples,)), torch.randint(CLASSES, (samples,))]
    if flaw:
        fields[flaw[0]][GUILTY_SAMPLE] = flaw[1]
    return DataLoader(TensorDataset(*fields), batch_size=8)


def train(
    batches: Batches, compiled: bool = False, scaler: Any = None, after_step: Callable[[], object] = tuple
) -> list[float]:
    """Returns the weights, and the next random number of the host and of the device."""
    torch.manual_seed(1)
    model = Network().to(KIND)
    optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)
    call = torch.compile(model, **compiler_options()) if compiled else model
    for batch in batches:
        features, tokens, labels = (field.to(KIND) for field in batch)
        with torch.autocast(KIND, torch.float16) if scaler else contextlib.nullcontext():
            loss = nn.functional.cross_entropy(call(features, tokens).float(), labels)
        optimizer.zero_grad()
        if scaler:
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
        else:
            loss.backward()
            optimizer.step()
        after_step()
    values = [*model.parameters(), torch.rand(1), torch.rand(1, device=KIND)]
    return [value for tensor in values for value in tensor.detach().cpu().flatten().tolist()]


def compiler_options() -> dict[str, Any]:
    """Generating code for a CPU would take half a minute, and stepwatch meets the same parts of the compiler."""
    return {"mode": "reduce-overhead"} if KIND == "cuda" else {"backend": "aot_eager"}


def prefetched() -> Iterator[list[Tensor]]:
    """Fetches, moves and reorders each batch on a side stream."""
    if KIND == "cpu" or BACKEND is None or not hasattr(BACKEND, "Stream"):
        raise Unavailable("this device has no streams")
    side, batches = BACKEND.Stream(), iter(loader())
    while True:
        with BACKEND.stream(side):
            if (batch := next(batches, None)) is None:
                return
            order = torch.arange(7, -1, -1).to(KIND)
            batch = [field.to(KIND)[order] for field in batch]
        BACKEND.current_stream().wait_stream(side)
        yield batch
        # The side stream will be given this batch's memory again.
        side.wait_stream(BACKEND.current_stream())


def with_scaler() -> list[float]:
    scaler = torch.amp.GradScaler(KIND) if hasattr(torch.amp, "GradScaler") else torch.cuda.amp.GradScaler()
    if not scaler.is_enabled():
        raise Unavailable("torch has no GradScaler for this device")
    return train(loader(), scaler=scaler)


def step_seconds() -> float:
    times = []

    def note_time() -> None:
        torch.zeros((), device=KIND).item()
        times.append(time.perf_counter())

    train(loader(samples=8 * 80), after_step=note_time)
    return statistics.median(later - earlier for earlier, later in itertools.pairwise(times[30:]))


HEALTHY: dict[str, Callable[[], list[float]]] = {
    "a healthy run": lambda: train(loader()),
    "autocast with GradScaler": with_scaler,
    "a side-stream prefetcher": lambda: train(prefetched()),
    "torch.compile": lambda: train(loader(), compiled=True),
}
FLAWS = {"a NaN": (0, float("nan")), "a bad label": (2, CLASSES), "a bad index": (1, TOKENS)}


def tell(name: str, **facts: object) -> None:
    print(json.dumps({"name": name} | facts), flush=True)


def described(error: Exception) -> str:
    text = str(error).strip().partition("\n")[0]
    return text if isinstance(error, Unavailable) else f"{type(error).__name__}: {text}"


def watched(name: str, work: Callable[[], object]) -> tuple[object, str | None]:
    try:
        with stepwatch.watch(name=f"{KIND}: {name}"):
            return work(), None
    except Exception as error:
        return None, described(error)


def is_alive() -> bool:
    try:
        return torch.ones(2, device=KIND).sum().item() == 2
    except RuntimeError:
        return False


def tell_of_torch() -> None:
    kinds = [kind for kind in ("cuda", "xpu") if hasattr(torch, kind) and getattr(torch, kind).is_available()]
    if hasattr(torch.backends, "mps") and torch.backends.mps.is_available():
        kinds.append("mps")
    has_accelerator = hasattr(torch, "accelerator") and torch.accelerator.is_available()
    if has_accelerator and (other := torch.accelerator.current_accelerator()) and other.type not in kinds:
        kinds.append(other.type)
    is_nvidia = "cuda" in kinds and not torch.version.hip
    tell("torch", version=torch.__version__, kinds=["cpu", *kinds], is_nvidia=is_nvidia)


def main() -> None:
    tell_of_torch()
    # Before anything is watched, so that no hook of stepwatch's can be in place.
    bare = {}
    for name, work in HEALTHY.items():
        try:
            bare[name] = work()
            if work() != bare[name]:
                raise Unavailable("two runs differ even without stepwatch")
        except Exception as error:
            bare.pop(name, None)
            tell(name, unavailable=described(error))
    bare_seconds = step_seconds()
    for name, expected in bare.items():
        result, failure = watched(name, HEALTHY[name])
        tell(name, error=failure, is_same=result == expected)
    seconds, failure = watched("the cost of a step", step_seconds)
    tell("the cost of a step", error=failure, bare_seconds=bare_seconds, seconds=seconds or 0)
    for name, flaw in FLAWS.items():
        failure = watched(name, partial(train, loader(flaw)))[1]
        tell(name, error=failure, is_alive=is_alive(), sample=GUILTY_SAMPLE)


if __name__ == "__main__":
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    if sys.argv[2:] == ["--for-replay"]:
        train(loader())
    else:
        main()
