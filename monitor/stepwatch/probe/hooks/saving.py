"""Wraps the functions that write and load checkpoints."""

from __future__ import annotations

from collections.abc import Callable
from types import ModuleType

import torch

from stepwatch.probe.hooks.threads import Threads
from stepwatch.probe.output.checkpoints import are_finite
from stepwatch.probe.pipeline.restarts import note_loaded
from stepwatch.probe.runtime.containment import device
from stepwatch.probe.runtime.patches import Function, Patches
from stepwatch.probe.runtime.torch_compat import is_compiling, is_tracing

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

    def load_weights(load: Function, module: torch.nn.Module, /, *args: object, **kwargs: object) -> object:
        probe, loads = threads.here.probe, threads.shared.weight_loads
        if probe is None or probe.state.rerunning or is_compiling() or is_tracing():
            return load(module, *args, **kwargs)
        probe.aside("following a load of weights", loads.before_load, module, probe.models)
        result = load(module, *args, **kwargs)
        probe.aside("following a load of weights", loads.after_load, module)
        probe.aside("following a load of weights", probe.gate.weights.note_load, module)
        return result

    def hook_safetensors(module: ModuleType) -> None:
        patches.after(module, "save_file", by_safetensors)

    patches.after(torch, "save", by_torch)
    patches.around(torch.nn.Module, "load_state_dict", load_weights)
    patches.after(torch.optim.Optimizer, "load_state_dict", lambda _, optimizer, /, *a, **k: note_loaded(optimizer))
    patches.once_imported("safetensors.torch", hook_safetensors)
