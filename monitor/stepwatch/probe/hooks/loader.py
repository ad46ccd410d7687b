"""Wraps the DataLoader's iterators."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from multiprocessing.process import BaseProcess
from typing import Any

import torch
from torch.utils.data import DataLoader, get_worker_info

from stepwatch.errors import TrainingStopped
from stepwatch.probe.capture.stand_ins import NoStandIn
from stepwatch.probe.core.failed_fetches import FailedFetches
from stepwatch.probe.core.probe import Probe
from stepwatch.probe.hooks.threads import Threads
from stepwatch.probe.hooks.wrapping import Function, install, refusal_to_rerun, unrecorded
from stepwatch.probe.runtime import sites, torch_compat
from stepwatch.probe.runtime.call_state import UNRECORDED
from stepwatch.probe.runtime.containment import contain, contained
from stepwatch.probe.runtime.patches import Patches
from stepwatch.probe.runtime.sites import Site
from stepwatch.probe.runtime.torch_compat import is_compiling
from stepwatch.watchdog.progress_format import LOADING


def hook_loaders(patches: Patches, threads: Threads, in_loader_worker: Callable[[], None]) -> None:
    base, shared = torch_compat.LoaderIterator, threads.shared
    next_batch, next_keys = base.__next__, getattr(base, torch_compat.NEXT_INDEX)
    create_fetcher: Function = torch_compat.DatasetKind.create_fetcher
    go_on = functools.partial(_go_on, threads, FailedFetches(shared), next_keys)

    def next_index(iterator: Any) -> Any:
        keys = _allowed_keys(threads, iterator, next_keys) if shared.exclusions.is_active else next_keys(iterator)
        try:
            iteration = None if threads.is_closed else shared.loaders.requested(iterator, keys)
            if iteration and (probe := threads.here.probe) and iteration.loading and not iteration.loading.workers:
                shared.progress.note(LOADING, probe.tracker, iteration.dataset, iteration.requests.get(0))
        except Exception as error:
            contain(error, "following a loader")
        return keys

    def __next__(iterator: Any) -> Any:
        if is_compiling() or threads.is_closed:
            return next_batch(iterator)
        probe, site, began, records = threads.here.probe, None, None, None
        if probe and probe.state.rerunning:
            raise refusal_to_rerun("fetches data")
        take = shared.injector.source_of_batches(next_batch, iterator) if shared.injector else next_batch
        if probe is None or probe.state.within:
            return _fetch_unseen(threads, probe, take, iterator, go_on)
        try:
            try:
                probe.state.enter(UNRECORDED)
                site = sites.here(1)
                began = probe.fetches.begin(iterator)
            except Exception as error:
                contain(error, "ending a step")
            if probe.policy.interruption:
                raise probe.policy.take_interruption()
            try:
                value = site.call(take, (iterator,), {}) if site else take(iterator)
            except Exception as error:
                if (made := go_on(probe, error, iterator, site, take)) is None:
                    raise
                (value,) = made
            try:
                if began is not None:
                    records = probe.fetches.end(iterator, value, site, began)
            except Exception as error:
                contain(error, "beginning a step")
            return value
        finally:
            try:
                probe.state.leave(None, probe.bad_values.pending, records)
            except Exception as error:
                contain(error, "beginning a step")

    def fetcher(*args: Any, **kwargs: Any) -> Any:
        # A spawned worker imports the script again, and with it the probe.
        if get_worker_info() is not None:
            in_loader_worker()
        return create_fetcher(*args, **kwargs)

    for owner, name in ((base, "__init__"), (torch_compat.WorkersIterator, torch_compat.RESET)):
        install(patches, owner, name, _beginning(getattr(owner, name), threads, is_new=owner is base))
    patches.before(DataLoader, "__init__", shared.setups.note_built)
    patches.around(BaseProcess, "start", shared.setups.start_process)
    install(patches, base, torch_compat.NEXT_INDEX, next_index)
    install(patches, base, "__next__", __next__)
    install(patches, torch_compat.DatasetKind, "create_fetcher", fetcher)


def _beginning(begin: Function, threads: Threads, *, is_new: bool) -> Function:
    def wrapper(iterator: Any, loader: Any, *args: Any, **kwargs: Any) -> Any:
        if is_compiling() or threads.is_closed:
            return begin(iterator, loader, *args, **kwargs)
        call, exclusions = sites.direct_call, threads.shared.exclusions
        with contained("following a loader"):
            source = threads.shared.loaders.began(loader, iterator)
            exclusions.begin_pass(iterator)
            call = Site.of(sys._getframe(1)).call
            source.note_setup(threads.shared.setups.of(loader, is_new))
        result = unrecorded(threads.here.probe, call, (begin, (iterator, loader, *args), kwargs), {})
        if is_new and exclusions.is_active and not torch_compat.Loading.of(iterator).has_indices:
            with contained("excluding samples"):
                exclusions.filter_stream(iterator, threads.shared.loaders.follow(iterator), _seems_to_evaluate(threads))
        return result

    return wrapper


def _allowed_keys(threads: Threads, iterator: Any, next_keys: Function) -> object:
    """An error here is not contained: the run would train on what it was told to leave out."""
    shared, draw = threads.shared, functools.partial(next_keys, iterator)
    keys = shared.exclusions.next_keys(iterator, draw)
    if threads.is_closed or not (
        (iteration := shared.loaders.follow(iterator)).loading and iteration.loading.has_indices
    ):
        return keys
    return shared.exclusions.without_excluded(iterator, iteration, keys, draw, _seems_to_evaluate(threads))


def _seems_to_evaluate(threads: Threads) -> bool:
    probe = threads.here.probe or threads.consumer()
    return bool(probe and probe.tracker.trained_last and probe.fetches.are_for_evaluation())


def _go_on(
    threads: Threads,
    failed: FailedFetches,
    next_keys: Function,
    probe: Probe | None,
    error: Exception,
    iterator: Any,
    site: Site | None,
    take: Function,
) -> tuple[Any] | None:
    """The batch to hand over in spite of the loader's error, if there is one."""
    while isinstance(error, NoStandIn):
        try:
            return (take(iterator),)
        except NoStandIn:
            continue
        except Exception as later:
            _note_failure(threads, probe, later, iterator, site)
            raise later from None
    made, consumer = None, probe or threads.consumer()
    if consumer and consumer.policy.recovers and not isinstance(error, StopIteration):
        shared, draw, evaluates = threads.shared, functools.partial(next_keys, iterator), _seems_to_evaluate(threads)
        iteration = shared.loaders.follow(iterator)
        trains = iteration.source.feed.training_passes or (torch.is_grad_enabled() and not evaluates)

        def replace(keys: object) -> object:
            return shared.exclusions.without_excluded(iterator, iteration, keys, draw, evaluates)

        with contained("passing over a sample"):
            made = failed.made_again(error, iterator, consumer, site, "train" if trains else "eval", replace)
    if consumer and isinstance(made, TrainingStopped):
        consumer.policy.interrupt(made)
        raise consumer.policy.take_interruption() from error
    if made is None:
        _note_failure(threads, probe, error, iterator, site)
    else:
        # A worker's error is in a cycle with its frames, which would keep the iterator and the dataset alive.
        error.with_traceback(None)
    return made if isinstance(made, tuple) else None


def _fetch_unseen(threads: Threads, probe: Probe | None, take: Function, iterator: Any, go_on: Function) -> Any:
    """By a thread that does not train, or from inside a call."""
    shared, site = threads.shared, sites.here(2)
    try:
        value = site.call(take, (iterator,), {}) if site else take(iterator)
    except Exception as error:
        if (made := go_on(probe, error, iterator, site, take)) is None:
            raise
        (value,) = made
    with contained("keeping a batch"):
        consumer = probe or threads.consumer()
        steps, keys = consumer.tracker.steps if consumer else 0, shared.injector and shared.injector.served_keys()
        source = shared.loaders.delivered(iterator, value, site, torch.is_grad_enabled(), steps, keys).source
        if source and probe:
            probe.steps.queue.note_fetch(source)
        elif source and consumer and not source.fetcher.trains:
            consumer.tracker.fetched_elsewhere(source)
    return value


def _note_failure(threads: Threads, probe: Probe | None, error: Exception, iterator: Any, site: Site | None) -> None:
    with contained("noting a loader's error"):
        consumer = probe or threads.consumer()
        if not isinstance(error, StopIteration):
            if consumer:
                consumer.fetches.failed(error, iterator, site, in_a_prefetcher=probe is None)
            return
        source = threads.shared.loaders.follow(iterator).source
        source.end()
        if consumer and source.waiting and (probe or not source.fetcher.trains):
            consumer.steps.queue.note_fetch(source)
        if probe:
            probe.fetches.exhausted()
