"""Step time as a ratio to bare, for stepwatch and its peers, on the CPU.

    python benchmarks/overhead/steps.py [--peers] [--sets N] [--rounds N] [workload ...]

The contenders stay alive side by side, each in its own process, and take short turns in shuffled order on one core.
A turn is measured in the process's CPU time, which includes its other threads, less what they use when idle for the
time that it waited. Two processes that run the same code differ for as long as they live, so several sets are started.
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

TURN_SECONDS = 0.08
SLEEPING_TURN_SECONDS = 1.5
WARM_UP_STEPS, WARM_UP_SECONDS = 1000, 1.5
IDLE_SECONDS = 4
ROUNDS_FOR_A_PEERS_TURN = 10
"""The peers cost too much to need the precision."""
# Fixed thresholds keep glibc from returning memory at moments that differ between the processes.
STEADY = {"OMP_NUM_THREADS": "1", "MALLOC_TRIM_THRESHOLD_": str(2**30), "MALLOC_MMAP_THRESHOLD_": str(2**25)}


def take_turns(workload, contender, folder):
    """Train for one turn for each line on stdin, and answer with its seconds, the wait before it and its steps."""
    torch.manual_seed(0)
    model, loader = WORKLOADS[workload]()
    steps = training(model, loader, (OURS | PEERS)[contender](model, folder))
    clock, length = time.process_time, TURN_SECONDS
    if workload in SLEEPS:
        clock, length = time.perf_counter, SLEEPING_TURN_SECONDS
    next(steps)
    # A probe that had failed to start would look like a fast one.
    assert (contender == "stepwatch") == hasattr(torch.Tensor.backward, "__wrapped__")
    warm_at = clock() + WARM_UP_SECONDS
    for _ in range(WARM_UP_STEPS):
        if clock() < warm_at:
            next(steps)
    if workload not in SLEEPS and hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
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

    def rest(seconds):
        time.sleep(seconds)
        return {name: ask(name, "rest") for name in contenders}

    workers = {name: start(name) for name in contenders}
    rest(0)
    rest(IDLE_SECONDS / 2)
    turns = {name: [] for name in contenders}
    for number in range(rounds):
        playing = [name for name in contenders if name in OURS or number % ROUNDS_FOR_A_PEERS_TURN == 0]
        for name in random.sample(playing, len(playing)):
            turns[name].append(ask(name, "go"))
    # What the last turns have left for other threads to do.
    for name, leftover in rest(IDLE_SECONDS / 2).items():
        turns[name].append(leftover)
    idle = rest(IDLE_SECONDS)
    for worker in workers.values():
        worker.communicate()
    return {name: seconds_a_step(turns[name], idle[name][0] / IDLE_SECONDS) for name in contenders}


def seconds_a_step(turns, idle_load):
    spent, waited, steps = map(sum, zip(*turns, strict=True))
    return (spent - waited * idle_load) / steps


def describe(name, sets):
    ratios = [measured[name] / measured["bare"] for measured in sets]
    return f"{statistics.mean(ratios):.3f} ({min(ratios):.3f} to {max(ratios):.3f})"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS))
    parser.add_argument("--sets", type=int, default=3)
    parser.add_argument("--rounds", type=int, default=60)
    parser.add_argument("--peers", action="store_true")
    parser.add_argument("--worker", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.worker:
        take_turns(args.workloads[0], *args.worker)
        return
    contenders = [*OURS, *(PEERS if args.peers else ())]
    with tempfile.TemporaryDirectory() as home:
        os.environ.update(STEADY, STEPWATCH_HOME=home, WANDB_ERROR_REPORTING="false")
        print(f"torch {torch.__version__}; mean ratio to bare (least and most of {args.sets} sets)")
        for workload in args.workloads:
            sets = [measure(workload, contenders, args.rounds, home) for _ in range(args.sets)]
            print(f"{workload}: bare {statistics.mean(measured['bare'] for measured in sets) * 1000:.2f} ms a step")
            for name in contenders[1:]:
                print(f"  {name:24}{describe(name, sets)}", flush=True)
        subprocess.run([sys.executable, "-m", "stepwatch", "daemon", "stop"], capture_output=True)


if __name__ == "__main__":
    main()
