"""Other threads, a deep stack, and very many modules or models."""

import gc
import signal
import sys
import threading
import weakref
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

from stepwatch.probe.lifecycle import session
from support.watching import classification, fit, loader_of, network, same_weights


class Owned(nn.Parameter):
    """It notes each thread that asks for its gradient."""

    @property
    def grad(self):
        self.askers.add(threading.get_ident())
        return torch.Tensor.grad.__get__(self)

    @grad.setter
    def grad(self, value):
        torch.Tensor.grad.__set__(self, value)


def in_lockstep(batches, barrier):
    for batch in batches:
        barrier.wait(60)
        yield batch


def test_models_that_train_side_by_side_are_untouched_and_never_read_by_another_thread(watch):
    def trial(model, data, barrier):
        model[0].weight = Owned(model[0].weight)
        model[0].weight.askers = set()
        fit(model, in_lockstep(loader_of(*data), barrier), epochs=1)
        return model, model[0].weight.askers - {threading.get_ident()}

    def train():
        torch.manual_seed(0)
        barrier = threading.Barrier(2)
        # Made first, because a loader draws from the same random stream once its thread has begun.
        trials = [(network(), classification()) for _ in range(2)]
        with ThreadPoolExecutor(2) as pool:
            jobs = [pool.submit(trial, model, data, barrier) for model, data in trials]
        return [job.result() for job in jobs]

    bare, watched = train(), watch(train)
    assert all(same_weights(ours, theirs) for (ours, _), (theirs, _) in zip(watched.result, bare, strict=True))
    assert [strangers for _, strangers in watched.result] == [set(), set()]
    steps = [step for _, block in watched.client.all_steps(watched.run.id) for step in block]
    assert Counter(step.thread for step in steps) == {1: 12, 2: 12}
    assert watched.incidents == []


def test_forward_passes_that_overlap_leave_the_recursion_limit_as_it_was(watch):
    class Waits(nn.Linear):
        def forward(self, entered, awaited):
            entered.set()
            assert awaited.wait(60)
            return super().forward(torch.ones(1))

    def train():
        first_began, second_began, first_ended = (threading.Event() for _ in range(3))
        with ThreadPoolExecutor(1) as pool:
            second = pool.submit(lambda: first_began.wait(60) and Waits(1, 1)(second_began, first_ended))
            Waits(1, 1)(first_began, second_began)
            first_ended.set()
            second.result()
        return sys.getrecursionlimit()

    assert sys.getrecursionlimit() == watch(train).result


def test_each_thread_has_its_own_fault_reported(watch):
    def train():
        barrier, trials = threading.Barrier(3), [(network(), classification()) for _ in range(3)]
        trials[0][1][0][20] = torch.nan
        trials[2][1][1][90] = 7
        with ThreadPoolExecutor(3) as pool:
            jobs = [pool.submit(fit, model, in_lockstep(loader_of(*data), barrier)) for model, data in trials]
        jobs[2].result()

    watched = watch(train, raises=IndexError)
    found = {(incident.rule, *incident.samples) for incident in watched.incidents}
    assert found == {("nonfinite-input", 20), ("index-out-of-range", 90)}


def test_a_pools_thread_that_outlives_the_run_has_its_last_step_judged(watch):
    def train(pool):
        features, labels = classification()
        labels[-1] = 7
        pool.submit(fit, network(), loader_of(features, labels)).exception()

    with ThreadPoolExecutor(1) as pool:
        assert watch(lambda: train(pool)).fault.samples == [95]


def test_another_threads_batch_is_never_blamed(watch):
    def evaluate(model, barrier):
        with torch.no_grad():
            for x, _ in in_lockstep(loader_of(*classification(), batch_size=4), barrier):
                model(x)

    def train():
        (features, labels), barrier = classification(192), threading.Barrier(2)
        features[100] = torch.nan
        thread = threading.Thread(target=evaluate, args=(network(), barrier))
        thread.start()
        fit(network(), in_lockstep(((torch.tensor(x.numpy()), y) for x, y in loader_of(features, labels)), barrier))
        thread.join()

    assert watch(train).fault.samples == [100]


def test_a_fault_in_a_threads_first_step_names_its_sample(watch):
    def train():
        features, labels = classification()
        features[3] = torch.nan
        with ThreadPoolExecutor(1) as pool:
            pool.submit(fit, network(), loader_of(features, labels)).result()

    assert watch(train).fault.samples == [3]


def test_the_script_sees_no_thread_of_ours(watch):
    before = set(threading.enumerate())
    assert watch(lambda: (fit(network(), loader_of(*classification())), set(threading.enumerate()))).result[1] <= before


def test_steps_are_kept_where_no_thread_can_be_started(workspace):
    script = workspace.write(
        "train.py",
        """
        import _thread, torch
        def refuse(*args):
            raise RuntimeError("can't create new thread at interpreter shutdown")
        torch.nn.Linear(2, 2)(torch.ones(2)).sum().backward()
        _thread.start_new_thread = refuse
        """,
    )
    assert workspace.stepwatch("run", script).returncode == 0
    assert [run["step"] for run in workspace.runs()] == [1]


def test_a_handler_is_never_installed_from_another_thread(watch, monkeypatch):
    import faulthandler

    threads, register = [], faulthandler.register
    monkeypatch.setattr(
        faulthandler, "register", lambda *a, **k: (threads.append(threading.current_thread()), register(*a, **k))
    )

    def train():
        before = len(threads)
        signal.signal(signal.SIGTERM, signal.signal(signal.SIGTERM, lambda *_: None))
        return threads[before:]

    assert watch(train).result == ([] if sys.platform == "win32" else [threading.main_thread()])


class Tree(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(2, 2)

    def forward(self, depth):
        return self(depth - 1).tanh() if depth else self.table(torch.tensor([1]))


def test_a_model_recurses_as_deeply_as_it_would_unwatched(watch):
    def trains_at(depth):
        try:
            Tree()(depth).sum().backward()
        except RecursionError:
            return False
        return True

    def nested(levels):
        return nested(levels - 1) if levels else next(depth for depth in range(330, 0, -1) if trains_at(depth))

    # As many frames as `watch` puts in between.
    deepest, limit = nested(2), sys.getrecursionlimit()
    watched = watch(lambda: (trains_at(deepest), sys.getrecursionlimit()))
    assert (watched.result, watched.incidents) == ((True, limit), [])


def lines_run_by(work):
    count = 0

    def trace(frame, event, argument):
        nonlocal count
        count += 1
        return trace if "stepwatch" in frame.f_code.co_filename else None

    sys.settrace(trace)
    try:
        work()
    finally:
        sys.settrace(None)
    return count


def heads(count):
    modules = nn.ModuleList(nn.Linear(2, 2) for _ in range(count))
    optimizer = torch.optim.SGD(modules.parameters(), 0.1)
    for x, y in loader_of(torch.rand(8, 2), torch.rand(8, 2), batch_size=4):
        optimizer.zero_grad()
        sum(((module(x) - y) ** 2).mean() for module in modules).backward()
        optimizer.step()


def sweep(count):
    kept = []
    for _ in range(count):
        model, batches = nn.Linear(6, 4), loader_of(*classification(16))
        kept.append((model, batches, optimizer := torch.optim.SGD(model.parameters(), 0.1)))
        for x, _ in batches:
            model.zero_grad()
            model(x).sum().backward()
            optimizer.step()


def fields(count):
    model = nn.Linear(2, 2)
    for batch in torch.utils.data.DataLoader([{f"f{n}": torch.rand(2) for n in range(count)}] * 4, 2):
        model(torch.cat([*batch.values()])).sum().backward()


@pytest.mark.parametrize("grows", [heads, sweep, fields])
def test_ten_times_the_size_takes_no_more_than_ten_times_the_work(watch, grows):
    few, many = (watch(lambda n=n: lines_run_by(lambda: grows(n))).result for n in (40, 400))
    assert many < 12 * few


def test_a_finished_job_is_let_go(watch):
    def train():
        fit(network(), loader_of(*classification()))
        finished = weakref.ref(session.current.run._job.threads.main())
        session.current.run.next_job()
        fit(network(), loader_of(*classification()))
        gc.collect()
        return finished()

    assert watch(train).result is None
