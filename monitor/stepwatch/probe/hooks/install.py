"""Patches torch so that the probe hears of every fetch, forward pass, backward pass and update.

Nothing is attached to the user's own objects, so models pickle, copy and compile as before.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch

from stepwatch.probe.guards.kernels import KERNELS
from stepwatch.probe.hooks.backward import hook_backward
from stepwatch.probe.hooks.compiler import hook_compiler
from stepwatch.probe.hooks.forward import hook_forward
from stepwatch.probe.hooks.loader import hook_loaders
from stepwatch.probe.hooks.optimizer import hook_updates
from stepwatch.probe.hooks.saving import OnSaved, hook_saving
from stepwatch.probe.hooks.schedulers import hook_schedulers
from stepwatch.probe.hooks.threads import Threads
from stepwatch.probe.runtime import torch_compat
from stepwatch.probe.runtime.patches import Function, Patches
from stepwatch.text.explanation import say


@functools.cache
def _say_what_is_off() -> None:
    if notice := torch_compat.notice():
        say(notice)


class Hooks:
    def __init__(self, threads: Threads, in_loader_worker: Callable[[], None], on_saved: OnSaved | None = None) -> None:
        self._on_saved = on_saved
        self._threads, self._in_loader_worker, self._patches = threads, in_loader_worker, Patches()

    def install(self) -> None:
        patches, threads = self._patches, self._threads
        _say_what_is_off()
        hook_forward(patches, threads)
        hook_backward(patches, threads)
        hook_updates(patches, threads)
        hook_schedulers(patches, threads)
        if self._on_saved:
            hook_saving(patches, threads, self._on_saved)
        if torch_compat.Feature.LOADERS not in torch_compat.missing:
            hook_loaders(patches, threads, self._in_loader_worker)
        if torch.distributed.is_available():
            patches.around(torch.distributed, "destroy_process_group", self._leave_the_group)
        KERNELS.install()
        patches.on_removal(KERNELS.remove)
        threads.start()
        patches.once_imported(torch_compat.COMPILER_MODULE, functools.partial(hook_compiler, patches, threads))

    def remove(self) -> None:
        self._threads.close()
        self._patches.remove()

    def _leave_the_group(self, destroy: Function, /, *args: Any, **kwargs: Any) -> Any:
        """In a `finally`, this makes the other ranks fail, and their launcher then ends this one unheard."""
        probe, error = self._threads.here.probe, sys.exc_info()[1]
        if probe and error and probe.exceptions.known(error):
            probe.aside("reporting an error", probe.escaped, error)
        return destroy(*args, **kwargs)
