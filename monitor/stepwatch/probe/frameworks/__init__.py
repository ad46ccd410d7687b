"""Follows whichever frameworks the script imports. None is imported here, and no trainer gains a callback."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

from stepwatch.probe.frameworks.accelerate import AccelerateAdapter
from stepwatch.probe.frameworks.hydra import HydraAdapter
from stepwatch.probe.frameworks.ignite import IgniteAdapter
from stepwatch.probe.frameworks.lightning import LightningAdapter
from stepwatch.probe.frameworks.notebook import NotebookAdapter
from stepwatch.probe.frameworks.transformers import TransformersAdapter

if TYPE_CHECKING:
    from stepwatch.probe.lifecycle.session import Session
    from stepwatch.probe.runtime.patches import Patches

_ADAPTERS = {
    "lightning.pytorch": LightningAdapter,
    "pytorch_lightning": LightningAdapter,
    "ignite.engine": IgniteAdapter,
    "transformers.trainer_callback": TransformersAdapter,
    "accelerate": AccelerateAdapter,
    "hydra._internal.callbacks": HydraAdapter,
    "IPython.core.interactiveshell": NotebookAdapter,
}


def follow(session: Session, patches: Patches) -> None:
    for module, adapter in _ADAPTERS.items():
        patches.once_imported(module, functools.partial(adapter, session, patches))
