"""A label or an index lay outside the tensor that it indexes. On CUDA this is a device-side assert."""

from stepwatch.rules import Rule

RULE = Rule("index-out-of-range", "fault", "correct the index, or enlarge the tensor that it indexes")
