"""Steps that several training threads of one process send in turn."""

from contextlib import closing

from msgspec.structs import replace

from stepwatch.daemon.ingest.intake import Intake
from stepwatch.daemon.storage.store import Store
from stepwatch.rules import ENDED
from stepwatch.rules.trend_runner import IDLE_STEPS, MOST_THREADS, Watchers
from stepwatch.schema.records import Envelope
from stepwatch.schema.summaries import Window
from support.records import a_run, a_step


def interleaved(*threads):
    turns = [replace(step, thread=thread) for turn in zip(*threads, strict=True) for thread, step in enumerate(turn)]
    return [replace(step, sequence=sequence) for sequence, step in enumerate(turns)]


def news(steps):
    watchers = Watchers({})
    return [(step.thread, step.step, rule.name, found) for step in steps for rule, found in watchers.observe(step)]


def scaled(*scales, jobs=None):
    return [a_step(n + 1, loss_scale=scale, job=jobs[n] if jobs else 0) for n, scale in enumerate(scales)]


def test_a_thread_gets_the_warnings_that_it_would_get_alone():
    diverging = [a_step(n, loss=1.2 ** max(0, n - 200)) for n in range(1, 261)]
    folds = [a_step(n, loss=1e4, job=n // 50) for n in range(1, 261)]
    alone = news(diverging)
    assert {name for _, _, name, _ in alone} == {"divergence"}
    assert news(interleaved(diverging, folds)) == alone


def test_a_warning_ends_only_when_no_thread_has_it():
    recovers, is_replaced = scaled(64, 0.5, 64, 64), scaled(64, 0.5, 2, 64, jobs=[0, 0, 0, 1])
    for threads, last in (((recovers, is_replaced), (1, 4)), ((scaled(64, 0.5, 2, 2), is_replaced), None)):
        ends = [(thread, step) for thread, step, _, found in news(interleaved(*threads)) if found is ENDED]
        assert ends == ([last] if last else [])


def test_a_thread_too_many_is_followed_once_another_has_gone_idle():
    steps = interleaved(*[scaled(64, 0.5)] * (MOST_THREADS + 1))
    late = [a_step(n, thread=MOST_THREADS, loss_scale=0.5 if n % 2 else 2**16) for n in range(100, 100 + IDLE_STEPS)]
    assert [thread for thread, *_ in news(steps)] == list(range(MOST_THREADS))
    assert MOST_THREADS not in [thread for thread, *_ in news(steps + late[: IDLE_STEPS // 2])]
    assert MOST_THREADS in [thread for thread, *_ in news(steps + late)]


def stored(store, steps):
    run, intake = a_run(), Intake(store, [])
    for start in range(0, len(steps), 70):
        intake.accept(Envelope(run=run, process=run.id, steps=steps[start : start + 70]))
    return run


def test_steps_with_equal_numbers_are_all_stored_and_charted_together():
    steps = interleaved(*([a_step(n, loss=loss) for n in range(1, 1501)] for loss in (1.0, 3.0)))
    with closing(Store(None)) as store:
        run = stored(store, steps)
        assert store.latest_steps(run.id, run.id, 10_000) == steps
        for window in (Window(), Window(most=20), Window(first=700, last=720)):
            losses = [stretch.values["loss"] for stretch in store.series(run.id, "curves", window).stretches]
            assert {(loss.min, round(loss.mean, 6), loss.max) for loss in losses} == {(1, 2, 3)}


def test_the_speed_is_that_of_one_thread():
    behind, ahead = ([a_step(start + n, time=n / 4) for n in range(1, 101)] for start in (0, 5000))
    with closing(Store(None)) as store:
        run = stored(store, interleaved(behind, ahead))
        assert store.progress(run.id, 0).steps_per_second == 4
