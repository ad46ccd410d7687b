"""Ranks that train copies of one model no longer hold the same weights."""

from stepwatch.rules import Rule

RULE = Rule(
    "ranks-diverged",
    "warning",
    "call the DistributedDataParallel wrapper, not its .module, and give every rank the same updates",
)
