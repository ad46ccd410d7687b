"""What the daemon tells its readers beyond the stored records: verdicts, thinned series and the handling of incidents.

These are part of the HTTP API. Fields may be added, with a default.
"""

from __future__ import annotations

import itertools
from typing import Annotated, Literal

from msgspec import Meta, Struct

from stepwatch.schema.records import Config, Count, Id, Incident, Phase, RunSummary, Setting
from stepwatch.schema.vitals import Activity, Machine, Outcome, Usage

State = Literal["healthy", "warned", "faulted", "stalled", "killed", "finished", "interrupted", "preempted"]
Topic = Literal["curves", "metrics", "inputs", "memory", "activations", "gradients", "weights"]


class Verdict(Struct, kw_only=True):
    """Is this run all right?"""

    run: RunSummary
    state: State
    finding: Incident | None = None
    """The incident that explains the state, or else the latest one."""
    acknowledged: bool = False
    steps_per_second: float | None = None
    last_step_time: float | None = None
    epoch_progress: float | None = None
    """From 0 to 1, supposing that this epoch is as long as the one before it."""
    seconds_left: float | None = None
    """An estimate, where the run's settings say how long it is."""

    @property
    def label(self) -> str:
        """The state as people are shown it."""
        return "killed?" if self.state == "killed" and self.finding and self.finding.presumed else self.state


class Rank(Struct, kw_only=True):
    rank: int
    step: int
    time: float
    loss: float | None = None
    steps_per_second: float | None = None


class Epoch(Struct):
    number: int
    first_step: int


class Process(Struct, kw_only=True):
    """A training process, as it was last heard of."""

    run: Id
    rank: int
    host: str
    pid: int
    heard: float
    activity: Activity | None = None
    """None until a watchdog has reported."""
    quiet_seconds: float = 0
    outcome: Outcome | None = None
    """None while it lives."""
    usage: Usage | None = None
    gpus: list[str] = []
    """The UUIDs of the GPUs that it uses."""


class RunDetail(Struct, kw_only=True):
    verdict: Verdict
    ranks: list[Rank]
    epochs: list[Epoch]
    """Of very many epochs, every n-th."""
    incidents: list[Incident]
    acknowledged: list[Id]
    processes: list[Process] = []
    """Those of the latest attempt, by rank."""
    machines: list[Machine] = []
    """The last reading of each of their hosts, with all its GPUs."""


class Window(Struct, kw_only=True, frozen=True, forbid_unknown_fields=True):
    """Which steps to summarise, and into how many stretches at most."""

    rank: Count = 0
    phase: Phase = "train"
    first: Count = 0
    last: Count = 2**62
    most: Annotated[int, Meta(ge=2, le=2000)] = 500


class StepsWanted(Struct, kw_only=True, frozen=True, forbid_unknown_fields=True):
    first: Count = 0
    last: Count = 2**62
    rank: Count | None = None
    """None for all."""
    phase: Phase = "train"


class StepSamples(Struct, kw_only=True):
    step: int
    rank: int
    samples: tuple[int | str, ...]
    loss: float | None = None
    attempt: int = 0


class Spread(Struct, gc=False):
    """One quantity over a stretch of steps. The three numbers describe the `count` finite readings, if any."""

    min: float
    max: float
    mean: float
    count: int = 1
    nan: int = 0
    inf: int = 0
    dtype: str | None = None

    @property
    def magnitude(self) -> float:
        return max(abs(self.min), abs(self.max))


class Stretch(Struct):
    first: int
    last: int
    values: dict[str, Spread]


class Series(Struct):
    width: int
    """How many steps each stretch spans. The first and the last may hold fewer."""
    stretches: list[Stretch]

    @property
    def names(self) -> list[str]:
        """In the order of their first readings, which for layers is the order of the forward pass."""
        return list(dict.fromkeys(name for stretch in self.stretches for name in stretch.values))


class Quantity(Struct):
    """The fields of its spreads, each as a list."""

    stretch: list[int]
    """The stretches in which it has a reading, counted from 0."""
    min: list[float]
    max: list[float]
    mean: list[float]
    count: list[int]
    nan: list[int]
    inf: list[int]
    dtype: str | None = None


class Table(Struct):
    """A series as the API sends it: by quantity, which for many layers is a third of the size and of the work."""

    width: int
    first: list[int]
    last: list[int]
    quantities: dict[str, Quantity]

    def series(self) -> Series:
        values: list[dict[str, Spread]] = [{} for _ in self.first]
        for name, q in self.quantities.items():
            spreads = map(Spread, q.min, q.max, q.mean, q.count, q.nan, q.inf, itertools.repeat(q.dtype))
            for stretch, spread in zip(q.stretch, spreads, strict=True):
                values[stretch][name] = spread
        return Series(self.width, list(map(Stretch, self.first, self.last, values)))


class Histogram(Struct, kw_only=True):
    """The labels of steps `first` to `last`. Bin n holds the values from n * width up to (n + 1) * width."""

    first: int
    last: int
    kind: Literal["classes", "soft", "regression"]
    width: float
    counts: dict[int, float]
    classes: int | None = None
    ignored: int = 0
    out_of_range: int = 0


class LabelHistory(Struct):
    width: int
    stretches: list[Histogram]
    epochs: dict[int, Histogram]
    """The first epoch, and the last one that begins within the window."""


class Delivery(Struct, kw_only=True):
    host: str
    """The rest of a webhook's URL is a secret."""
    outcome: Literal["waiting", "delivered", "failed"]
    attempts: int
    time: float | None = None
    failure: str | None = None
    destination: str | None = None
    """Its name in alerts.toml."""
    all_clear: bool = False


class IncidentDetail(Struct, kw_only=True):
    incident: Incident
    earlier: list[Incident] = []
    """The same run's incidents that came before this one."""
    acknowledged_at: float | None = None
    deliveries: list[Delivery] = []
    snapshot_files: dict[str, int] = {}
    """Sizes in bytes, by name. Empty where there never was a snapshot, or it has been deleted."""


class Trial(Struct, kw_only=True):
    number: int
    """From 1."""
    first_step: int
    last_step: int
    began: float = 0
    ended: float | None = None
    """When the next one began. What that one evaluates before it trains has this one's last step number."""
    thread: int = 0
    config: Config


class SettingChange(Struct):
    name: str
    first: Setting
    second: Setting


class SourceChange(Struct):
    path: str
    kind: Literal["changed", "added", "removed"]
    lines: list[str] = []
    """A unified diff. Empty where a text was not recorded, or only a secret in it has changed."""


class Parting(Struct, kw_only=True):
    """The first step at which two runs differ."""

    step: int
    second_step: int
    """It is another number only where trials are compared."""
    cause: str
    """The first of these to differ: samples, data, loss, gradient_norm or learning_rate."""
    summary: str


class Side(Struct):
    run: RunSummary
    trial: Trial | None = None


class TrialsWanted(Struct, forbid_unknown_fields=True):
    first_trial: int | None = None
    second_trial: int | None = None


class Difference(Struct, kw_only=True):
    first: Side
    second: Side
    settings: list[SettingChange]
    sources: list[SourceChange]
    parting: Parting | None
    steps_compared: int
