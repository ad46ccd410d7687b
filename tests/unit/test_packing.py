"""Under load, a helper process packs the steps. Whatever becomes of it, the same is stored."""

from contextlib import closing

import psutil
import pytest

from stepwatch.daemon import blocks, packing
from stepwatch.daemon.rollups import Stream
from stepwatch.daemon.store import Store
from stepwatch.records import Envelope, Labels, Run, Step
from stepwatch.summaries import Window
from support.workspace import wait_for

RUN = Run(id="abcdef", name="packed", host="here", started=0)
COUNT = 6000


def fill(store, meanwhile):
    for first in range(1, COUNT, 300):
        labels = Labels("classes", [0.0, 1.0], [3.0, 5.0], classes=2)
        steps = [
            Step(sequence=n, step=n, epoch=n // 1000, phase="train", time=n, seconds=1, loss=n % 97, labels=labels)
            for n in range(first, first + 300)
        ]
        store.add(Envelope(run=RUN, process="abcdef", steps=steps))
        meanwhile()
    stored = [step.step for _, block in store.all_steps(RUN.id) for step in block]
    losses = [stretch.values["loss"] for stretch in store.series(RUN.id, "curves", Window()).stretches]
    return stored, [(loss.min, loss.max, loss.count) for loss in losses], store.labels(RUN.id, Window())


@pytest.mark.parametrize("fate", ["finishes", "is overtaken", "is killed"])
def test_the_same_is_stored_with_a_helper(monkeypatch, fate):
    monkeypatch.setattr(packing, "BUSY_PACKS", 1)
    stream, helped = Stream(RUN.id, 0, "train"), []

    def meanwhile():
        if not helper.has(stream):
            return
        helped.append(fate)
        if fate == "is overtaken":
            with store.transaction() as db:
                blocks.pack(db, stream)
        elif fate == "is killed":
            psutil.Process(next(iter(helper._pool._processes))).kill()
        wait_for(helper._under_way[stream].done)

    with closing(Store(None)) as alone, closing(Store(None)) as store, closing(packing.Helper()) as helper:
        store.helper = helper
        outcome = fill(store, meanwhile)
        assert outcome == fill(alone, lambda: None)
    assert outcome[0] == list(range(1, COUNT + 1))
    assert len(helped) >= (1 if fate == "is killed" else 3)
