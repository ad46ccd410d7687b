"""What a loop rule is shown of a training step. None of it is a tensor.

A rule sees some steps that are sampled, which have a `graph`, and every step that has any of the other facts. What is
costly to find out is a function.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeVar

T = TypeVar("T")
Site = Any
"""A line of the script. A rule only passes it on."""
BY_HAND = "the script's own code"
"""In place of an optimizer's name."""
KL_DIVERGENCE = "kl_div"
"""In place of an op's name, where that loss is given the result of a softmax."""
TINY_RATE = 2.5e-8
"""Just above where `ReduceLROnPlateau` stops lowering it."""


class Values(Protocol):
    """Some of a tensor's values. Those from an accelerator are `ready` a step later."""

    @property
    def ready(self) -> bool: ...
    @property
    def numbers(self) -> list[float]: ...


@dataclass(frozen=True)
class Update:
    """An `optimizer.step()` that had no gradients, had some from before, or had a rate of nearly 0."""

    optimizer: str
    key: int
    number: int
    """Among this optimizer's updates."""
    site: Site
    reused_gradients: bool
    """A backward pass had added to the gradients of the update before, which nothing had cleared."""
    has_had_gradients: bool
    """Whether any update of this training has, until now."""
    is_first_of_step: bool
    rate: float | None
    """The highest of its groups."""
    highest_rate: float
    """Of this optimizer's updates so far."""
    is_scheduled_alone: bool = False
    """A scheduler sets its rate, and no other optimizer is at work."""


class Discarded(NamedTuple):
    """Batches before an update that have no part in it."""

    batches: int
    update: int
    site: Site
    had_a_backward_pass: bool = True
    """If so, `zero_grad` has cleared their gradients, which the script has not read either."""


class ScaledClip(NamedTuple):
    """A call of `clip_grad_norm_` before a scaler's step, with no `unscale_` before it."""

    max_norm: float
    site: Site


@dataclass(frozen=True)
class LossShapes:
    """A loss whose output and target differ in shape."""

    what: str
    output: tuple[int, ...]
    target: tuple[int, ...]
    site: Site


@dataclass(frozen=True)
class ModelInEvalMode:
    """A model that has learnt in training mode, was then evaluated, and is now in a graph in eval mode."""

    name: str
    key: int
    evaluation: int
    """How often it has gone from training to evaluation."""
    affected_layers: Callable[[], list[str]]
    """Its dropout and batch norm layers that are in eval mode."""
    is_updated: Callable[[], bool]


class Link(NamedTuple):
    """An op near the loss, by its name in autograd, and the op whose result it takes, views aside."""

    op: str
    depth: int
    source: str
    along_same_dimension: bool


class LossInput(NamedTuple):
    """What is known of the values that a loss, or the `log_softmax` before it, was given."""

    link: Link
    low: float = math.nan
    high: float = math.nan
    """Of the targets of a binary cross-entropy, the input of `nll_loss`, or the sums of `kl_div`'s targets."""
    classes: int | None = None
    """How many values a `log_softmax` is taken over."""
    normalised_along: int | None = None
    """The dimension of the `log_softmax` whose result goes straight into `nll_loss`."""


class Activations(NamedTuple):
    """A ReLU's results."""

    layer: str
    """The one before it."""
    peaks: Sequence[float]
    """Each unit's largest value."""
    rows: int


class SequenceLayer(NamedTuple):
    """A call of one of torch's recurrent or attention layers."""

    name: str
    kind: str
    site: Site
    is_batch_first: bool
    sizes: tuple[int, int]
    """The first two of its output."""


class Sequences(NamedTuple):
    """Such calls of a step, and its only batch."""

    layers: Sequence[SequenceLayer]
    samples: int
    shapes: Sequence[tuple[int, ...]]
    is_shuffled: bool
    has_default_collate: bool


@dataclass(frozen=True)
class Parameter:
    key: int
    name: str | None
    """None where no model has registered it."""
    shape: tuple[int, ...]
    is_declared: bool
    """It is an `nn.Parameter`."""
    is_in_graph: bool
    is_loose: bool
    """The script has used it outside any module."""
    is_held: bool
    """By an optimizer that has been used."""
    was_held: bool
    """By any that has been used so far, as in an earlier stage."""
    has_gradient: bool
    began_frozen: bool
    model_takes_labels: bool
    """Its model has no inner modules, and takes the labels besides its input."""
    sample: Callable[[], Values | None]
    is_held_by_an_unused_optimizer: Callable[[], bool]


@dataclass(frozen=True)
class Inventory:
    parameters: list[Parameter]
    """Those in the graph come first, nearest to the loss first."""
    models: list[list[Parameter]]
    """Those of each model that is in use."""
    optimizers: list[str]
    has_an_empty_group: bool = False


@dataclass(frozen=True)
class Graph:
    """The autograd graph, just before the backward pass."""

    loss_site: Site
    links: list[Link]
    relus: list[Activations]
    pairings: list[tuple[Site, tuple[int, ...]]]
    """Each regression loss inside a module that pairs every prediction with every target, and the target's shape."""
    has_unheld_parameters: bool
    inventory: Callable[[], Inventory]
    loss_inputs: Sequence[LossInput] = ()


@dataclass(frozen=True)
class Replica:
    """This rank's weights against another's."""

    updates: int
    rank: int
    other_rank: int
    gaps: dict[str, float]
    """The relative difference in each parameter's norm."""
    is_half_precision: bool


@dataclass(frozen=True)
class LoopFacts:
    step: int
    epoch: int | None
    job: int
    """Rises when a fresh model takes over."""
    was_updated: bool
    sees_updates: bool
    """Whether any `optimizer.step()` has been seen so far."""
    updates: Sequence[Update] = ()
    losses: Sequence[LossShapes] = ()
    models_in_eval_mode: Sequence[ModelInEvalMode] = ()
    graph: Graph | None = None
    sequences: Sequences | None = None
    replica: Replica | None = None
    discarded: Discarded | None = None
    scaled_clip: ScaledClip | None = None
    loss_scale: float | None = None
    backwards: int = 0
    """The count of its backward passes. `graph` is of the first."""
    is_stuck: bool = False
    """Its loss is not 0, but the model's output and every gradient are."""
    pipeline: Sequence[object] = ()
    """Facts of the kinds in `pipeline_facts`. They come apart from all the others, and also after an evaluation."""

    def of_pipeline(self, kind: type[T]) -> list[T]:
        return [fact for fact in self.pipeline if isinstance(fact, kind)]


class LoopWarning(NamedTuple):
    summary: str
    fix: str | None = None
    module: str | None = None
    site: Site = None
    evidence: Sequence[str] = ()
    cause: str = ""
    """A rule warns once for each of its causes."""


class Detector(Protocol):
    """A `patience` of 2 asks for about twice the evidence."""

    def __init__(self, patience: float) -> None: ...
    def observe(self, facts: LoopFacts) -> Iterable[LoopWarning]: ...


def needed(usual: int, patience: float) -> int:
    return max(1, round(usual * patience))
