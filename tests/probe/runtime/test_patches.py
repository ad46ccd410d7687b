"""Changing another library's function, and taking the change back."""

import os
import pickle
from types import SimpleNamespace

import torch

from stepwatch.probe.runtime import torch_compat
from stepwatch.probe.runtime.patches import Patches


def test_a_patched_function_of_a_module_pickles():
    patches = Patches()
    patches.before(os, "execv", print)
    try:
        assert pickle.loads(pickle.dumps(os.execv)) is os.execv
    finally:
        patches.remove()


def test_a_later_wrapper_stays_and_ours_passes_calls_on():
    library, patches = SimpleNamespace(value=lambda: 1), Patches()
    patches.around(library, "value", lambda original: original() + 10)
    ours = library.value
    library.value = lambda: ours() + 100
    assert library.value() == 111
    patches.remove()
    assert library.value() == 101


def test_without_torchs_global_hooks_an_optimizer_defined_later_is_followed_and_let_go(monkeypatch):
    monkeypatch.setattr(torch_compat, "_register_before_step", None)
    patches, seen = Patches(), []
    torch_compat.hook_every_update(patches, lambda *_: seen.append("before"), lambda *_: seen.append("after"))
    try:

        class Later(torch.optim.Optimizer):
            def step(self):
                seen.append("step")

        optimizer, _ = (Later([torch.zeros(1)], {}) for _ in range(2))
        optimizer.step()
    finally:
        patches.remove()
    optimizer.step()
    assert seen == ["before", "step", "after", "step"]
