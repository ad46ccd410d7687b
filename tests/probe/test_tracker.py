"""Where steps begin and end, from a table of events. Neither torch nor a daemon takes part."""

import subprocess
import sys
from dataclasses import dataclass

import pytest

from stepwatch.probe.loop.batch_queue import BatchQueue
from stepwatch.probe.loop.passes import Feed, Fetcher, Pass
from stepwatch.probe.loop.tracker import Progress, Tracker


@dataclass(eq=False)
class Batch:
    name: str
    source: Pass
    serial: int = 0

    @property
    def is_from_next(self):
        return self.name[0] == "n"


class Loop:
    """Plays events. A batch is named by its loader's letter and a number.

    +a1 fetches it, and -a ends that loader's pass. M:a1 calls the model M on it with gradients, m:a1 without, and a
    bare M on a copy that bears no mark. B is a backward pass and U an update. train@3 comes from a framework.
    The script asks the loader n with `next`. ~a leaves a pass half way, and a bare @ ends a framework's training.
    """

    def __init__(self):
        self.fetcher, self.feeds, self.passes, self.batches, self.ended = Fetcher(True), {}, {}, {}, []
        self.grad_enabled = True
        self.tracker = Tracker(self, BatchQueue(self.fetcher), lambda: self.grad_enabled)

    def new_step(self):
        return Progress()

    def batches_joined(self, step, batches):
        assert all(batch in step.batches for batch in batches)

    def step_ended(self, step):
        self.ended.append(
            f"{step.phase} {step.epoch or '-'}.{step.number} {'+'.join(b.name for b in step.batches)}".strip()
        )

    def play(self, event):
        tracker = self.tracker
        if event[0] == "+":
            tracker.fetch_begins()
            feed = self.feeds.setdefault(event[1], Feed())
            source = self.passes.setdefault(event[1], Pass(feed, lambda: self, self.fetcher, tracker.fetches))
            source.waiting.append(self.batches.setdefault(event[1:], Batch(event[1:], source, tracker.fetches)))
            tracker.fetched(source)
        elif event[0] == "-":
            tracker.fetch_begins()
            self.passes.pop(event[1]).end()
        elif event[0] == "~":
            self.passes.pop(event[1]).iterator = lambda: None
        elif event == "B":
            tracker.backward_ended(tracker.backward_begins())
        elif event == "U":
            tracker.updated(tracker.trained_last)
        elif "@" in event:
            phase, epoch = event.split("@")
            tracker.told(phase or None, int(epoch) if epoch else None)
        else:
            model, *names = event.split(":")
            self.grad_enabled = trains = model.isupper()
            step = tracker.call_begins(ord(model.upper()), [self.batches[name] for name in names])
            tracker.call_returned(step, ord(model.upper()), trains, trains)
            self.grad_enabled = True


LOOPS = {
    "plain": ("+a1 M:a1 B U +a2 M:a2 B U", "train 1.1 a1, train 1.2 a2"),
    "two epochs": ("+a1 M:a1 B U -a +a2 M:a2 B U", "train 1.1 a1, train 2.2 a2"),
    "a batch that is tried first": (
        "+b1 M:b1 B ~b +a1 M:a1 B U -a +a2 M:a2 B U",
        "train 1.1 b1, train 1.2 a1, train 2.3 a2",
    ),
    "a peek between epochs": ("+a1 M:a1 B U -a +n1 ~n M:n1 B +a2 M:a2 B U", "train 1.1 a1, train 1.2 n1, train 2.3 a2"),
    "short epochs under accumulation": ("+a1 M:a1 B ~a +a2 M:a2 B U", "train 1.1 a1, train 2.2 a2"),
    "epochs that are cut short": ("+a1 M:a1 B U ~a +a2 M:a2 B U", "train 1.1 a1, train 2.2 a2"),
    "a prediction with gradients": ("+a1 M:a1 B U -a M", "train 1.1 a1, eval 1.1"),
    "validation after a trainer's end": ("train@4 +a1 M:a1 B U @ +v1 m:v1", "train 4.1 a1, eval 4.1 v1"),
    "validation": ("+a1 M:a1 B U -a +v1 m:v1 +v2 m:v2 -v", "train 1.1 a1, eval 1.1 v1, eval 1.1 v2"),
    "validation first": ("+v1 m:v1 -v +a1 M:a1 B U", "eval -.0 v1, train 1.1 a1"),
    "a trainer's validation with gradients first": (
        "eval@0 +v1 M:v1 train@0 +a1 M:a1 B U",
        "eval -.0 v1, train -.1 a1",
    ),
    "a sum over three batches": ("+a1 M:a1 +a2 M:a2 +a3 M:a3 B U", "train -.0 a1, train -.2 a2, train 1.3 a3"),
    "validation without no_grad": ("+a1 M:a1 B U -a +v1 m:v1 -v +v2 M:v2 -v", "train 1.1 a1, eval 1.1 v1, eval 1.1 v2"),
    "validation between a fetch and its step": (
        "+a1 M B U +a2 +v1 m +v2 m -v M B U",
        "train 1.1 a1, eval 1.1 v1, eval 1.1 v2, train 1.2 a2",
    ),
    "one batch of validation between a fetch and its step": (
        "+a1 M B U +a2 +v1 m M B U",
        "train 1.1 a1, eval 1.1 v1, train 1.2 a2",
    ),
    "accumulation": ("+a1 M:a1 B +a2 M:a2 B U", "train 1.1 a1, train 1.2 a2"),
    "a GAN": ("+a1 G D:a1 D B U D B U +a2 G D:a2 D B U D B U", "train 1.1 a1, train 1.2 a2"),
    "a memory of the batch before": ("+a1 M:a1 B U +a2 M:a2 N:a1 B U", "train 1.1 a1, train 1.2 a2"),
    "a teacher": ("+a1 t:a1 M:a1 B U +a2 t:a2 M:a2 B U", "train 1.1 a1, train 1.2 a2"),
    "two loaders": ("+a1 +b1 M:a1 M:b1 B U +a2 +b2 M:a2 M:b2 B U", "train 1.1 a1+b1, train 1.2 a2+b2"),
    "a teacher on a second loader that starts again": (
        "+a1 +b1 M:a1 M:b1 B U +a2 -b +b2 t:b2 M:a2 B U",
        "train 1.1 a1+b1, train 1.2 b2+a2",
    ),
    "a small loader that is cycled within the loop's": (
        "+a1 +n1 M:n1 M:a1 B U +a2 -n +n2 M:n2 M:a2 B U -a +a3 -n +n3 M:n3 M:a3 B U",
        "train 1.1 n1+a1, train 1.2 n2+a2, train 2.3 n3+a3",
    ),
    "a small loader that is cycled in a zip": (
        "+b1 +a1 M:a1 M:b1 B U -b +b2 +a2 M:a2 M:b2 B U",
        "train 1.1 a1+b1, train 1.2 a2+b2",
    ),
    "a callback's evaluation": (
        "train@1 +a1 +v1 m:v1 +v2 m:v2 -v M:a1 B U",
        "eval 1.0 v1, eval 1.0 v2, train 1.1 a1",
    ),
    "loaders in turn": ("+a1 M:a1 B U +b1 M:b1 B U +a2 M:a2 B U", "train 1.1 a1, train 1.2 b1, train 1.3 a2"),
    "a prefetcher": ("+a1 +a2 M:a1 B U +a3 M:a2 B U -a M:a3 B U", "train 1.1 a1, train 1.2 a2, train 1.3 a3"),
    "a prefetcher's copies": ("+a1 +a2 M B U +a3 M B U -a M B U", "train 1.1 a1, train 1.2 a2, train 1.3 a3"),
    "a GAN with a prefetcher": (
        "+a1 +a2 G D:a1 B U G D B U -a G D:a2 B U G D B U",
        "train 1.1 a1, train 1.2 a2",
    ),
    "copies of batches in a cycle": ("+a1 M B U -a M B U M B U", "train 1.1 a1, train 1.2, train 1.3"),
    "copies of batches in a list": ("+a1 +a2 +a3 -a M:a1 B U M B U M B U", "train 1.1 a1, train 1.2 a2, train 1.3 a3"),
    "copies": ("+a1 M B U +a2 M B U", "train 1.1 a1, train 1.2 a2"),
    "a peek": ("+v1 -v +a1 M B U", "train 1.1 a1"),
    "a skipped batch": ("+a1 M:a1 B U +a2 M:a2 +a3 M:a3 B U", "train 1.1 a1, train 1.2 a2, train 1.3 a3"),
    "no loader": ("M B U M B U m m", "train -.1, train -.2, eval -.2, eval -.2"),
    "a recurrent cell": ("M M M B U M M M B U", "train -.1, train -.2"),
    "one batch, again and again": ("+a1" + " M:a1 B U" * 10, "train 1.1 a1, train 1.9 a1, train 1.10 a1"),
    "eight updates and a look": (
        "+a1" + " M:a1 B U" * 8 + " m:a1 +a2 M:a2 B U",
        "train 1.1 a1, eval 1.1 a1, train 1.2 a2",
    ),
    "one batch, with two optimizers": ("+a1" + " M:a1 B U U" * 6, "train 1.1 a1, train 1.5 a1, train 1.6 a1"),
    "one batch, with a second look": (
        "+a1" + " M:a1 B U m:a1" * 10,
        "train 1.1 a1, train 1.9 a1, train 1.10 a1, eval 1.10 a1",
    ),
    "a framework's epochs": (
        "train@7 +a1 M:a1 B U eval@7 +v1 M:v1 train@8 +a2 M:a2 B U",
        "train 7.1 a1, eval 7.1 v1, train 8.2 a2",
    ),
}


@pytest.mark.parametrize(("events", "steps"), LOOPS.values(), ids=LOOPS)
def test_the_steps_of_a_loop(events, steps):
    loop = Loop()
    for event in events.split():
        loop.play(event)
    loop.tracker.close()
    assert ", ".join(loop.ended) == steps


def test_the_tracker_needs_no_torch():
    code = "import sys, stepwatch.probe.loop.tracker; print('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "False\n"
