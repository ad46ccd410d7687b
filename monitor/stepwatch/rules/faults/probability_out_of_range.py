"""An op that takes probabilities or rates was given an invalid value. On CUDA this is a device-side assert."""

from stepwatch.rules import Rule

RULE = Rule("probability-out-of-range", "fault", "bring the values into the range that the op accepts")
