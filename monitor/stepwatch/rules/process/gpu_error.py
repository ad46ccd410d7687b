"""The driver reports a fault in a GPU that the run uses: an Xid error, an uncorrected memory error, or a GPU that no
longer answers. An Xid that any program on that GPU could have caused counts only if this run then fails or stalls."""

from stepwatch.rules import Rule

RULE = Rule(
    "gpu-error",
    "fault",
    "resume from a checkpoint on another GPU, and have this one reset and checked",
    seen_from_outside=True,
)

PROGRAM = "look for an index out of bounds in a custom kernel, with CUDA_LAUNCH_BLOCKING=1 or compute-sanitizer"

HARDWARE_XIDS = {
    48: "an uncorrectable memory error",
    64: "faulty memory could not be remapped",
    74: "an NVLink error",
    79: "it has fallen off the bus",
    94: "a memory error confined to one program",
    95: "a memory error that was not confined",
    119: "its firmware timed out",
    120: "a firmware error",
}
PROGRAM_XIDS = {13: "a kernel raised an exception", 31: "a kernel used an illegal address"}
HARMLESS_XIDS = (43, 45, 63)
"""They follow a program's own error or its end, or only inform."""
