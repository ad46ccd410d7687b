"""What stepwatch adds besides step time: start-up and exit, memory, and the wait for a fault's explanation.

python benchmarks/overhead/costs.py [start-up] [memory] [explanation]
"""

import json
import math
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

MEMORY_STEPS = (1_000, 10_000, 100_000)
STEPWATCH = [sys.executable, "-m", "stepwatch"]
ONE_STEP = str(Path(__file__).with_name("one_step.py"))


def worker(task, workload):
    import psutil
    from workloads import WORKLOADS, training

    model, loader = WORKLOADS[workload]()
    steps = training(model, loader, None)
    marks = (5,) if task == "fault" else MEMORY_STEPS if workload == "mlp" else (10, 100)
    resident = {}
    for number in range(1, marks[-1] + 1):
        next(steps)
        if number in marks:
            resident[number] = psutil.Process().memory_info().rss
    if task == "memory":
        print(json.dumps(resident))
    else:
        inputs = loader.dataset.tensors[0]
        inputs[::40] = math.nan if inputs.is_floating_point() else 1000
        for _ in range(20):
            print(f"begins {time.time()}", file=sys.stderr, flush=True)
            next(steps)


def command(task, workload, watched):
    return [*([*STEPWATCH, "run"] if watched else [sys.executable]), __file__, "--worker", task, workload]


def stop_daemon():
    subprocess.run([*STEPWATCH, "daemon", "stop"], capture_output=True)


def start_up():
    ways = {
        "bare": [sys.executable, ONE_STEP],
        "stepwatch run": [*STEPWATCH, "run", ONE_STEP],
        "watch()": [sys.executable, ONE_STEP, "watch"],
    }
    subprocess.check_output(ways["stepwatch run"])
    for daemon_is_up, rounds in ((True, 7), (False, 3)):
        seconds = {way: [] for way in ways}
        for _ in range(rounds):
            for way in random.sample(list(ways), len(ways)):
                if not daemon_is_up and way != "bare":
                    stop_daemon()
                started = time.perf_counter()
                for_torch = float(subprocess.check_output(ways[way]))
                seconds[way].append(time.perf_counter() - started - for_torch)
        bare = statistics.median(seconds.pop("bare"))
        print(f"start-up and exit {'with' if daemon_is_up else 'without'} a daemon, {rounds} rounds")
        for way, taken in seconds.items():
            added = [each - bare for each in taken]
            print(f"  {way}: {statistics.median(added):+.2f} s ({min(added):.2f} to {max(added):.2f})")


def memory():
    for workload in ("mlp", "cnn", "deep", "stand-in"):
        bare, watched = (json.loads(subprocess.check_output(command("memory", workload, w))) for w in (False, True))
        added = ", ".join(f"{(watched[step] - bare[step]) / 1e6:+.0f} MB at step {int(step):,}" for step in bare)
        print(f"memory, {workload}: {added}")


def explanation():
    for workload in ("mlp", "cnn", "transformer", "deep"):
        process = subprocess.Popen(command("fault", workload, True), stderr=subprocess.PIPE, text=True)
        for line in process.stderr:
            if line.startswith("begins"):
                began = float(line.split()[1])
            elif line.startswith("fault["):
                print(f"explanation, {workload}: {time.time() - began:.2f} s after the step began; {line[:60].strip()}")
                break
        process.communicate()


if __name__ == "__main__":
    if sys.argv[1:2] == ["--worker"]:
        worker(*sys.argv[2:])
    else:
        parts = {"start-up": start_up, "memory": memory, "explanation": explanation}
        with tempfile.TemporaryDirectory() as home:
            os.environ.update(STEPWATCH_HOME=home, OMP_NUM_THREADS="1")
            for part in sys.argv[1:] or parts:
                parts[part]()
            stop_daemon()
