"""Tells a run's trials apart, and sends each one's settings. It works only on a step that has a new model or optimizer.

The training thread reads the live objects. Git and the search for secrets are left to other threads.
"""

from __future__ import annotations

import functools
import hashlib
import shlex
import sys
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from msgspec.structs import replace
from torch import nn

from stepwatch.probe.capture.models import parameters_of
from stepwatch.probe.config import environment, sources, training
from stepwatch.probe.config.script import ScriptSettings
from stepwatch.probe.config.seen import Seen
from stepwatch.probe.runtime.background import OwnThread
from stepwatch.probe.runtime.containment import contained
from stepwatch.probe.runtime.patches import Patches
from stepwatch.schema.records import Config, Run, Setup, new_id
from stepwatch.settings import Settings
from stepwatch.text import redaction

MOST_DESCRIPTIONS = 2000
"""A script may build a model for every step, as in meta-learning."""
MOST_OF_A_KIND = 4
SHORTEST_TRIAL = 10
"""In steps. A new model that comes sooner takes turns with the earlier ones, unless they are gone."""
SECONDS_FOR_GIT_AT_EXIT = 1
_NAMES_ONLY_CODE = ("model", "optimizer", "scheduler", "loader", "dataset", "torch", "version", "git")


class Outlet(Protocol):
    run: Run
    rank: int

    def add_setup(self, finish: Callable[[], Setup]) -> None: ...


@dataclass
class _Trial:
    setup: Setup
    sweep: Config
    models: weakref.WeakSet[nn.Module] = field(default_factory=weakref.WeakSet)
    optimized: set[int] = field(default_factory=set)

    def ends_before(self, step: int, models: Sequence[nn.Module]) -> bool:
        is_replaced = bool(models) and "model.class" in self.setup.config and not any(m in self.models for m in models)
        return is_replaced and (step - self.setup.first_step >= SHORTEST_TRIAL or not self.models)

    def next_group(self, kind: str) -> str | None:
        names = (kind, *(f"{kind}{number}" for number in range(2, MOST_OF_A_KIND + 1)))
        return next((name for name in names if f"{name}.class" not in self.setup.config), None)


class Recorder:
    def __init__(self, hide_arguments: Callable[[Run, list[str]], None]) -> None:
        """`hide_arguments` gets the secrets that only the script's parser has shown to be such, as in `-p VALUE`."""
        self._hide_arguments = hide_arguments
        self.script, self._schedulers, self._sources = ScriptSettings(), training.Schedulers(), sources.Sources()
        self._optimizers, self._lock = training.NewOptimizers(), threading.RLock()
        self._run: tuple[str, int] | None = None
        self._trials: dict[int, _Trial] = {}
        self._descriptions = 0
        self._commit: Config = {}
        self._git: OwnThread | None = None
        self._files: Callable[[], sources.Files] = lambda: sources.Files({}, {})
        self._first: _Trial | None = None
        self._send: Callable[[_Trial], None] = lambda trial: None

    def follow(self, patches: Patches) -> None:
        self.script.follow(patches)
        self._schedulers.follow(patches)
        self._optimizers.follow(patches)
        self._sources.follow(patches)

    def describe(self, seen: Seen, outlet: Outlet, settings: Settings, source_files: Sequence[str]) -> None:
        """Rank 0 speaks for the run."""
        with self._lock:
            if is_new_run := self._run != (outlet.run.id, outlet.run.attempt):
                self._run, self._trials, self._descriptions = (outlet.run.id, outlet.run.attempt), {}, 0
            self._descriptions += 1
            if outlet.rank or self._descriptions > MOST_DESCRIPTIONS:
                return
            # A notebook's arguments are those of its kernel.
            arguments = [*map(str, sys.argv[1:])] if outlet.run.script else []
            is_early = any(not each.setup.first_step for each in self._trials.values())
            trial = self._trial_of(seen, arguments)
            known = len(trial.setup.config)
            self._add(trial, seen)
            self._send = functools.partial(self._send_to, outlet, settings, arguments)
            if is_new_run or is_early:
                self._begin_run(trial, outlet.run.script, source_files)
            if is_early or len(trial.setup.config) > known or not trial.setup.revision:
                self._send(trial)

    def finish(self, outlet: Outlet, settings: Settings, source_files: Sequence[str]) -> None:
        """At the end of a job. A run that never trained has settings too."""
        if self._run != (outlet.run.id, outlet.run.attempt):
            self.describe(Seen(), outlet, settings, source_files)
        if git := self._git:
            self._git = None
            git.join(SECONDS_FOR_GIT_AT_EXIT)

    def _trial_of(self, seen: Seen, arguments: Sequence[str]) -> _Trial:
        trial, sweep = self._trials.get(seen.thread), self.script.of_a_sweep()
        signs = seen.since, self.script.take_start_of_trial(), *self._optimizers.times_of(seen.optimizers)
        # A script may make all its optimizers at the start.
        began = min([time.time(), *(sign for sign in signs if not trial or sign > trial.setup.time)])
        if trial and not trial.setup.first_step:
            # It was described before any step.
            setup = replace(trial.setup, time=time.time(), first_step=seen.step, config={})
            trial = self._trials[seen.thread] = _Trial(setup, sweep)
        elif trial is None or sweep != trial.sweep or trial.ends_before(seen.step, seen.models):
            setup = Setup(id=new_id(), time=time.time(), began=began, first_step=seen.step, thread=seen.thread)
            trial = self._trials[seen.thread] = _Trial(setup, sweep)
        if not trial.setup.config:
            trial.setup.config = self.script.read(arguments) | training.of_torch()
        return trial

    def _add(self, trial: _Trial, seen: Seen) -> None:
        config = trial.setup.config
        for model in seen.models:
            if model not in trial.models and (group := trial.next_group("model")):
                config |= training.of_model(group, model)
            trial.models.add(model)
        for optimizer in seen.optimizers:
            # One that is made again, as for each epoch, is no further optimizer.
            parameters = {*map(id, parameters_of(optimizer))}
            if not parameters <= trial.optimized and (group := trial.next_group("optimizer")):
                trial.optimized |= parameters
                config |= training.of_optimizer(group, optimizer)
                for scheduler in self._schedulers.of(optimizer):
                    if group := trial.next_group("scheduler"):
                        config |= training.of_scheduler(group, scheduler)
        if seen.loader is not None and "dataset.class" not in config:
            config |= training.of_loader(seen.loader)

    def _begin_run(self, first: _Trial, script: str | None, source_files: Sequence[str]) -> None:
        named = [value for name, value in first.setup.config.items() if name.startswith("args.")]
        others = sources.config_files(named)
        self._first, self._files = first, functools.cache(lambda: self._sources.read(script, source_files, others))
        folder = Path(script).parent if script and "-packages" not in script else Path()
        if environment.is_in_git(folder := folder.absolute()):
            self._git = OwnThread(self._await_git, environment.ask_for_commit(folder))
            self._git.start()

    def _await_git(self, answer: Callable[[], Config]) -> None:
        with contained("reading the commit"):
            commit = answer()
            with self._lock:
                if commit != self._commit:
                    self._commit = commit
                    for trial in self._trials.values():
                        self._send(trial)

    def _send_to(self, outlet: Outlet, settings: Settings, arguments: Sequence[str], trial: _Trial) -> None:
        trial.setup.revision += 1
        told = replace(trial.setup, config=trial.setup.config | self._commit)
        hide = functools.partial(self._hide_arguments, outlet.run)
        finish = functools.partial(_finished, told, arguments, self._files, trial is self._first, settings, hide)
        outlet.add_setup(functools.cache(finish))


def _finished(
    setup: Setup,
    arguments: Sequence[str],
    files: Callable[[], sources.Files],
    with_files: bool,
    settings: Settings,
    hide_arguments: Callable[[list[str]], None],
) -> Setup:
    config = setup.config | environment.variables(files().texts.values()) | environment.versions()
    known = [*redaction.behind_short_options(arguments, files().texts.values()), *filter(None, [settings.webhook])]
    config, secrets = redaction.mask_settings(config, known)
    screened = redaction.redact(arguments).words
    if (words := redaction.without_words(screened, secrets)) != screened:
        hide_arguments(secrets)
    config = {"arguments": redaction.mask_text(shlex.join(words), secrets, is_code=True)[:4000], **config}
    if settings.capture != "full":
        config = {name: _private(name, value) for name, value in config.items()}
    found = sources.as_records(files(), secrets, with_text=settings.capture == "full") if with_files else {}
    return replace(setup, config=config, sources=found)


def _private(name: str, value: Any) -> Any:
    """A text may name a file or a person. Four digits of its digest show a change, and are too few to identify it."""
    if not (value and isinstance(value, str)) or name.partition(".")[0].rstrip("0123456789") in _NAMES_ONLY_CODE:
        return value
    return f"(private {hashlib.sha256(value.encode(errors='replace')).hexdigest()[:4]})"
