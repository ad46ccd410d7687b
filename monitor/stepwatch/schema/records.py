"""What crosses a process boundary or is stored: runs, steps, incidents and snapshot manifests.

Fields may be added, with a default. Renaming or removing one needs a new format version.
"""

from __future__ import annotations

import contextlib
import math
import os
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct

from stepwatch.schema.vitals import Stack, Vitals

WIRE_VERSION = 1
SNAPSHOT_VERSION = 1

# Ids become file names, so nothing else may pass for one.
Id = Annotated[str, Meta(pattern=r"^[0-9a-f]{6,32}\Z")]
Count = Annotated[int, Meta(ge=0, le=2**62)]
LONGEST_NAME = 4096
Name = Annotated[str, Meta(max_length=LONGEST_NAME)]
Text = Annotated[str, Meta(max_length=16 * LONGEST_NAME)]
Time = Annotated[float, Meta(ge=0, le=1e11)]
Phase = Literal["train", "eval"]
Weights = Literal["before-update", "as-found", "left-out"]
ActionKind = Literal["dropped", "passed over", "rolled back", "gave up"]
RunStatus = Literal["running", "finished", "failed", "interrupted", "preempted", "killed"]
Tuning = Literal["off"] | Annotated[float, Meta(ge=0.1, le=1000)]
Setting = bool | int | float | Name | None
Config = dict[Name, Setting]
T = TypeVar("T")
OPTIMIZERS_LOSS = "loss of "
"""With an optimizer's name after it, the metric that holds that optimizer's own loss."""


class Run(Struct, kw_only=True):
    id: Id
    name: Name
    host: Name
    started: Time
    script: Name | None = None
    status: RunStatus = "running"
    ended: Time | None = None
    exit_code: int | None = None
    dropped_steps: Count = 0
    """In an envelope, by its process; from the daemon, by all the run's processes."""
    owner: Name | None = None
    project: Name | None = None
    attempt: Count = 0
    """Rises when a requeued or resumed job continues the run."""
    merged_into: Id | None = None
    """The run that this one turned out to be part of. It is listed only if it has records of its own."""


class RunSummary(Run, kw_only=True):
    """A run, with what the daemon has learnt about it."""

    step: int = 0
    update: int | None = None
    epoch: int | None = None
    epochs_from: int | None = None
    loss: float | None = None
    update_loss: float | None = None
    """Under accumulation, that of the latest update."""
    faults: int = 0
    warnings: int = 0
    config: Config = {}
    """Its settings, such as `args.lr`. Of several trials, the latest one's."""
    trials: int = 0


class SourceFile(Struct, omit_defaults=True):
    digest: Name
    text: str | None = None
    """With its secrets redacted. None for a file that is private or too large."""


class Setup(Struct, kw_only=True):
    """The settings of one trial: of a model that is trained from its start. Most runs have one."""

    id: Id
    revision: Count = 0
    """Of two records with one id, the higher revision is the current one."""
    time: Time
    began: Time = 0
    """When its model, its optimizer or its settings first appeared. It may evaluate and log before its first step."""
    first_step: Count = 0
    thread: Count = 0
    config: Config = {}
    sources: dict[Name, SourceFile] = {}
    """By their paths from the script's folder. They belong to the whole run, so one trial carries them."""


class Stats(Struct, omit_defaults=True, gc=False):
    """One tensor. The four numbers describe its finite elements."""

    dtype: Name
    min: float
    max: float
    mean: float
    std: float
    nan: Count = 0
    inf: Count = 0

    @property
    def magnitude(self) -> float:
        return max(abs(self.min), abs(self.max))


class Labels(Struct, omit_defaults=True, gc=False):
    """A label histogram. `values` holds class ids, or the lower edges of bins that are `width` wide."""

    kind: Literal["classes", "soft", "regression"]
    values: list[float]
    counts: list[float]
    width: float = 1
    classes: int | None = None
    ignored: Count = 0
    out_of_range: Count = 0


class Layer(Struct, omit_defaults=True, gc=False):
    activation: Stats | None = None
    gradient_norm: float | None = None
    weight_norm: float | None = None


class Memory(Struct, omit_defaults=True, gc=False):
    """Bytes. A reading that cannot be had is absent, never zero."""

    host: int | None = None
    gpu_allocated: int | None = None
    gpu_reserved: int | None = None
    gpu_peak: int | None = None
    host_limit: int | None = None
    gpu_limit: int | None = None
    workers: int | None = None
    graphs: int = 0
    """How many forward passes' autograd graphs are alive."""


class Edge(Struct, gc=False):
    """How near an op such as exp or log came to the edge of its domain."""

    dtype: Name
    value: float
    toward_zero: bool


class Step(Struct, kw_only=True, omit_defaults=True, gc=False):
    """One batch. An evaluation batch carries the number of the training step before it."""

    sequence: Count
    step: Count
    update: Count | None = None
    """The optimizer update that it leads to, from 1; in evaluation, the latest. Under a trainer, its global step."""
    epoch: Count | None = None
    epochs_from: Count | None = None
    """1 where stepwatch has counted the epochs itself. A trainer's own may begin at 0."""
    epochs_before: Count = 0
    """Of those that stepwatch has counted, how many trained earlier models, as in earlier folds."""
    attempt: Count = 0
    """The run's. A resumed job makes the steps since its checkpoint again, under the same numbers."""
    phase: Phase
    time: Time
    seconds: float
    data_seconds: float | None = None
    loss: float | None = None
    learning_rate: float | None = None
    gradient_norm: float | None = None
    update_loss: float | None = None
    """Under accumulation, on an update's last step: the sum of its steps' losses."""
    update_gradient_norm: float | None = None
    loss_scale: float | None = None
    fields: dict[Name, Stats] = {}
    output: Stats | None = None
    labels: Labels | None = None
    layers: dict[Name, Layer] = {}
    memory: Memory | None = None
    metrics: dict[Name, float] = {}
    only_metrics: bool = False
    """It is no batch, but holds what was logged after that step. Its phase is eval."""
    job: Count = 0
    """Rises when a fresh model takes over, as in the next fold. Each thread counts its own."""
    thread: Count = 0
    """Tells apart the threads that train in one process. `sequence` is one count for them all."""
    feed: Name = ""
    """Tells one loader from another."""
    batches_left: Count | None = None
    edges: dict[Name, Edge] = {}
    tables: dict[Name, tuple[int, int]] = {}
    """The largest index into each table, and the table's size."""
    attention_score: float | None = None
    update_ratio: float | None = None
    samples: tuple[int | Name, ...] = ()
    """Its batch's dataset indices, or a stream's keys. With several loaders, those of the first."""
    checksums: dict[Name, int] = {}
    """In a run's first steps, the CRC-32 of each small field. Statistics do not show a change of order."""
    packed_samples: bytes = b""
    """Indices travel and are stored in the format of `packed_indices.py`. The daemon hands them out as `samples`."""


class SourceLine(Struct):
    file: Name
    line: int
    source: Text


class Action(Struct, frozen=True):
    """What `on_fault="recover"` did about an incident."""

    step: Count
    kind: ActionKind
    text: Text


class SavedWeights(Struct):
    """Where the weights are that a NaN has not reached, and which checkpoints it has."""

    in_snapshot: bool = False
    last_checkpoint: Name | None = None
    last_checkpoint_step: Count | None = None
    ruined_checkpoints: list[Name] = []
    saves: Count = 0
    """How many checkpoints its process had saved, so that the latest account can be told."""


class Incident(Struct, kw_only=True):
    id: Id
    run: Id
    run_name: Name
    rank: Count = 0
    ranks: list[int] = []
    """Every rank that the fault reached or concerns."""
    rule: Name
    severity: Literal["fault", "warning"]
    time: Time
    step: Count
    update: Count | None = None
    """As in a step's record."""
    epoch: Count | None = None
    epochs_before: Count = 0
    epochs_from: Count | None = None
    phase: Phase = "train"
    summary: Text
    fix: Text
    op: Name | None = None
    module: Name | None = None
    file: Name | None = None
    line: int | None = None
    source: Text | None = None
    context: list[Text] = []
    """The source lines around `line`, beginning at `context_start`."""
    context_start: int | None = None
    origin: SourceLine | None = None
    """The innermost frame outside torch. Unlike `file`, it may lie in an installed library."""
    samples: list[int] = []
    sample_names: list[Text] = []
    suspects: list[int] = []
    """Where no sample could be proved guilty: the dataset indices that are not ruled out, likeliest first."""
    rows: list[int] = []
    field: Name | None = None
    evidence: list[Text] = []
    symptom: Text | None = None
    caused_by: Id | None = None
    snapshot: Name | None = None
    warned_by: list[Id] = []
    steps_left: tuple[Count, Count] | None = None
    """A forecast's range, counted from `step`."""
    quantity: Name | None = None
    """What the forecast is about, by its name in the run's series, such as `gpu_allocated`."""
    resolved_at: Count | None = None
    """The step at which a warning's condition ended."""
    updated_at: Count | None = None
    occurrences: Count = 1
    revision: Count = 0
    """Of two records with one id, the higher revision is the current one."""
    skipped_samples: list[int] = []
    weights: SavedWeights | None = None
    actions: list[Action] = []
    stacks: list[Stack] = []
    """Every thread's, where a process died or stalled."""
    interactive: bool = False
    """It happened in a notebook or at a prompt, so there is no script for a replay to start."""
    replayable: bool | None = None
    """Whether it is a fault or a spike whose snapshot has what a replay needs. None where that was not recorded."""
    presumed: bool = False
    """It is inferred from missing heartbeats alone, and is withdrawn once the process is heard from."""
    superseded: bool = False
    """A presumed death was withdrawn because word of a bad ending has taken its place. That is no all-clear."""
    compared_with: Id | None = None
    """The last run of the same script that had no incident. The daemon fills it in."""
    changes: list[Text] = []
    """The settings and source files that differ from that run's."""


class Envelope(Struct, kw_only=True):
    """One delivery to the daemon. Delivering it twice has the effect of delivering it once."""

    version: int = WIRE_VERSION
    run: Run
    process: Id
    rank: Count = 0
    steps: Annotated[list[Step], Meta(max_length=50_000)] = []
    incidents: Annotated[list[Incident], Meta(max_length=1000)] = []
    rules: dict[Name, Tuning] = {}
    snapshots: dict[Id, Name] = {}
    """The folders that hold the batches for the daemon's own warnings."""
    vitals: Vitals | None = None
    setups: list[Setup] = []


class Receipt(Struct):
    """The daemon's reply: the warnings that the delivered steps opened. Each asks for its batch."""

    warnings: list[Incident] = []
    stop: bool = False
    """Someone has asked for the run to stop."""


class Node(Struct, omit_defaults=True):
    """The shape of a nested value. A tensor or array is stored apart, under `key`."""

    kind: Literal["tensor", "array", "value", "list", "tuple", "dict", "object", "omitted"]
    key: str | None = None
    value: Any = None
    names: list[str | int] = []
    children: list[Node] = []
    type: str | None = None


class SavedPlace(Struct):
    """Where the script fetched a batch."""

    function: str
    source: str
    grad_enabled: bool
    dataset_size: int | None = None
    library_function: str = ""
    """Where a library did so for the script, the function that asked first in that pass."""
    dataset_class: str = ""


class Owners(Struct):
    """Which sample each element of a field came from. `positions`, given this `shape`, broadcast to the field's shape.

    A position counts the batch's samples in the order of fetching, and -1 is nobody. An empty shape means that one
    sample has the whole field.
    """

    shape: list[int]
    positions: list[int]


class Passage(Struct, kw_only=True):
    """A guilty sample's tokens as text: one piece for each position along `axis`, from `start` on."""

    field: str
    axis: int
    row: list[int]
    """The index along each of the field's other axes."""
    start: int
    pieces: list[str]


class SavedBatch(Struct, kw_only=True):
    content: Node | None
    indices: list[int] | None = None
    loader_indices: list[int] | None = None
    size: int | None = None
    fetched_at: SavedPlace | None = None
    turn: int = 0
    """Among the step's batches, in the order of fetching. It tells apart the loaders of one `zip`."""
    modified: bool = False
    owners: dict[str, Owners] = {}
    """By field name, where they are known or were measured. Never a guess."""
    members: list[int] = []
    """The dataset index of the sample at each position."""


class OtherInput(Struct):
    """With no loader, a tensor that the step used besides the model's arguments, such as its targets."""

    key: str
    """In the context file."""
    function: str
    """The first to be given it."""


class SavedModel(Struct, kw_only=True):
    name: str
    type: str
    keys: list[str]
    aliases: dict[str, str] = {}
    """The further names of tied weights, each with the one in `keys`."""
    transient: list[str] = []
    """The buffers that a state dict leaves out."""
    attributes: dict[str, dict[str, bool | int | float]] = {}
    unfrozen: list[str] = []
    """The parameters that the script has made trainable since the model's first call."""


class Defect(Struct, kw_only=True):
    """What is wrong with a batch field, where the field shows it directly."""

    field: str
    low: float = -math.inf
    high: float = math.inf
    ignore: int | None = None
    whole_numbers: bool = False
    longest: int | None = None
    """Positions at or beyond this along the last axis are at fault."""


class Spike(Struct):
    """A replay has reproduced a spike if the quantity is above the threshold again."""

    quantity: Literal["loss", "gradient norm"]
    threshold: float


class Manifest(Struct, kw_only=True):
    """snapshot.json."""

    version: int = SNAPSHOT_VERSION
    incident: Incident
    from_loader: bool
    batch: SavedBatch
    companions: list[SavedBatch] = []
    earlier: list[SavedBatch] = []
    weights: Weights
    models: list[SavedModel] = []
    loose_parameters: int = 0
    optimizers: list[Node] = []
    random: Node | None = None
    loss_scale: float | None = None
    defect: Defect | None = None
    spike: Spike | None = None
    sources: dict[str, str] = {}
    guilty: list[int] = []
    """The positions, as in `Owners`, of the samples that were proved guilty."""
    passages: list[Passage] = []
    other_inputs: list[OtherInput] = []


class ReplayOrder(Struct, kw_only=True):
    snapshot: str
    result_file: str
    pdb: bool = False
    refetch: bool = False
    waits: bool = False
    """With no loader, the script trains until it comes to a batch with as many rows as the saved one."""


class Scan(Struct, kw_only=True):
    checked: int = 0
    samples: list[int] = []
    unresolved: list[int] = []
    """The samples of batches that could not be checked, or that failed with no single row to blame."""


class ReplayResult(Struct, kw_only=True):
    reproduced: bool
    verdict: Literal["reproduced", "no longer fails", "could not reproduce"]
    reason: str
    scan: Scan | None = None
    had_other_rows: bool = False
    """The saved batch took the place of one with another number of rows."""


def new_id() -> str:
    # Not the `random` module: its stream belongs to the training script.
    return os.urandom(6).hex()


def valid_text(text: str) -> str:
    """Text that UTF-8 can encode; undecodable bytes in file names reach Python as lone surrogates."""
    return text.encode("utf-8", "backslashreplace").decode("utf-8")


def to_json(record: object) -> bytes:
    """Strict JSON, with non-finite numbers as the strings "nan", "inf" and "-inf". It takes any text."""
    return msgspec.json.encode(_encodable(msgspec.to_builtins(record), finite_only=True))


def from_json(data: bytes, kind: type[T]) -> T:
    return msgspec.json.decode(data, type=kind, strict=False)


def to_msgpack(record: object, longest_text: int | None = None) -> bytes:
    """It takes any text, and cuts each to `longest_text` if that is given."""
    if longest_text is None:
        with contextlib.suppress(UnicodeEncodeError):
            return msgspec.msgpack.encode(record)
    return msgspec.msgpack.encode(_encodable(msgspec.to_builtins(record), longest_text))


def _encodable(value: object, longest_text: int | None = None, finite_only: bool = False) -> object:
    """The one place where a record's text is made valid, so that whoever fills in a record need not."""
    if isinstance(value, float):
        return str(value) if finite_only and not math.isfinite(value) else value
    if isinstance(value, str):
        return (value if value.isascii() else valid_text(value))[:longest_text]
    if isinstance(value, dict):
        return {_encodable(k, longest_text): _encodable(v, longest_text, finite_only) for k, v in value.items()}
    if isinstance(value, list | tuple):
        return [item if type(item) is int else _encodable(item, longest_text, finite_only) for item in value]
    return value
