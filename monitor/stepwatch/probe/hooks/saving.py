"""Wraps the functions that write and load checkpoints."""

from __future__ import annotations

from collections.abc import Callable
from types import ModuleType

import torch

from stepwatch.probe.hooks.threads import Threads
from stepwatch.probe.output.checkpoints import are_finite
from stepwatch.probe.pipeline.restarts import note_loaded
from stepwatch.probe.runtime.containment import device
from stepwatch.probe.runtime.patches import Patches

OnSaved = Callable[[object, int, bool], None]
"""Takes the path or the file, the step, and whether the weights are finite."""


def hook_saving(patches: Patches, threads: Threads, on_saved: OnSaved) -> None:
    def note(saved: object, target: object) -> None:
        probe = threads.main()
        if probe.tracker.steps and not device.lost and (is_finite := are_finite(saved, probe.models)) is not None:
            on_saved(target, probe.tracker.steps, is_finite)

    def by_torch(_: None, /, obj: object, f: object, *args: object, **kwargs: object) -> None:
        threads.aside("noting a checkpoint", note, obj, f)

    def by_safetensors(_: None, /, tensors: object, filename: object, *args: object, **kwargs: object) -> None:
        threads.aside("noting a checkpoint", note, tensors, filename)

    def loaded(_: object, module: torch.nn.Module, /, *args: object, **kwargs: object) -> None:
        if (probe := threads.here.probe) and not probe.state.rerunning and probe.models.note_loaded(module):
            threads.shared.loaders.note_weights_loaded()

    def hook_safetensors(module: ModuleType) -> None:
        patches.after(module, "save_file", by_safetensors)

    patches.after(torch, "save", by_torch)
    patches.after(torch.nn.Module, "load_state_dict", loaded)
    patches.after(torch.optim.Optimizer, "load_state_dict", lambda _, optimizer, /, *a, **k: note_loaded(optimizer))
    patches.once_imported("safetensors.torch", hook_safetensors)
