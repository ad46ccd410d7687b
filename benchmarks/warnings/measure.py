"""Lead time and false alarms of the warnings.

    python benchmarks/warnings/measure.py FOLDER [--tuning] [--only healthy|faulty] [--length SHARE] [--jobs N]

Each training's stream is recorded into FOLDER once, by the real probe. After that the trend rules are scored on the
recordings in seconds. The pretrained workload needs `pip install transformers`.
"""

import argparse
import multiprocessing
import os
import statistics
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgspec
import pipelines
import torch
import workloads

from stepwatch.probe.core.shared import Shared
from stepwatch.probe.distributed.dedupe import Claims
from stepwatch.probe.distributed.kv_store import Board
from stepwatch.probe.hooks.install import Hooks
from stepwatch.probe.hooks.threads import Threads
from stepwatch.probe.output.incidents import as_incident
from stepwatch.probe.runtime import containment
from stepwatch.probe.stats.step_buffer import StepBuffer
from stepwatch.rules import ENDED
from stepwatch.rules.trend_runner import Watchers
from stepwatch.schema.records import Incident, Step
from stepwatch.settings import Settings

LEAST_LEAD = 20


class Recording(msgspec.Struct):
    steps: list[msgspec.Raw] = []
    incidents: list[Incident] = []
    onset: int | None = None


class Recorder:
    """It stands in for the probe's reporter."""

    def __init__(self, recording):
        self.claims, self._recording = Claims(Board()), recording
        self.buffer = StepBuffer(lambda record: recording.steps.append(msgspec.Raw(msgspec.msgpack.encode(record))))

    def step(self, step, batch):
        pass

    def recent_batches(self, thread):
        return []

    def fault(self, report):
        self._recording.incidents.append(as_incident(report, "000000", "", 0, Settings()))
        return self._recording.incidents[-1]

    def repeat(self, incident):
        pass


def path_of(folder, run):
    return folder / f"{'-'.join(map(str, run))}.msgpack"


def watched(train):
    torch.set_num_threads(1)
    recording = Recording()
    threads = Threads(Shared(Settings(), recorder := Recorder(recording)))
    hooks = Hooks(threads, lambda: None)
    hooks.install()
    recording.onset = train()
    threads.aside("ending the run", lambda: threads.main().finish(interrupted=False, may_touch_models=True))
    hooks.remove()
    recorder.buffer.catch_up()
    assert not containment.errors, containment.errors
    return recording


def record(job):
    folder, run, length = job
    os.environ["STEPWATCH_HOME"] = str(folder)
    path_of(folder, run).write_bytes(msgspec.msgpack.encode(watched(lambda: workloads.train(*run, length))))


def score(recording):
    """Each rule's first warning, the first fault's step, the number of training steps, and the ranges stated."""
    first = {i.rule: (i.step, i.summary) for i in recording.incidents if i.severity == "warning"}
    watchers, step, ranges = Watchers({}), None, []
    for raw in recording.steps:
        step = msgspec.msgpack.decode(raw, type=Step)
        for rule, condition in watchers.observe(step):
            if condition is not ENDED:
                first.setdefault(rule.name, (step.step, condition.summary))
            if condition.steps_left and rule.name != "memory-forecast":
                ranges.append([step.step + left for left in (0, *condition.steps_left)])
    fault = min((i.step for i in recording.incidents if i.severity == "fault"), default=None)
    return first, fault, step.step, [span for at, *span in ranges if fault is None or at < fault]


def held(ranges, fault, steps):
    """Whether the fault fell inside each range. One that reaches past the end of a run without a fault is left out."""
    if fault is None:
        return [False for _, latest in ranges if latest < steps]
    return [soonest <= fault <= latest for soonest, latest in ranges]


def report(folder, runs):
    healthy, alarms, results = Counter(), Counter(), defaultdict(list)
    found_mistakes, firsts, updates = defaultdict(list), [], []
    for run in runs:
        recording = msgspec.msgpack.decode(path_of(folder, run).read_bytes(), type=Recording)
        (first, fault, steps, ranges), drift = score(recording), run[2]
        if run[0] == "pipeline":
            rule = next(rule for rule, mistakes in pipelines.MISTAKES.items() if drift in mistakes)
            found_mistakes[rule].append(rule in first)
            if [*first] != [rule]:
                print(f"{run} should give {rule} alone, and gives {first}")
            continue
        too_early = {rule: found for rule, found in first.items() if not drift or found[0] <= recording.onset}
        for rule, (step, summary) in too_early.items():
            alarms[rule] += 1
            print(f"false alarm in {run}: {rule} at step {step}: {summary}")
        if not drift:
            healthy.update(runs=1, steps=steps)
            alarms["a fault"] += fault is not None
            continue
        verdicts = held(ranges, fault, steps)
        firsts, updates = firsts + verdicts[:1], updates + verdicts
        if verdicts[:1] == [False]:
            print(f"wrong range in {run}: steps {ranges[0]}, fault at {fault}")
        # A drift that ends in no fault is measured against the end of its run.
        end, rules = fault or steps, workloads.DRIFTS[drift][0]
        step, rule = min(((first[r][0], r) for r in rules if r in first and r not in too_early), default=(end, None))
        results[drift].append((end - step, step - recording.onset, rule, fault is not None))
        if end - step < LEAST_LEAD:
            print(f"missed {run}: onset {recording.onset}, warned at {step if rule else None}, fault at {fault}")
    print(f"{healthy['runs']} healthy runs, {healthy['steps']:,} steps; false alarms: {dict(+alarms) or 'none'}")
    print(f"the first range held the fault in {sum(firsts)} of {len(firsts)} runs")
    print(f"{sum(updates)} of all {len(updates)} ranges did")
    for rule, found in found_mistakes.items():
        print(f"{rule}: {sum(found)} of {len(found)} mistakes found")
    for drift, found in results.items():
        warned = [row for row in found if row[0] >= LEAST_LEAD]
        leads, delays = [row[0] for row in warned if row[3]], [row[1] for row in warned]
        print(
            f"{drift}: {len(warned)} of {len(found)} warned, by {dict(Counter(row[2] for row in warned))}; "
            f"median lead {statistics.median(leads) if leads else None} over {len(leads)} faults; "
            f"median delay {statistics.median(delays) if delays else None}"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--tuning", action="store_true", help="use the half that is for tuning the rules")
    parser.add_argument("--only", choices=["healthy", "faulty"], help="leave out the other runs")
    parser.add_argument("--length", type=float, default=1, help="shorten the healthy runs that are new in FOLDER")
    parser.add_argument("--jobs", type=int, help="how many to record at once; by default, one for each core")
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    runs = [run for run in workloads.runs() if (run[1] % 2 == 0) == args.tuning]
    runs = [run for run in runs if args.only in (None, "faulty" if run[2] else "healthy")]
    missing = [(args.folder, run, args.length) for run in runs if not path_of(args.folder, run).exists()]
    # A process for each run, so that one run's memory is not the next one's.
    context = multiprocessing.get_context(
        "forkserver" if "forkserver" in multiprocessing.get_all_start_methods() else "spawn"
    )
    context.set_forkserver_preload(["torch", "torch._dynamo", "stepwatch.probe.hooks.install"])

    def record_apart(job):
        # Not a pool of processes, whose members may not start a loader's workers.
        process = context.Process(target=record, args=(job,))
        process.start()
        process.join()
        # Not the exit code, which is lost if another thread's `start` polls the process at the same moment.
        assert path_of(*job[:2]).exists(), (job, process.exitcode)

    with ThreadPoolExecutor(args.jobs or os.cpu_count()) as pool:
        list(pool.map(record_apart, missing))
    report(args.folder, runs)


if __name__ == "__main__":
    main()
