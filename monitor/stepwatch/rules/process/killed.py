"""The process ended before it could report anything, because of SIGKILL, the kernel's OOM killer, a segmentation fault
or a failure of the machine. SIGTERM and Ctrl-C are not faults."""

from stepwatch.rules import Rule

RULE = Rule(
    "killed",
    "fault",
    "if memory ran out, use fewer loader workers or keep less between steps\n"
    "otherwise ask who sent the signal: see `dmesg -T`, or the scheduler's record of the job",
    about_memory=True,
    seen_from_outside=True,
    halts="killed",
)

SILENT_SECONDS = 120
"""After which a process on another host counts as dead."""

OUT_OF_MEMORY = "keep less between steps, use fewer loader workers, or ask for more memory"
NATIVE_CRASH = (
    "the fault is in compiled code that this line calls: try these samples alone, "
    "and check that its library was built for this version of torch"
)
SHARED_MEMORY = "check that /dev/shm has room (docker run --shm-size), and that no memory-mapped file was cut short"
ABORT = "read the last lines of the job's stderr, where the library that gave up says why"
SILENCE = "check the host and its network; if the run is alive after all, this incident resolves by itself"
