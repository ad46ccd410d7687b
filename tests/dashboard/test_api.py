"""The read side of the daemon: verdicts, thinned series and the fate of alerts."""

import itertools
import math
import random
from contextlib import closing

import pytest

from stepwatch.client import NotFound
from stepwatch.daemon.storage.store import Store
from stepwatch.errors import StepwatchError
from stepwatch.home.paths import Launch
from stepwatch.schema.records import Envelope, Labels, Run, Stats, Step, new_id
from stepwatch.schema.summaries import Epoch, Window
from support.workspace import wait_for

WARNING = {"rule": "divergence", "severity": "warning"}


@pytest.mark.parametrize(
    ("status", "incidents", "state", "finding"),
    [
        ("running", [], "healthy", None),
        ("running", [WARNING], "warned", 0),
        ("running", [WARNING | {"resolved_at": 9}], "healthy", 0),
        ("running", [{"rule": "nonfinite-input"}, WARNING], "faulted", 0),
        ("running", [{"rule": "stalled"}], "stalled", 0),
        ("running", [{"rule": "stalled", "severity": "warning"}, WARNING], "stalled", 0),
        ("running", [{"rule": "stalled", "resolved_at": 9}], "healthy", 0),
        ("running", [{"rule": "killed"}], "killed", 0),
        ("finished", [{"rule": "stalled"}], "finished", 0),
        ("finished", [WARNING], "warned", 0),
        ("interrupted", [], "interrupted", None),
        ("preempted", [], "preempted", None),
        ("failed", [], "faulted", None),
        ("failed", [{"rule": "nonfinite-input"}, {"rule": "crash", "caused_by": "abcdef"}], "faulted", 0),
        ("killed", [WARNING, {"rule": "killed"}], "killed", 1),
    ],
)
def test_verdicts(feed, client, status, incidents, state, finding):
    run = feed().steps([1])
    made = [run.incident(**fields) for fields in incidents]
    if status != "running":
        run.end(status)
    (verdict,) = [verdict for verdict in client.verdicts() if verdict.run.id == run.id]
    assert verdict.state == state
    assert (verdict.finding and verdict.finding.id) == (None if finding is None else made[finding].id)
    assert client.run(run.id).verdict == verdict


def test_progress_epochs_and_ranks(feed, client):
    run = feed().steps(range(1, 126), epoch=lambda n: 1 + (n - 1) // 100, time=lambda n: n / 5).steps([1, 2], rank=3)
    detail = client.run(run.id)
    assert detail.epochs == [Epoch(1, 1), Epoch(2, 101)]
    assert (detail.verdict.epoch_progress, detail.verdict.steps_per_second) == (0.25, pytest.approx(5))
    assert [(rank.rank, rank.step) for rank in detail.ranks] == [(0, 125), (3, 2)]


@pytest.fixture(scope="module")
def long_run():
    """Delivered in uneven pieces, out of order, and some of them twice."""
    chance = random.Random(0)
    losses = {
        n: chance.choice([math.nan, math.inf]) if n % 997 == 0 else chance.paretovariate(1) for n in range(1, 40_001)
    }
    steps = [Step(sequence=n, step=n, phase="train", time=n, seconds=1, loss=loss) for n, loss in losses.items()]
    cuts = [0, *sorted(chance.sample(range(len(steps)), 100)), len(steps)]
    pieces = [steps[max(0, start - 3) : end] for start, end in itertools.pairwise(cuts)]
    run = Run(id=new_id(), name="long", host="test", started=0)
    with closing(Store(None)) as store:
        for piece in chance.sample(pieces, len(pieces)) + pieces[:10]:
            store.add(Envelope(run=run, process=run.id, steps=piece))
        yield store, run.id, losses


@pytest.mark.parametrize("most", [2, 7, 60, 500])
@pytest.mark.parametrize(("first", "last"), [(0, 10**9), (990, 1010), (5_555, 23_456)])
def test_thinned_series_equal_the_steps_that_they_stand_for(long_run, first, last, most):
    store, run, losses = long_run
    stretches = store.series(run, "curves", Window(first=first, last=last, most=most)).stretches
    assert min(most // 2, 21) <= len(stretches) <= most
    covered = [n for stretch in stretches for n in range(stretch.first, stretch.last + 1)]
    assert covered == list(range(covered[0], covered[-1] + 1))
    assert covered[0] <= max(first, 1) and covered[-1] >= min(last, 40_000)
    for stretch in stretches:
        values, spread = [losses[n] for n in range(stretch.first, stretch.last + 1)], stretch.values["loss"]
        finite = [value for value in values if math.isfinite(value)]
        assert (spread.count, spread.nan, spread.inf) == (
            len(finite),
            sum(map(math.isnan, values)),
            values.count(math.inf),
        )
        if finite:
            assert (spread.min, spread.max) == (min(finite), max(finite))
            assert spread.mean == pytest.approx(sum(finite) / len(finite))


def test_extreme_and_wholly_nonfinite_readings_come_back_as_strict_json(feed, client):
    fields = {"x": Stats("float32", math.nan, math.nan, math.nan, math.nan, nan=6)}
    run = feed().steps(range(1, 65), loss=lambda n: (-1) ** n * 1.7e308, fields=fields)
    loss = client.series(run.id, "curves", Window(most=2)).stretches[0].values["loss"]
    assert (loss.min, loss.max, math.isfinite(loss.mean)) == (-1.7e308, 1.7e308, True)
    inputs = client.series(run.id, "inputs", Window(most=2)).stretches
    assert [sum(getattr(s.values["x"], name) for s in inputs) for name in ("count", "nan")] == [0, 6 * 64]


def test_the_evaluation_batches_after_one_step_become_one_point(feed, client):
    run = feed().steps(range(4), phase="eval", step=10, loss=float)
    (stretch,) = client.series(run.id, "curves", Window(phase="eval")).stretches
    assert (stretch.first, stretch.values["loss"].mean, stretch.values["loss"].count) == (10, 1.5, 4)


def test_regression_targets_with_ever_different_bins_add_up(feed, client):
    run = feed().steps(
        range(1, 301), epoch=lambda n: n // 100, labels=lambda n: Labels("regression", [-n, n], [1, 2], n / 7)
    )
    history = client.labels(run.id, Window(most=4, last=250))
    assert list(history.epochs) == [0, 2]
    last = history.epochs[2]
    assert sum(count for position, count in last.counts.items() if position < 0) == 100
    assert sum(count for position, count in last.counts.items() if position * last.width >= 128) == 200


def test_bad_requests_are_refused_in_one_line(feed, client):
    run = feed()
    with pytest.raises(NotFound, match="no such run"):
        client.series(run.id, "curves", Window())
    run.steps([1])
    with pytest.raises(NotFound, match="no such topic; there are curves"):
        client.series(run.id, "weather", Window())
    with pytest.raises(StepwatchError, match=r"400.*most"):
        client.series(run.id, "curves", Window(most=0))
    with pytest.raises(NotFound, match="no such incident"):
        client.acknowledge("abcdef")


@pytest.mark.parametrize(
    ("statuses", "outcome", "attempts", "failure"), [([503], "delivered", 2, None), ([403], "failed", 1, "HTTP 403")]
)
def test_the_fate_of_an_alert_is_kept(site, feed, client, receiver, statuses, outcome, attempts, failure):
    run, receiver.statuses = feed(), list(statuses)
    site.home.save_launch(run.id, Launch(command=None, directory="", environment={}, webhook=receiver.url))
    incident = run.incident()
    (delivery,) = wait_for(lambda: [d for d in client.incident(incident.id).deliveries if d.outcome != "waiting"])
    assert (delivery.outcome, delivery.attempts, delivery.failure) == (outcome, attempts, failure)
    assert receiver.url == f"http://{delivery.host}/hook/s3cr3t"
    assert client.status()["alerts_waiting"] == 0
