"""Follows whichever frameworks the script imports. None is imported here, and no trainer gains a callback."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

from stepwatch.probe.frameworks.accelerate import AccelerateFollower
from stepwatch.probe.frameworks.hydra import HydraFollower
from stepwatch.probe.frameworks.ignite import IgniteFollower
from stepwatch.probe.frameworks.lightning import LightningFollower
from stepwatch.probe.frameworks.notebook import NotebookFollower
from stepwatch.probe.frameworks.transformers import TransformersFollower

if TYPE_CHECKING:
    from stepwatch.probe.lifecycle.session import Session
    from stepwatch.probe.runtime.patches import Patches

_FOLLOWERS = {
    "lightning.pytorch": LightningFollower,
    "pytorch_lightning": LightningFollower,
    "ignite.engine": IgniteFollower,
    "transformers.trainer_callback": TransformersFollower,
    "accelerate": AccelerateFollower,
    "hydra._internal.callbacks": HydraFollower,
    "IPython.core.interactiveshell": NotebookFollower,
}


def follow(session: Session, patches: Patches) -> None:
    for module, follower in _FOLLOWERS.items():
        patches.once_imported(module, functools.partial(follower, session, patches))
