"""Whether `loss-spike` finds a spike's cause, how many ruined runs `recover` saves, and what both do to healthy runs.

    python benchmarks/spikes/measure.py [--tuning] [--seeds N]

One run under `skip` serves for both, since `skip` leaves a finite spike alone.
"""

import math
import statistics
from collections import Counter

import watching
import workloads

TOLERANCE, MOST_STEPS_LOST = 0.02, 50


def defects_of(family):
    """Each with its kind, and whether it is meant to make a finite spike."""
    has_indices = family in (workloads.images, workloads.text)
    return [
        *(("spikes", defect, True) for defect in workloads.SPIKING_DATA[family]),
        ("poisoned state", workloads.rate_glitch, True),
        ("poisoned state", workloads.corrupt_weights, True),
        ("poisoned state", workloads.corrupt_optimizer, False),
        ("bad samples", workloads.bad_index if has_indices else workloads.missing_value, False),
        ("unreadable files", workloads.unreadable, False),
        # The script itself has to be mended, so `recover` gives up by design.
        (None, workloads.schedule_bug, True),
    ]


def has_spiked(task, losses):
    """Judged from the losses alone, against the 32 steps before. A loss that becomes NaN is another rule's."""

    def before(step):
        return losses[max(step - 33, 0) : step - 1] or [math.inf]

    if step := task.harm_at:
        after = losses[step : step + 30]
        is_finite = len(after) == 30 and all(map(math.isfinite, after))
        return is_finite and statistics.median(after) > 3 * statistics.median(before(step))
    bars = {step: max(3 * statistics.median(before(step)), *before(step)) for step in task.bad_steps}
    return any(bar < loss < math.inf for step, bar in bars.items() for loss in losses[step - 1 : step])


def judge_cause(task, result):
    spikes = [each for each in result.incidents if each.rule == "loss-spike"]
    named = {sample for each in spikes for sample in each.samples}
    counts = Counter({"innocent samples named": len(named - {*task.bad_samples})})
    if has_spiked(task, result.losses):
        blames_state = any(each.summary.startswith("the loss leapt at step") for each in spikes)
        blames_data = bool(named) and named <= {*task.bad_samples} and not blames_state
        cause, is_right = ("state", blames_state and not named) if task.harm_at else ("data", blames_data)
        counts[f"spike from the {cause}: {'right' if is_right else 'wrong' if spikes else 'missed'}"] += 1
    return counts


def steps_lost(task, incidents):
    actions = [action for incident in incidents for action in incident.actions]
    dropped = sum(action.kind == "dropped" for action in actions)
    dropped += sum(each.occurrences for each in incidents if each.skipped_samples)
    undone = sum(action.step + 1 - int(action.text.split()[-1]) for action in actions if action.kind == "rolled back")
    return dropped * task.accumulation + undone


def measure_defects(client, family, seed):
    clean = watching.run(client, workloads.make(family, None, seed), None).score
    for number, (kind, defect, spikes) in enumerate(defects_of(family)):

        def run(on_fault, defect=defect, number=number):
            task = workloads.make(family, defect, seed, number)
            return task, watching.run(client, task, on_fault)

        task, skipping = run("skip")
        counts = judge_cause(task, skipping) if spikes else Counter()
        has_a_fault = any(each.severity == "fault" for each in skipping.incidents)
        if kind and not (run(None)[1] if has_a_fault else skipping).score >= clean * (1 - TOLERANCE):
            counts[f"{kind}: ruined"] += 1
            for policy, result in (("skip", skipping), ("recover", run("recover")[1])):
                is_good = result.score >= clean * (1 - TOLERANCE)
                counts[f"{kind}: saved by {policy}"] += (
                    is_good and steps_lost(task, result.incidents) <= MOST_STEPS_LOST
                )
            print(f"  {result.score:.3f} for {clean:.3f}, {steps_lost(task, result.incidents)} steps lost", end=":")
        print(f" {family.__name__} {defect.__name__} {seed} {dict(+counts)}", flush=True)
        yield counts


def measure_healthy(client, family, change, seed):
    bare, watched = (watching.run(client, workloads.make(family, change, seed), each) for each in (None, "recover"))
    counts = Counter({"healthy: runs": 1, "healthy: steps": len(bare.losses)})
    counts["healthy: false spikes"] = sum(each.rule == "loss-spike" for each in watched.incidents)
    counts["healthy: with an action"] = sum(bool(each.actions or each.skipped_samples) for each in watched.incidents)
    counts["healthy: not bit-identical"] = int(bare[:2] != watched[:2])
    print(f" {family.__name__} {change.__name__ if change else 'plain'} {seed} {dict(+counts)}", flush=True)
    return counts


def main():
    seeds, totals = watching.seeds(__doc__, 2), Counter()
    with watching.daemon() as client:
        for seed in seeds:
            for family in workloads.SPIKING_DATA:
                for counts in measure_defects(client, family, seed):
                    totals.update(counts)
            for family, change in workloads.HEALTHY[seed % 2 :: 2]:
                totals.update(measure_healthy(client, family, change, seed))
    for name, count in sorted(totals.items()):
        print(f"{count:>7,}  {name}")


if __name__ == "__main__":
    main()
