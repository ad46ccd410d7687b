"""What is known of a process besides its steps: where it is, what it runs on, and how it ended.

The process reports its own position. The rest comes from a watchdog on its host. A reading that cannot be had is None,
never zero. Sizes are in bytes. These records are part of the HTTP API: fields may be added, with a default.
"""

from __future__ import annotations

from typing import Annotated, Literal

from msgspec import Meta, Struct

MOST_SAMPLES = 512
MOST_THREADS = 64
MOST_FRAMES = 64

# Incidents are made from these records, and so they keep within an incident's limits.
Count = Annotated[int, Meta(ge=0, le=2**62)]
Number = Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]
Name = Annotated[str, Meta(max_length=4096)]
Seconds = Annotated[float, Meta(ge=0, le=1e11)]
Stage = Literal["loading", "computing", "between-passes"]
Activity = Literal["starting", "training", "waiting", "stalled", "paused", "elsewhere"]
"""`waiting`: no progress for some seconds, within this run's limit. `paused`: at a breakpoint or a prompt, or
suspended. `elsewhere`: outside the training loop."""
Outcome = Literal["finished", "failed", "interrupted", "preempted", "killed"]


class Position(Struct, kw_only=True, omit_defaults=True):
    """The last thing that the training thread began."""

    time: Seconds
    stage: Stage
    step: Count
    update: Count | None = None
    epoch: Count | None = None
    evaluating: bool = False
    mid_pass: bool = False
    """A loader has more batches to give."""
    samples: Annotated[list[Number], Meta(max_length=MOST_SAMPLES)] = []
    memory: Number | None = None


class Frame(Struct, frozen=True):
    file: Name
    line: Number
    function: Name


class Stack(Struct, kw_only=True, omit_defaults=True):
    thread: Name
    rank: Count = 0
    frames: Annotated[list[Frame], Meta(max_length=MOST_FRAMES)]
    """Innermost first."""


class Scene(Struct, kw_only=True, omit_defaults=True):
    """Where a process stood."""

    stacks: Annotated[list[Stack], Meta(max_length=MOST_THREADS)]
    """The thread that matters comes first."""
    site: Frame | None = None
    """That thread's innermost frame in the user's code."""
    context: list[Name] = []
    context_start: Number | None = None


class Gpu(Struct, kw_only=True, omit_defaults=True):
    uuid: Name
    index: Number
    """As nvidia-smi counts, which CUDA_VISIBLE_DEVICES does not change."""
    name: Name | None = None
    instances: list[Name] = []
    """The UUIDs of its MIG instances."""
    memory_used: Number | None = None
    memory_total: Number | None = None
    utilisation: float | None = None
    """From 0 to 1."""
    celsius: float | None = None
    watts: float | None = None
    watts_limit: float | None = None
    throttled: Annotated[list[Name], Meta(max_length=8)] | None = None
    """Why heat or the power supply holds its clocks down. Empty if nothing does."""
    ecc_corrected: Number | None = None
    ecc_uncorrected: Number | None = None
    """Since the driver was loaded."""
    lost: bool = False


class GpuError(Struct, kw_only=True, omit_defaults=True):
    time: Seconds
    uuid: Name
    kind: Literal["xid", "ecc", "lost"]
    number: Number | None = None
    """The Xid, or how many uncorrected errors are new."""


class Machine(Struct, kw_only=True, omit_defaults=True):
    host: Name
    time: Seconds
    cores: Number | None = None
    cpu: float | None = None
    """From 0 to 1, over all cores."""
    memory_used: Number | None = None
    memory_total: Number | None = None
    shared_memory_used: Number | None = None
    shared_memory_total: Number | None = None
    """/dev/shm, through which loader workers pass their batches."""
    gpus: Annotated[list[Gpu], Meta(max_length=64)] = []


class Usage(Struct, kw_only=True, omit_defaults=True):
    """A process with its children."""

    processes: Number = 1
    cores: float | None = None
    """How many it keeps busy."""
    cores_limit: float | None = None
    memory: Number | None = None
    memory_limit: Number | None = None
    """The machine's memory, or less where a container or a scheduler sets less."""
    disk_free: Number | None = None
    """In its working directory."""


class Checkup(Struct, kw_only=True, omit_defaults=True):
    """A watchdog's report on a living process."""

    time: Seconds
    activity: Activity
    quiet_seconds: Seconds = 0
    """Since the last progress, leaving out pauses."""
    limit_seconds: Seconds | None = None
    longest_seconds: Seconds = 0
    """The longest that this process has gone without progress before."""
    busy: bool = False
    """It computes, reads or writes, though it makes no progress."""
    in_collective: bool = False
    holds_gil: bool = False
    scene: Scene | None = None
    usage: Usage | None = None
    machine: Machine | None = None
    gpus: list[Name] = []
    """The UUIDs, as in `machine`, of the GPUs that it uses."""
    gpu_errors: list[GpuError] = []


class Ending(Struct, kw_only=True, omit_defaults=True):
    time: Seconds
    outcome: Outcome
    signal: Name | None = None
    out_of_memory: bool = False
    """The kernel's count of OOM kills rose as it died."""
    silent_seconds: Seconds | None = None
    """Set where nobody saw it end, and only its silence tells."""
    scene: Scene | None = None


class Vitals(Struct, kw_only=True, omit_defaults=True):
    pid: Number
    time: Seconds = 0
    supervisor: bool = False
    """This is `stepwatch run` itself."""
    world_size: Count = 1
    position: Position | None = None
    memory_trend: Annotated[list[tuple[Number, Number]], Meta(max_length=16)] = []
    """Its resident memory at some steps, from the first on."""
    memory_limit: Number | None = None
    checkup: Checkup | None = None
    ending: Ending | None = None
