"""Which of a watched script's child processes are watched too. This module does not import torch.

A worker of `mp.spawn` is watched from its start. Any other child is watched once it joins a process group or makes an
optimizer. Helpers, such as the workers of a loader or a pool, never are.
"""

from __future__ import annotations

import functools
import multiprocessing
import pkgutil
import sys
from collections.abc import Callable
from multiprocessing.process import BaseProcess
from types import ModuleType
from typing import Any, NamedTuple

import wrapt

from stepwatch.probe.runtime.patches import Function, Patches
from stepwatch.schema.records import Run
from stepwatch.settings import Settings
from stepwatch.system import launchers

_HELPERS = ("torch.utils.data", "multiprocessing.", "concurrent.futures", "loky", "joblib")


class ParentRun(NamedTuple):
    """What a child needs to join its parent's run."""

    settings: Settings
    run: Run
    rank: int
    entry_point: str
    """The function that begins the watching. By name, since importing it imports torch, which a child may not want."""


inherited: ParentRun | None = None
_triggers = Patches()


def is_helper(process: BaseProcess | None = None) -> bool:
    target = vars(process or multiprocessing.current_process()).get("_target")
    return str(getattr(target, "__module__", "")).startswith(_HELPERS)


def is_starting() -> bool:
    """A spawned child imports the script again before it learns what it is for."""
    return bool(getattr(multiprocessing.current_process(), "_inheriting", False))


def is_loader_worker() -> bool:
    data = sys.modules.get("torch.utils.data")
    return data is not None and data.get_worker_info() is not None


def pass_on(patches: Patches, parent_run: Callable[[], ParentRun]) -> None:
    """Through the process object and not the environment, which the script's other commands would inherit too."""

    def start(original: Function, process: BaseProcess) -> Any:
        if is_helper(process) or "run" in vars(process):
            return original(process)
        vars(process)["run"] = functools.partial(_run_child, parent_run())
        try:
            return original(process)
        finally:
            vars(process).pop("run", None)

    patches.around(BaseProcess, "start", start)


def wait_for_training(parent_run: ParentRun) -> None:
    global inherited, _triggers
    _triggers.remove()
    inherited, _triggers = parent_run, Patches()
    wrapt.register_post_import_hook(functools.partial(_set_triggers, _triggers), "torch")


def _run_child(parent_run: ParentRun) -> None:
    process = multiprocessing.current_process()
    del vars(process)["run"]
    wait_for_training(parent_run)
    if launchers.is_spawned_rank():
        _begin_watching()
    process.run()


def _set_triggers(triggers: Patches, torch: ModuleType) -> None:
    from stepwatch.probe.runtime import torch_compat

    triggers.before(torch.optim.Optimizer, "__init__", _begin_watching)
    if torch.distributed.is_available():
        triggers.after(torch.distributed.distributed_c10d, torch_compat.SETS_THE_DEFAULT_GROUP, _begin_watching)


def _begin_watching(*args: object, **kwargs: object) -> None:
    _triggers.remove()
    if inherited and not is_helper():
        pkgutil.resolve_name(inherited.entry_point)()
