"""Step time on a GPU as a ratio to bare, by the wall clock, for stepwatch and those of its peers that are installed.

    python benchmarks/overhead/on_gpu.py [--device cuda] [--rounds N] [--shrink N] [--no-peers] [WORKLOAD ...]

The contenders stay alive side by side, each in its own process, and take turns in shuffled order. A turn ends when the
device has finished it. The batches are ready-made, so that no loader hides the cost. Those of resnet-host are copied
from pinned memory in each step, and the others stay on the device. Each loop is timed as it is, and with `loss.item()`
after each update, which makes the script itself wait for the device. --shrink divides the batch size.
"""

import argparse
import importlib.util
import os
import random
import subprocess
import sys
import tempfile
import time

import torch
from contenders import OURS, PEERS
from torch import nn
from torch.utils.data import DataLoader
from workloads import training

TURN_SECONDS, WARM_UP_STEPS = 0.25, 60
ROUNDS_FOR_A_PEERS_TURN = 8
WATCHED = {"stepwatch": {}, "stepwatch, sync off": {"STEPWATCH_SYNC": "false"}}
NEEDS = {"DebugUnderflowOverflow": "transformers", "wandb.watch": "wandb", "TensorBoard": "tensorboard"}
LOOPS = ("never waits", "reads the loss")
VOCABULARY, CONTEXT, WIDTH = 16384, 512, 512


class Block(nn.Module):
    def __init__(self, inputs, outputs, stride):
        super().__init__()
        first, second = convolution(inputs, outputs, 3, stride), convolution(outputs, outputs, 3, 1)
        self.branch = nn.Sequential(first, nn.ReLU(), second)
        self.shortcut = convolution(inputs, outputs, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x):
        return (self.branch(x) + self.shortcut(x)).relu()


def convolution(inputs, outputs, size, stride):
    return nn.Sequential(nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs))


def resnet():
    """ResNet-18."""
    layers, width = [convolution(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)], 64
    for outputs in (64, 64, 128, 128, 256, 256, 512, 512):
        layers.append(Block(width, outputs, outputs // width))
        width = outputs
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 10))
    return model, 128, lambda size: (torch.randn(size, 3, 224, 224), torch.randint(10, (size,)))


class Gpt(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(VOCABULARY, WIDTH), nn.Parameter(torch.zeros(CONTEXT, WIDTH))
        layer = nn.TransformerEncoderLayer(WIDTH, 8, 4 * WIDTH, activation="gelu", batch_first=True, norm_first=True)
        self.layers, self.head = nn.TransformerEncoder(layer, 6, None, False), nn.Linear(WIDTH, VOCABULARY)
        self.register_buffer("future", torch.ones(CONTEXT, CONTEXT, dtype=torch.bool).triu(1))

    def forward(self, tokens):
        return self.head(self.layers(self.tokens(tokens) + self.positions, self.future, is_causal=True)).flatten(0, 1)


class MixedPrecisionGpt(Gpt):
    def forward(self, tokens):
        with torch.autocast(tokens.device.type, torch.bfloat16):
            return super().forward(tokens).float()


def gpt(kind=Gpt):
    def batch(size):
        return torch.randint(VOCABULARY, (size, CONTEXT)), torch.randint(VOCABULARY, (size * CONTEXT,))

    return kind(), 16, batch


def mlp():
    """Its step takes as long as launching its kernels does."""
    layers = [nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 10)]
    return nn.Sequential(*layers), 32, lambda size: (torch.randn(size, 64), torch.randint(10, (size,)))


WORKLOADS = {
    "resnet": resnet,
    "resnet-host": resnet,
    "gpt": gpt,
    "gpt-bf16": lambda: gpt(MixedPrecisionGpt),
    "mlp": mlp,
}


class Moved:
    def __init__(self, loader, device):
        self.loader, self.device = loader, device

    def __iter__(self):
        return ([field.to(self.device, non_blocking=True) for field in batch] for batch in self.loader)


def steps_of(workload, device, shrink, set_up):
    torch.manual_seed(0)
    model, size, make_batch = WORKLOADS[workload]()
    batches = [make_batch(max(1, size // shrink)) for _ in range(4)]
    if workload.endswith("-host"):
        pinned = [[field.pin_memory() if device == "cuda" else field for field in batch] for batch in batches]
        loader = Moved(DataLoader(pinned * 100, batch_size=None), device)
    else:
        loader = DataLoader([[field.to(device) for field in batch] for batch in batches] * 100, batch_size=None)
    return training(model.to(device), loader, set_up(model))


def take_turns(args):
    """Train for one turn for each line on stdin, and answer with its seconds and its steps."""
    contender, folder = args.worker
    set_up = (OURS | PEERS).get(contender, OURS["bare"])
    steps = steps_of(args.workloads[0], args.device, args.shrink, lambda model: set_up(model, folder))

    def turn(seconds, least_steps=1, reads_the_loss=False):
        started, count = time.perf_counter(), 0
        while time.perf_counter() - started < seconds or count < least_steps:
            loss = next(steps)
            if reads_the_loss:
                loss.item()
            count += 1
        torch.zeros((), device=args.device).item()
        return time.perf_counter() - started, count

    turn(0)
    # A probe that had failed to start would look like a fast one.
    assert (contender in WATCHED) == hasattr(torch.Tensor.backward, "__wrapped__")
    for order in sys.stdin:
        is_warm_up = order == "warm up\n" and contender not in PEERS
        least_steps = WARM_UP_STEPS // args.shrink if is_warm_up else 1
        print(*turn(TURN_SECONDS, least_steps, order == "reads the loss\n"), flush=True)


def measure(workload, contenders, args, home):
    """Seconds for a step, by contender and loop. A peer that has failed, as for lack of memory, is left out."""

    def start(name):
        watched = ["-m", "stepwatch", "run"] if name in WATCHED else []
        options = ["--device", args.device, "--shrink", str(args.shrink), "--worker", name, home]
        command, variables = [sys.executable, *watched, __file__, workload, *options], WATCHED.get(name, {})
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        return subprocess.Popen(command, env=os.environ | variables, text=True, bufsize=1, **pipes)

    def ask(name, order):
        if workers[name].poll() is None:
            workers[name].stdin.write(f"{order}\n")
        answer = [*map(float, workers[name].stdout.readline().split())]
        if not answer and name not in PEERS:
            sys.exit(f"{name} has failed")
        return answer

    workers = {name: start(name) for name in contenders}
    turns = {(name, loop): [] for name in contenders if ask(name, "warm up") for loop in LOOPS}
    for number in range(args.rounds):
        playing = [(name, loop) for name, loop in turns if name not in PEERS or number % ROUNDS_FOR_A_PEERS_TURN == 0]
        for name, loop in random.sample(playing, len(playing)):
            turns[name, loop] += filter(None, [ask(name, loop)])
    for worker in workers.values():
        worker.communicate()
    totals = {key: [*map(sum, zip(*each, strict=True))] for key, each in turns.items() if each}
    return {key: seconds / steps for key, (seconds, steps) in totals.items()}


def print_ratios(workload, seconds, names):
    def row(title, cells):
        print(f"{title:26}" + "".join(f"{cell:16}" for cell in cells).rstrip(), flush=True)

    row(workload, LOOPS)
    row("  bare", [f"{seconds['bare', loop] * 1000:.2f} ms" for loop in LOOPS])
    for name in names:
        ratios = [seconds[name, loop] / seconds["bare", loop] for loop in LOOPS if (name, loop) in seconds]
        row(f"  {name}", [f"{ratio:.3f}" for ratio in ratios] or ["not run"])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS))
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--rounds", type=int, default=8)
    parser.add_argument("--shrink", type=int, default=1)
    parser.add_argument("--no-peers", action="store_true")
    parser.add_argument("--worker", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.worker:
        take_turns(args)
        return
    peers = [] if args.no_peers else [name for name in PEERS if importlib.util.find_spec(NEEDS.get(name, "torch"))]
    contenders = ["bare", "bare again", "floor", *WATCHED, *peers]
    with tempfile.TemporaryDirectory() as home:
        os.environ.update(STEPWATCH_HOME=home, WANDB_ERROR_REPORTING="false")
        print(f"torch {torch.__version__} on {torch.cuda.get_device_name() if args.device == 'cuda' else args.device}")
        try:
            for workload in args.workloads:
                seconds = measure(workload, contenders, args, home)
                print_ratios(workload, seconds, ["bare again", "floor", *WATCHED, *([] if args.no_peers else PEERS)])
        finally:
            subprocess.run([sys.executable, "-m", "stepwatch", "daemon", "stop"], capture_output=True)


if __name__ == "__main__":
    main()
