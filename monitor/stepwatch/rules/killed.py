"""The process was ended by a signal such as SIGKILL or SIGSEGV, with no chance to report."""

from stepwatch.rules import Rule

RULE = Rule(
    "killed",
    "fault",
    "if memory ran out, use fewer loader workers or keep less between steps; for a segfault, run with python -X faulthandler",
)
