"""An op that takes probabilities or rates was given a value that is not one. On CUDA this is a device-side assert."""

from stepwatch.rules import Rule

RULE = Rule("probability-out-of-range", "fault", "bring the values into the range that the op accepts")
