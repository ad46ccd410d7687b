"""The code that runs on every step: how much of it there is, and that none of it can harm a training."""

import itertools
from pathlib import Path

from stepwatch.probe.lifecycle import session
from stepwatch.probe.runtime import containment
from support.hot_path import WARM_UP, calls_of_each_step, traced, train
from support.watching import same_weights

# They only fence the calls that they make, and run the script's own.
SHELLS = {"__next__", "next_index", "__call__", "_top_level", "__torch_function__", "kernel", "backward"}
SHELLS |= {"zero_grad", "before_step", "_before_update", "after_step", "switching"}


def test_a_steady_step_makes_at_most_100_calls_of_ours(workspace):
    """Some steps also read the memory or are sampled, by the clock. It runs where nothing has been compiled."""
    script = workspace.write(
        "train.py",
        f"""
        import runpy
        steps = runpy.run_path({calls_of_each_step.__code__.co_filename!r})["calls_of_each_step"]()
        print(*(code.co_name for code in min(steps, key=len)))
        """,
    )
    calls = workspace.stepwatch("run", script).stdout.split()
    assert {"norms_in_use", "add_check", "row"} <= {*calls}
    assert len(calls) <= 100


def test_an_error_in_any_function_of_a_step_never_reaches_the_training(watch):
    calls = min(watch(calls_of_each_step).result, key=len)
    steps = WARM_UP + 12
    bare = train(steps, lambda number, step: step())

    def train_with_an_error(position):
        code, errors = calls[position], []

        def around_step(number, step):
            seen = itertools.count()

            def on_call(called):
                if called is code and next(seen) == calls[:position].count(code):
                    errors.append(number)
                    raise ZeroDivisionError

            return step() if number < WARM_UP or errors else traced(step, on_call)

        assert same_weights(train(steps, around_step), bare), code
        assert errors and containment.errors, code
        containment.errors.clear()

    def train_with_each():
        for position, code in enumerate(calls):
            if not (code.co_name in SHELLS and Path(code.co_filename).parent.name in ("hooks", "guards")):
                session.current.run._job.threads.begin_job()
                train_with_an_error(position)

    assert watch(train_with_each).incidents == []
