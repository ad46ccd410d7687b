"""Step time as a ratio to bare, for stepwatch and its peers, on the CPU.

    python benchmarks/overhead/steps.py [--peers] [--rounds N] [workload ...]

The contenders stay alive side by side, each in its own process, and take turns in shuffled order. A turn is measured
in the process's CPU time, which includes its other threads, less what they use when idle for the time that it waited.
--peers needs transformers, tensorboard and wandb.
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
from contenders import OURS, PEERS
from workloads import SLEEPS, WORKLOADS, training

TURN_SECONDS = 0.25
WARM_UP_ROUNDS = 6
IDLE_SECONDS = 5
# Fixed thresholds keep glibc from returning memory at moments that differ between the processes.
STEADY = {"OMP_NUM_THREADS": "1", "MALLOC_TRIM_THRESHOLD_": str(2**30), "MALLOC_MMAP_THRESHOLD_": str(2**25)}


def take_turns(workload, contender, folder):
    """Train for one turn for each line on stdin, and answer with its seconds, the wait before it and its steps."""
    torch.manual_seed(0)
    model, loader = WORKLOADS[workload]()
    steps = training(model, loader, (OURS | PEERS)[contender](model, folder))
    clock, length = (time.perf_counter, 4 * TURN_SECONDS) if workload in SLEEPS else (time.process_time, TURN_SECONDS)
    counted_to, ended = time.process_time(), time.perf_counter()
    for order in sys.stdin:
        started, count, began = clock(), 0, time.perf_counter()
        while order == "go\n" and clock() - started < length:
            next(steps)
            count += 1
        # A thread may finish this turn's work while the process waits for the next.
        now = time.process_time()
        if workload in SLEEPS:
            print(clock() - started, 0, count, flush=True)
        else:
            print(now - counted_to, began - ended, count, flush=True)
        counted_to, ended = now, time.perf_counter()


def measure(workload, contenders, rounds, home):
    def start(name):
        watched = ["-m", "stepwatch", "run"] if name == "stepwatch" else []
        command = [sys.executable, *watched, __file__, workload, "--worker", name, home]
        return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, bufsize=1)

    def ask(name, order):
        workers[name].stdin.write(f"{order}\n")
        return tuple(map(float, workers[name].stdout.readline().split()))

    workers, turns = {name: start(name) for name in contenders}, {name: [] for name in contenders}
    for _ in range(WARM_UP_ROUNDS + rounds):
        for name in random.sample(contenders, len(contenders)):
            turns[name].append(ask(name, "go"))
    for pause in (2, IDLE_SECONDS):
        time.sleep(pause)
        idle = {name: ask(name, "rest") for name in contenders}
    for worker in workers.values():
        worker.communicate()
    return {
        name: [
            (spent - waited * idle[name][0] / IDLE_SECONDS, steps) for spent, waited, steps in taken[WARM_UP_ROUNDS:]
        ]
        for name, taken in turns.items()
    }


def mean(turns):
    return sum(seconds for seconds, _ in turns) / sum(steps for _, steps in turns)


def describe(turns, bare):
    low, _, high = statistics.quantiles([mean([a]) / mean([b]) for a, b in zip(turns, bare, strict=True)], n=4)
    return f"{mean(turns) / mean(bare):.3f} ({low:.2f} to {high:.2f})"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=40)
    parser.add_argument("--peers", action="store_true")
    parser.add_argument("--worker", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.worker:
        take_turns(args.workloads[0], *args.worker)
        return
    contenders = [*OURS, *(PEERS if args.peers else ())]
    with tempfile.TemporaryDirectory() as home:
        os.environ.update(STEADY, STEPWATCH_HOME=home, WANDB_ERROR_REPORTING="false")
        print(f"torch {torch.__version__}; mean ratio to bare (quartiles of {args.rounds} rounds)")
        for workload in args.workloads:
            turns = measure(workload, contenders, args.rounds, home)
            print(f"{workload}: bare {mean(turns['bare']) * 1000:.2f} ms a step")
            for name in contenders[1:]:
                print(f"  {name:24}{describe(turns[name], turns['bare'])}", flush=True)
        subprocess.run([sys.executable, "-m", "stepwatch", "daemon", "stop"], capture_output=True)


if __name__ == "__main__":
    main()
