"""The script called `run.alert(text)`."""

from stepwatch.rules import Rule

RULE = Rule("alert", "warning", "see the script's own message", repeats_by_text=True)
