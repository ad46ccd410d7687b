"""An allocation failed on the device or on the host."""

from stepwatch.rules import Rule

RULE = Rule(
    "out-of-memory",
    "fault",
    "use a smaller batch with gradient accumulation, mixed precision or activation checkpointing",
    about_memory=True,
    recognised_by="line",
)
