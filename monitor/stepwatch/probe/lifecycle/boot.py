"""What a Python started by `stepwatch run`, `replay` or `check` does once it has imported torch."""

import os

from stepwatch.probe.lifecycle import children, session
from stepwatch.probe.runtime.patches import Patches


def start() -> None:
    if order := os.environ.pop("STEPWATCH_REPLAY", None):
        from stepwatch.probe.replay.driver import start_replay

        start_replay(order)
    elif order := os.environ.pop("STEPWATCH_CHECK", None):
        from stepwatch.probe.check.driver import start_check

        check = start_check(order)
        Patches().before(session, "begin", lambda *_, **given: check.declare(**given))
    elif "STEPWATCH_RUN" in os.environ and not (children.inherited or children.is_helper()):
        watching, is_new = session.begin()
        if watching and is_new:
            watching.began_at_import()
