"""Finds the dropout that runs during an evaluation."""

from __future__ import annotations

import ast
from types import FrameType
from typing import Any, Literal, NamedTuple

import torch
from torch import nn

from stepwatch.probe.capture.models import Model
from stepwatch.probe.pipeline import call_search
from stepwatch.probe.runtime import randomness, torch_compat
from stepwatch.probe.runtime.call_state import FORWARD, CallState
from stepwatch.probe.runtime.randomness import RandomState
from stepwatch.probe.runtime.sites import Site

_ATTENTION = "scaled_dot_product_attention"


class Drop(NamedTuple):
    how: Literal["default argument", "attention", "unregistered"]
    site: Site
    names: str


def layers_in_training_mode(model: Model) -> list[str]:
    members = module.named_modules() if (module := model.module()) is not None else ()
    return [model.label(path) for path, member in members if member.training and _drops(member)]


def _drops(module: nn.Module) -> bool:
    if isinstance(module, torch_compat.Dropout):
        return bool(module.p)
    is_stacked = isinstance(module, nn.RNNBase) and module.num_layers > 1
    return (is_stacked or isinstance(module, nn.MultiheadAttention)) and bool(module.dropout)


def has_moved(before: RandomState, after: RandomState) -> bool:
    """Of torch's generators."""
    states = ((state, after[name]) for name, state in before.items() if name in after)
    return any(isinstance(old, torch.Tensor) and not torch.equal(old, new) for old, new in states)


class DropoutSearch:
    """Follows one call of a model in eval mode."""

    def __init__(self, model: Model, state: CallState) -> None:
        self.found: Drop | None = None
        self._members = model.paths
        self._before: RandomState = {}
        call_search.follow(lambda: self.found or state.within is not FORWARD, self._on_builtin)

    def _on_builtin(self, frame: FrameType, function: Any, has_returned: bool) -> None:
        if "dropout" in function.__name__ or function.__name__ == _ATTENTION:
            if not has_returned:
                self._before = randomness.torch_state()
            elif has_moved(self._before, randomness.torch_state()):
                self.found = self._explain(frame, function.__name__ == _ATTENTION)

    def _explain(self, frame: FrameType, is_attention: bool) -> Drop | None:
        """None where the script has asked for it in so many words."""
        layer = None
        while frame.f_back and call_search.is_torch_or_ours(frame):
            if frame.f_code.co_name == "forward":
                layer = layer or frame.f_locals.get("self")
            frame = frame.f_back
        site, owner = Site.of(frame), frame.f_locals.get("self")
        names = f"{type(owner).__name__} {site.function}"
        if layer is not None:
            return None if id(layer) in self._members else Drop("unregistered", site, names)
        if is_attention:
            return Drop("attention", site, names)
        return Drop("default argument", site, names) if _leaves_training_out(site) else None


def _leaves_training_out(site: Site) -> bool:
    calls = [node for node in call_search.nodes_around(site) if isinstance(node, ast.Call)]
    calls = [call for call in calls if "dropout" in getattr(call.func, "attr", getattr(call.func, "id", ""))]
    keywords = {keyword.arg for call in calls for keyword in call.keywords}
    return bool(calls) and all(len(call.args) < 3 for call in calls) and keywords <= {"input", "p", "inplace"}
