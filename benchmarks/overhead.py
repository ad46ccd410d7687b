"""Step time under stepwatch as a ratio to bare, on the CPU.

    python benchmarks/overhead.py [--rounds N] [workload ...]

The contenders stay alive side by side, each in its own process, and take turns in shuffled order. A turn is measured
in the process's CPU time, which includes the sender thread. A second bare process shows the noise.
"""

import argparse
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

TURN_SECONDS = 0.5
CONTENDERS = ("bare", "bare again", "stepwatch")


def mlp():
    layers = [nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 10)]
    return nn.Sequential(*layers), torch.randn(4096, 64), 32


def cnn():
    def block(inputs, outputs):
        return nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU(), nn.MaxPool2d(2)

    layers = [*block(3, 16), *block(16, 32), *block(32, 64), nn.Flatten(), nn.Linear(1024, 10)]
    return nn.Sequential(*layers), torch.randn(1024, 3, 32, 32), 32


def transformer():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(128, 4, 256, batch_first=True), 2)
    layers = [nn.Embedding(1000, 128), encoder, nn.Flatten(), nn.Linear(128 * 48, 10)]
    return nn.Sequential(*layers), torch.randint(1000, (1024, 48)), 16


WORKLOADS = {"mlp": mlp, "cnn": cnn, "transformer": transformer}


def take_turns(workload):
    """Train for one turn for each line on stdin, and answer with the CPU seconds for a step."""
    torch.manual_seed(0)
    model, inputs, batch_size = WORKLOADS[workload]()
    loader = DataLoader(TensorDataset(inputs, torch.randint(10, (len(inputs),))), batch_size, shuffle=True)
    optimizer = torch.optim.Adam(model.parameters(), 1e-4)
    steps = 0
    sys.stdin.readline()
    started = time.process_time()
    while True:
        for x, y in loader:
            loss = nn.functional.cross_entropy(model(x), y)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            steps += 1
            if (now := time.process_time()) - started > TURN_SECONDS:
                print((now - started) / steps, flush=True)
                # What the sender does while this process waits counts towards its next turn.
                steps, started = 0, now
                if not sys.stdin.readline():
                    return


def measure(workload, rounds, environment):
    command = [__file__, "--worker", workload]
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1, "env": environment}
    workers = {
        name: subprocess.Popen(
            [sys.executable, *(["-m", "stepwatch", "run"] * (name == "stepwatch")), *command], **options
        )
        for name in CONTENDERS
    }
    seconds = {name: [] for name in CONTENDERS}
    for _ in range(rounds + 2):
        for name in random.sample(CONTENDERS, len(CONTENDERS)):
            workers[name].stdin.write("go\n")
            seconds[name].append(float(workers[name].stdout.readline()))
    for worker in workers.values():
        worker.communicate()
    return {name: turns[2:] for name, turns in seconds.items()}


def describe(turns, bare):
    low, _, high = statistics.quantiles([ours / theirs for ours, theirs in zip(turns, bare, strict=True)], n=4)
    return f"{statistics.mean(turns) / statistics.mean(bare):.2f} ({low:.2f} to {high:.2f})"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=21)
    parser.add_argument("--worker", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.worker:
        take_turns(args.worker)
        return
    with tempfile.TemporaryDirectory() as home:
        # Fixed thresholds keep glibc from returning memory at moments that differ between the processes.
        steady = {"OMP_NUM_THREADS": "1", "MALLOC_TRIM_THRESHOLD_": str(2**30), "MALLOC_MMAP_THRESHOLD_": str(2**25)}
        environment = os.environ | steady | {"STEPWATCH_HOME": home}
        print(f"torch {torch.__version__}; mean ratio to bare (quartiles of {args.rounds} rounds)")
        for workload in args.workloads:
            seconds = measure(workload, args.rounds, environment)
            ratios = ", ".join(f"{name} {describe(seconds[name], seconds['bare'])}" for name in CONTENDERS[1:])
            print(f"{workload}: bare {statistics.mean(seconds['bare']) * 1000:.2f} ms a step; {ratios}", flush=True)
        subprocess.run([sys.executable, "-m", "stepwatch", "daemon", "stop"], env=environment, capture_output=True)


if __name__ == "__main__":
    main()
