"""An exception that no other rule covers ended the training."""

from stepwatch.rules import Rule

RULE = Rule("crash", "fault", "read the error at this line; the snapshot holds the batch that led to it")
