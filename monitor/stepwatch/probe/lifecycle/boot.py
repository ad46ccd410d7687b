"""What a Python started by `stepwatch run` or `stepwatch replay` does once it has imported torch."""

import os

from stepwatch.probe.lifecycle import children, session


def start() -> None:
    if order := os.environ.pop("STEPWATCH_REPLAY", None):
        from stepwatch.probe.replay.driver import start_replay

        session.suspend()
        start_replay(order)
    elif "STEPWATCH_RUN" in os.environ and not (children.inherited or children.is_helper()):
        watching, is_new = session.begin()
        if watching and is_new:
            watching.began_at_import()
