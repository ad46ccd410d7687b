"""The process was ended by a signal such as SIGKILL or SIGSEGV, with no chance to report."""

from stepwatch.rules import Rule

RULE = Rule(
    "killed",
    "fault",
    "if memory ran out, use fewer loader workers or keep less between steps\n"
    "after a segfault, get the Python stack with: stepwatch run -X faulthandler train.py",
)
