"""The learning rate finders of fastai and torch-lr-finder. They diverge on purpose."""

from __future__ import annotations

from types import ModuleType

from stepwatch.probe.frameworks.base import Host

_SEARCHES = {"fastai.callback.schedule": ("Learner", "lr_find"), "torch_lr_finder": ("LRFinder", "range_test")}
MODULES = tuple(_SEARCHES)


class LearningRateFinderAdapter:
    def __init__(self, host: Host, module: ModuleType) -> None:
        owner, search = _SEARCHES[module.__name__]
        host.pause_during(getattr(module, owner), search)


ADAPTER = LearningRateFinderAdapter
