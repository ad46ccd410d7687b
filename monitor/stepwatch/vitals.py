"""What is known of a process besides its steps: where it is, what it runs on, and how it ended.

The process reports its own position. The rest comes from a witness on its host. A reading that cannot be had is None,
never zero. Sizes are in bytes. These records are part of the HTTP API: fields may be added, with a default.
"""

from __future__ import annotations

from typing import Annotated, Literal

from msgspec import Meta, Struct

MOST_SAMPLES = 512
MOST_THREADS = 64
MOST_FRAMES = 64

Count = Annotated[int, Meta(ge=0, le=2**62)]
Stage = Literal["loading", "computing", "between-passes"]
Activity = Literal["starting", "training", "waiting", "stalled", "paused", "elsewhere"]
"""`waiting`: no progress for some seconds, within this run's limit. `paused`: at a breakpoint or a prompt, or
suspended. `elsewhere`: outside the training loop."""
Outcome = Literal["finished", "failed", "interrupted", "preempted", "killed"]


class Position(Struct, kw_only=True, omit_defaults=True):
    """The last thing that the training thread began."""

    time: float
    stage: Stage
    step: Count
    epoch: Count | None = None
    evaluating: bool = False
    mid_pass: bool = False
    """A loader has more batches to give."""
    samples: Annotated[list[int], Meta(max_length=MOST_SAMPLES)] = []
    memory: int | None = None


class Frame(Struct, frozen=True):
    file: str
    line: int
    function: str


class Stack(Struct, kw_only=True, omit_defaults=True):
    thread: str
    rank: Count = 0
    frames: Annotated[list[Frame], Meta(max_length=MOST_FRAMES)]
    """Innermost first."""


class Scene(Struct, kw_only=True, omit_defaults=True):
    """Where a process stood."""

    stacks: Annotated[list[Stack], Meta(max_length=MOST_THREADS)]
    """The thread that matters comes first."""
    site: Frame | None = None
    """That thread's innermost frame in the user's code."""
    context: list[str] = []
    context_start: int | None = None


class Gpu(Struct, kw_only=True, omit_defaults=True):
    uuid: str
    index: int
    """As nvidia-smi counts, which CUDA_VISIBLE_DEVICES does not change."""
    name: str | None = None
    instances: list[str] = []
    """The UUIDs of its MIG instances."""
    memory_used: int | None = None
    memory_total: int | None = None
    utilisation: float | None = None
    """From 0 to 1."""
    celsius: float | None = None
    watts: float | None = None
    watts_limit: float | None = None
    throttled: list[str] | None = None
    """Why heat or the power supply holds its clocks down. Empty if nothing does."""
    ecc_corrected: int | None = None
    ecc_uncorrected: int | None = None
    """Since the driver was loaded."""
    lost: bool = False


class GpuError(Struct, kw_only=True, omit_defaults=True):
    time: float
    uuid: str
    kind: Literal["xid", "ecc", "lost"]
    number: int | None = None
    """The Xid, or how many uncorrected errors are new."""


class Machine(Struct, kw_only=True, omit_defaults=True):
    host: str
    time: float
    cores: int | None = None
    cpu: float | None = None
    """From 0 to 1, over all cores."""
    memory_used: int | None = None
    memory_total: int | None = None
    shared_memory_used: int | None = None
    shared_memory_total: int | None = None
    """/dev/shm, through which loader workers pass their batches."""
    gpus: Annotated[list[Gpu], Meta(max_length=64)] = []


class Usage(Struct, kw_only=True, omit_defaults=True):
    """A process with its children."""

    processes: int = 1
    cores: float | None = None
    """How many it keeps busy."""
    cores_limit: float | None = None
    memory: int | None = None
    memory_limit: int | None = None
    """The machine's memory, or less where a container or a scheduler sets less."""
    disk_free: int | None = None
    """In its working directory."""


class Checkup(Struct, kw_only=True, omit_defaults=True):
    """A witness's report on a living process."""

    time: float
    activity: Activity
    quiet_seconds: float = 0
    """Since the last progress, leaving out pauses."""
    limit_seconds: float | None = None
    longest_seconds: float = 0
    """The longest that this process has gone without progress before."""
    busy: bool = False
    """It computes, reads or writes, though it makes no progress."""
    in_collective: bool = False
    holds_gil: bool = False
    scene: Scene | None = None
    usage: Usage | None = None
    machine: Machine | None = None
    gpus: list[str] = []
    """The UUIDs, as in `machine`, of the GPUs that it uses."""
    gpu_errors: list[GpuError] = []


class Ending(Struct, kw_only=True, omit_defaults=True):
    time: float
    outcome: Outcome
    signal: str | None = None
    out_of_memory: bool = False
    """The kernel's count of OOM kills rose as it died."""
    silent_seconds: float | None = None
    """Set where nobody saw it end, and only its silence tells."""
    scene: Scene | None = None


class Vitals(Struct, kw_only=True, omit_defaults=True):
    pid: int
    time: float = 0
    supervisor: bool = False
    """This is `stepwatch run` itself."""
    world_size: Count = 1
    position: Position | None = None
    memory_trend: Annotated[list[tuple[int, int]], Meta(max_length=16)] = []
    """Its resident memory at some steps, from the first on."""
    memory_limit: int | None = None
    checkup: Checkup | None = None
    ending: Ending | None = None
