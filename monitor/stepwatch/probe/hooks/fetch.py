"""A loader is asked for a batch."""

from __future__ import annotations

import time
from typing import Any

import torch

from stepwatch.probe.capture.batches import FetchPlace
from stepwatch.probe.capture.tape import Tape
from stepwatch.probe.runtime import sites
from stepwatch.probe.runtime.containment import contained
from stepwatch.probe.step.live_step import LiveStep
from stepwatch.probe.step.probe import Args, Kwargs, NextBatch, Probe


def fetch(probe: Probe, next_batch: NextBatch, args: Args, kwargs: Kwargs) -> Any:
    iterator, place = args[0], FetchPlace.here(beyond=3)
    if probe.recorder.rerunning:
        probe.refuse_in_rerun("fetches data")
    next_batch = probe.director.source_of_batches(next_batch, iterator)
    if not probe.recorder.at_top_level:
        return _take(probe, next_batch, iterator, place)
    probe.recorder.enter()
    try:
        with contained("ending a step"):
            probe.steps.before_fetch()
            probe.loaders.awaiting(iterator)
        if probe.policy.interruption:
            probe.raise_if_asked()
        started = time.perf_counter()
        value = _take(probe, next_batch, iterator, place)
        with contained("beginning a step"):
            probe.director.after_fetch()
            probe.steps.after_fetch(time.perf_counter() - started)
            feed = probe.loaders.pass_of(iterator).feed
            probe.recorder.wanted = torch.is_grad_enabled() and (feed.trains or not feed.evaluates)
        return value
    finally:
        probe.recorder.leave()


def _take(probe: Probe, next_batch: NextBatch, iterator: Any, place: FetchPlace) -> Any:
    loaders = probe.loaders
    try:
        value = sites.caller_at(place.site)(next_batch, (iterator,), {})
    except StopIteration:
        loaders.ended(iterator)
        raise
    except Exception as error:
        with contained("noting a loader's error"):
            batch = loaders.undelivered(iterator, place)
            if probe.on_training_thread:
                probe.failed(error, LiveStep(Tape(), batches=[batch]))
        raise
    if not probe.on_training_thread and loaders.thread_fetches_for_itself:
        with contained("following a loader"):
            loaders.answered_keys(iterator)
        return value
    with contained("keeping a batch"):
        loaders.delivered(iterator, value, probe.director.keys_of_batch(loaders.answered_keys(iterator)), place)
        if not probe.on_training_thread and (step := probe.steps.current):
            step.fetched_since = True
    return value
